//! Vocabularies and a template small enough to check by eye.

use volano_chat::{Codec, Conversation, Message, Prompt};
use volano_checkpoint::{GgufVocabulary, Text, TokenType, TokenizerData};
use volano_program::{Sampling, TokenId};

/// The ids after the 256 bytes in [`byte_level`].
pub const XE: TokenId = 256;
pub const DY: TokenId = 257;
pub const BOS: TokenId = 258;
pub const OPEN: TokenId = 259;
pub const CLOSE: TokenId = 260;
pub const THINK: TokenId = 261;
pub const PLAIN: TokenId = 262;

pub const TEMPLATE: &str = "{{ bos_token }}\
    {% for m in messages %}<|open|>{{ m.content }}<|close|>{% endfor %}\
    {% if add_generation_prompt %}<|open|>{% endif %}{# <think> #}";

/// A vocabulary in which each byte is its own id.
pub fn byte_level() -> GgufVocabulary {
    let mut tokens = volano_suite::byte_tokens();
    tokens.extend(["xE", "Dy", "<s>", "<|open|>", "<|close|>", "<think>", "<b>"].map(String::from));
    let mut types = vec![TokenType::Normal; BOS as usize];
    types.extend([TokenType::Control; 3].into_iter().chain([TokenType::UserDefined; 2]));
    GgufVocabulary {
        model: "gpt2".to_owned(),
        pre: Some("llama-bpe".to_owned()),
        tokens,
        types,
        merges: vec!["x E".to_owned(), "D y".to_owned()],
        bos: Some(BOS),
        ..GgufVocabulary::default()
    }
}

/// A SentencePiece vocabulary in which each byte is its own id. `<s>` could be merged from pieces.
pub fn sentencepiece() -> GgufVocabulary {
    let pieces = ["▁", "a", "b", "<", "s", ">", "ab", "▁a", "<s", "▁ab", "bb"];
    let mut tokens: Vec<_> = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
    tokens.extend(pieces.into_iter().chain(["<s>"]).map(String::from));
    let mut types = vec![TokenType::Byte; 256];
    types.extend(pieces.map(|_| TokenType::Normal).into_iter().chain([TokenType::Control]));
    GgufVocabulary {
        model: "llama".to_owned(),
        scores: (0..tokens.len()).map(|id| -(id as f32)).collect(),
        bos: Some(tokens.len() as TokenId - 1),
        tokens,
        types,
        ..GgufVocabulary::default()
    }
}

pub fn text(tokenizer: TokenizerData, template: &str) -> Text {
    Text {
        tokenizer,
        templates: [(Text::DEFAULT_TEMPLATE.to_owned(), template.to_owned())].into(),
        special_tokens: [("bos_token".to_owned(), "<s>".to_owned())].into(),
        end_tokens: Vec::new(),
        end_strings: Vec::new(),
        sampling: Sampling::default(),
    }
}

pub fn gguf(vocabulary: GgufVocabulary, template: &str) -> Text {
    text(TokenizerData::Gguf(vocabulary), template)
}

pub fn codec(template: &str) -> Codec {
    Codec::new(&gguf(byte_level(), template)).unwrap()
}

pub fn bytes(text: &str) -> Vec<TokenId> {
    text.bytes().map(TokenId::from).collect()
}

pub fn ids(codec: &Codec, pieces: &[&str]) -> Vec<TokenId> {
    pieces.iter().map(|piece| codec.tokenizer().id(piece).unwrap()).collect()
}

pub fn encode(codec: &Codec, messages: impl IntoIterator<Item = Message>) -> Vec<TokenId> {
    codec.encode(&Prompt::Chat(messages.into_iter().collect())).unwrap()
}

/// One message, and these template variables.
pub fn with_variables(variables: serde_json::Value) -> Conversation {
    let variables = serde_json::from_value(variables).unwrap();
    Conversation { messages: vec![Message::user("hi")], variables, ..Conversation::default() }
}
