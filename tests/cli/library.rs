//! The library.

use std::sync::mpsc;

use volano::{
    Builder, DeviceChoice, Error, FinishReason, LoadProgress, Message, Model, PlanError, Progress,
    Request,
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
fn opening_loads_nothing_and_loading_reports_its_progress() {
    let (files, (sender, heard)) = (Scratch::new(), mpsc::channel());
    let opened = builder(&files).progress(move |p| sender.send(p).unwrap()).open().unwrap();
    assert_eq!((opened.plan().unwrap().capacity.context, heard.try_iter().count()), (256, 0));
    opened.load().unwrap();
    let is_full =
        |p| matches!(p, Progress::Load(LoadProgress::Weights { done, total }) if done == total);
    assert!(heard.try_iter().any(is_full));
}

#[test]
fn errors_can_be_told_apart() {
    let error = builder(&Scratch::new()).memory(1000).load().err().unwrap();
    assert!(matches!(error, Error::Plan(PlanError::ModelTooLarge { budget: 1000, .. })));
    assert!(matches!("tpu".parse::<DeviceChoice>(), Err(Error::UnknownDevice(_))));
}
