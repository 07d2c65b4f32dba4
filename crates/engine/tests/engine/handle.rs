//! The engine on its thread.

use std::thread;

use volano_engine::{Engine, EngineError, Health, RequestError, Statistics};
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
        assert!(matches!(stream.last(), Some(Err(EngineError::Stopped))));
    }
    assert!(matches!(engine.health(), Health::Failed(EngineError::Stopped)));
}

#[test]
fn a_device_failure_shows_in_the_health() {
    let rig = Rig::tiny(ROOMY);
    rig.log().failure_at = Some(1);
    let engine = Engine::spawn(rig.scheduler).unwrap();
    assert!(matches!(engine.health(), Health::Serving));
    let _stream = engine.submit(request(0, 5, 3)).unwrap();
    pollster::block_on(engine.stopped());
    assert!(matches!(engine.health(), Health::Failed(EngineError::Device(_))));
}

#[test]
fn a_full_queue_and_a_draining_engine_refuse_and_finish_what_they_have() {
    let Rig { scheduler, log } = Rig::tiny(Capacity { slots: 1, ..ROOMY });
    let engine = Engine::spawn(scheduler).unwrap().with_queue_limit(2);
    let submit = |seed| engine.submit(request(seed, 5, 3));
    // The back end cannot take a step while its log is locked.
    let stall = log.lock().unwrap();
    let streams = [0, 1, 2].map(|seed| submit(seed).unwrap());
    let full = submit(3).err();
    let Statistics { running, waiting, .. } = engine.statistics();
    engine.drain();
    let draining = submit(4).err();
    drop(stall);
    assert_eq!((full, running + waiting), (Some(RequestError::QueueFull { limit: 2 }), 3));
    assert_eq!(draining, Some(RequestError::Draining));
    assert!(matches!(engine.health(), Health::Draining));
    pollster::block_on(engine.stopped());
    assert_eq!(engine.statistics().generated_tokens, 9);
    for stream in streams {
        assert_eq!(stream.collect::<Answer>().finish().generated_tokens, 3);
    }
}

#[test]
fn statistics_and_the_queue_are_up_to_date_when_a_reply_ends() {
    let scheduler = Rig::tiny(Capacity { slots: 1, ..ROOMY }).scheduler;
    let engine = Engine::spawn(scheduler).unwrap().with_queue_limit(0);
    for _ in 0..3 {
        engine.submit(request(0, 70, 4)).unwrap().for_each(drop);
    }
    let expected = Statistics {
        prompt_tokens: 210,
        generated_tokens: 12,
        prefix_queries: 210,
        prefix_hits: 128,
        ..Statistics::default()
    };
    assert_eq!(Statistics { cache_use: 0.0, ..engine.statistics() }, expected);
}
