//! The engine on its thread.

use std::thread;

use volano_engine::{Engine, EngineError};
use volano_program::Capacity;

use crate::rig::{Answer, ROOMY, Rig, request};

#[test]
fn callers_on_many_threads_get_their_own_answers() {
    let requests: Vec<_> = (0..12).map(|seed| request(seed, 20, 20)).collect();
    let expected = Rig::tiny(ROOMY).answers(&requests, 0);
    let engine = Engine::spawn(Rig::tiny(ROOMY).scheduler).unwrap();
    thread::scope(|scope| {
        for (request, expected) in requests.into_iter().zip(expected) {
            let engine = engine.clone();
            scope.spawn(move || {
                let answer: Answer = engine.submit(request).unwrap().collect();
                assert_eq!(answer.tokens, expected.tokens);
            });
        }
    });
}

#[test]
fn a_stream_can_be_awaited_and_outlives_its_handle() {
    let engine = Engine::spawn(Rig::tiny(ROOMY).scheduler).unwrap();
    let mut stream = engine.submit(request(0, 20, 20)).unwrap();
    drop(engine);
    let answer: Answer = std::iter::from_fn(|| pollster::block_on(stream.next_async())).collect();
    assert_eq!(answer.finish().generated_tokens, 20);
}

#[test]
fn a_cancelled_request_makes_way() {
    let engine = Engine::spawn(Rig::tiny(Capacity { slots: 1, ..ROOMY }).scheduler).unwrap();
    let mut first = engine.submit(request(0, 5, 250)).unwrap();
    let second = engine.submit(request(1, 5, 3)).unwrap();
    first.next().unwrap().unwrap();
    drop(first);
    assert_eq!(second.collect::<Answer>().finish().generated_tokens, 3);
}

#[test]
fn a_panic_in_the_back_end_leaves_nobody_waiting() {
    let rig = Rig::tiny(ROOMY);
    rig.log().panic_at = Some(0);
    let engine = Engine::spawn(rig.scheduler).unwrap();
    let streams: Vec<_> = (0..50).map(|seed| engine.submit(request(seed, 5, 3)).unwrap()).collect();
    for stream in streams {
        assert!(matches!(stream.collect::<Vec<_>>()[..], [Err(EngineError::Stopped)]));
    }
}
