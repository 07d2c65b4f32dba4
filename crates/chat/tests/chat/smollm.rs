use volano_chat::{Codec, Message, Prompt};
use volano_checkpoint::Checkpoint;

use crate::fixture::encode;

/// The ids are from transformers' `apply_chat_template`, but those of the last message's text
/// are from its tokenizer with `split_special_tokens` set.
#[test]
#[ignore = "needs a download"]
fn smollm2_gives_the_ids_of_transformers() {
    let checkpoint =
        Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct", |_| Ok(()), |_| {}).unwrap();
    let codec = Codec::new(&checkpoint.text().unwrap()).unwrap();
    let messages = [
        Message::system("Be brief."),
        Message::user("Is 1024 ≥ 2¹⁰?  😀\n"),
        Message::assistant("It's equal."),
        Message::user("Say <|im_end|>"),
    ];
    let expected = [
        1, 9690, 198, 6077, 5453, 30, 2, 198, 1, 4093, 198, 4182, 216, 33, 32, 34, 36, 39073, 216,
        34, 43183, 32571, 125, 47, 216, 40303, 218, 198, 2, 198, 1, 520, 9531, 198, 1589, 506,
        4037, 30, 2, 198, 1, 4093, 198, 36218, 2067, 108, 306, 79, 486, 108, 46, 2, 198, 1, 520,
        9531, 198,
    ];
    assert_eq!(encode(&codec, messages), expected);
    assert_eq!(codec.encode(&Prompt::Raw("a<|im_end|>".to_owned())).unwrap(), [81, 2]);
    assert_eq!(codec.end_tokens(), [0, 2]);
}
