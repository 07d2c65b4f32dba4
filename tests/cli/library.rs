//! The library.

use std::sync::mpsc;

use futures_util::StreamExt;
use volano::{
    Builder, DeviceChoice, Error, FinishReason, LoadProgress, Message, Model, PlanError, Progress,
    Request, ResponseFormat, Speculation,
};

use crate::scratch::Scratch;

fn builder(model: &Scratch) -> Builder {
    Model::builder(model.path().to_str().unwrap()).device(DeviceChoice::Cpu)
}

#[test]
fn requests_in_flight_together_get_the_answers_that_they_get_alone() {
    let model = builder(&Scratch::new()).context(64).load().unwrap();
    let mut requests = [Request::chat([Message::user("Hi")]), Request::raw("Once upon")];
    requests.iter_mut().for_each(|request| request.sampling.seed = Some(1));
    let replies = requests.each_ref().map(|request| model.submit(request).unwrap());
    for (reply, request) in replies.into_iter().zip(&requests) {
        let (text, finish) = reply.wait().unwrap();
        assert_eq!(finish.reason, FinishReason::ContextFull);
        assert_eq!(finish.prompt_tokens + text.chars().count(), 64);
        assert_eq!(text, model.submit(request).unwrap().wait().unwrap().0);
    }
}

#[test]
fn drafts_change_nothing_under_a_grammar_and_a_stop_string() {
    let mut request = Request::chat([Message::user("Hi")]);
    request.format = ResponseFormat::Regex("(abcde[fg]){20}x{9}yz{9}".to_owned());
    request.stop = vec!["yzz".to_owned()];
    (request.sampling.seed, request.top_logprobs) = (Some(1), 2);
    let files = Scratch::new();
    files.configure("eos_token_id", 95.into());
    let [(plain, _), (drafted, finish)] = [Speculation::Off, Speculation::Ngram].map(|source| {
        let model = builder(&files).speculate(source).load().unwrap();
        let mut events: Vec<_> = model.submit(&request).unwrap().map(Result::unwrap).collect();
        let Some(volano::Event::Finished(finish)) = events.pop() else { panic!("{events:?}") };
        (events, finish)
    });
    assert_eq!(drafted, plain);
    assert!(matches!(finish.reason, FinishReason::Stop(_)), "{finish:?}");
    assert!((30..finish.drafts.checked).contains(&finish.drafts.accepted), "{finish:?}");
}

#[test]
fn opening_loads_nothing_and_loading_reports_its_progress() {
    let (files, (sender, heard)) = (Scratch::new(), mpsc::channel());
    let opened = builder(&files).progress(move |p| sender.send(p).unwrap()).open().unwrap();
    assert_eq!((opened.plan().unwrap().capacity.context, heard.try_iter().count()), (256, 0));
    assert!(opened.load_checked(|_, _| Err(Error::NoDraftModel)).is_err());
    assert_eq!(heard.try_iter().count(), 0);
    opened.load().unwrap();
    let is_full =
        |p| matches!(p, Progress::Load(LoadProgress::Weights { done, total }) if done == total);
    assert!(heard.try_iter().any(is_full));
}

/// On a GPU, `load` builds the tokenizer beside the weights.
#[test]
#[cfg(feature = "wgpu")]
#[ignore = "needs Metal or Vulkan"]
fn wgpu_loads_the_same_model_in_either_order() {
    let files = Scratch::new();
    let open = || builder(&files).device(DeviceChoice::Wgpu).context(32).open().unwrap();
    let mut request = Request::chat([Message::user("Hi")]);
    request.sampling.seed = Some(1);
    let [beside, after] = [open().load(), open().load_checked(|_, _| Ok(()))]
        .map(|model| model.unwrap().submit(&request).unwrap().wait().unwrap().0);
    assert!(!after.is_empty() && beside == after, "{beside:?} and {after:?}");

    files.write("tokenizer.json", r#"{"model": {"type": "BPE", "vocab": 1}}"#);
    assert!(matches!(open().load(), Err(Error::Tokenizer(_))));
}

#[test]
fn streamed_experts_give_the_same_reply_and_outlast_a_file_that_cannot_be_read() {
    let families =
        ["qwen3_moe", "qwen3_5_moe", "qwen4_exp", "gemma4_moe", "gpt_oss", "gpt_oss_mxfp4"];
    families.map(Scratch::of).into_iter().for_each(check_streaming);
}

fn check_streaming(files: Scratch) {
    files.configure("eos_token_id", 95.into());
    let mut request = Request::raw("Once upon");
    (request.sampling.seed, request.top_logprobs) = (Some(1), 2);
    let reply = |model: &Model| {
        let events = model.submit(&request).unwrap().collect::<Result<Vec<_>, _>>();
        events.map(|mut events| events.pop().map(|_finish| events))
    };
    let within = |bytes: u64| builder(&files).context(48).memory(bytes);
    let budgets: Vec<u64> = (0..64 << 10).map(|kib| kib << 10).collect();
    let least =
        budgets[budgets.partition_point(|&bytes| within(bytes).open().unwrap().plan().is_err())];
    let [resident, streamed] = [64 << 20, least].map(|bytes| within(bytes).load().unwrap());
    let expected = reply(&resident).unwrap();
    assert_eq!(reply(&streamed).unwrap(), expected);
    assert!(
        resident.statistics().experts.uses == 0 && streamed.statistics().experts.bytes_read > 0
    );

    let weights = files.read("model.safetensors");
    files.write("model.safetensors", &weights[..8]);
    let error = reply(&streamed).unwrap_err().to_string();
    assert!(error.contains("could not be read"), "{error}");
    files.write("model.safetensors", &weights);
    assert_eq!(reply(&streamed).unwrap(), expected);
}

#[test]
fn errors_can_be_told_apart() {
    let error = builder(&Scratch::new()).memory(1000).load().err().unwrap();
    assert!(matches!(error, Error::Plan(PlanError::ModelTooLarge { budget: 1000, .. })));
    assert!(matches!("tpu".parse::<DeviceChoice>(), Err(Error::UnknownDevice(_))));
}

#[test]
fn every_way_of_reading_gives_the_same_reply() {
    let model = builder(&Scratch::new()).context(64).load().unwrap();
    let mut request = Request::chat([Message::user("Hi")]);
    request.sampling.seed = Some(1);
    let reply = || model.submit(&request).unwrap();
    let whole = reply().wait_for_message().unwrap().0;
    assert_eq!(pollster::block_on(reply().message_async()).unwrap().0, whole);
    let mut streamed = Message::assistant("");
    let events: Vec<_> = pollster::block_on(reply().into_stream().collect());
    events.into_iter().for_each(|event| streamed.absorb(&event.unwrap()));
    assert!(streamed == whole && !whole.content.is_empty());
}
