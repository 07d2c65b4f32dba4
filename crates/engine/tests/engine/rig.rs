//! A scheduler whose back end is watched, and the requests and answers of the tests.

use std::{
    iter::repeat_with,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use volano_engine::{EngineError, Event, Finish, Load, Request, Scheduler, Stream};
use volano_program::{
    Backend, Capacity, Device, Program, Sampling, Token, TokenId, reference::Reference,
};
use volano_suite::Decoder;

use crate::fake::Fake;
use crate::watched::{Log, Watched};

pub const ROOMY: Capacity = Capacity {
    slots: 8,
    pages: 64,
    window_pages: 64,
    snapshots: 8,
    context: 256,
    prompt_tokens: 256,
    outputs: 64,
    queued_steps: 3,
    experts: None,
};

/// A program for the fake device.
pub fn model(window: Option<usize>, is_recurrent: bool) -> Program {
    Decoder { window, ..if is_recurrent { Decoder::hybrid() } else { Decoder::default() } }
        .program()
}

pub fn tokens(seed: u64, count: usize) -> Vec<TokenId> {
    let mut rng = fastrand::Rng::with_seed(seed);
    repeat_with(|| rng.u32(..256)).take(count).collect()
}

/// A request for exactly `reply` tokens after a random prompt.
pub fn request(seed: u64, prompt: usize, reply: usize) -> Request {
    Request {
        prompt: tokens(seed, prompt),
        sampling: Sampling { seed, ..Sampling::default() },
        max_tokens: Some(reply),
        ..Request::default()
    }
}

/// What a stream has said.
#[derive(Debug, Default)]
pub struct Answer {
    pub cached: Option<usize>,
    pub progress: Vec<usize>,
    pub scores: Vec<Token>,
    pub tokens: Vec<Token>,
    pub end: Option<Result<Finish, EngineError>>,
}

impl Answer {
    pub fn so_far(stream: &mut Stream) -> Self {
        std::iter::from_fn(|| stream.next_within(Duration::ZERO)).collect()
    }

    pub fn ids(&self) -> Vec<TokenId> {
        self.tokens.iter().map(|token| token.id).collect()
    }

    pub fn finish(&self) -> Finish {
        self.end.clone().expect("it has ended").expect("it has not failed")
    }
}

impl FromIterator<Result<Event, EngineError>> for Answer {
    fn from_iter<I: IntoIterator<Item = Result<Event, EngineError>>>(events: I) -> Self {
        let mut answer = Self::default();
        for event in events {
            match event {
                Ok(Event::Started { cached_tokens }) => {
                    assert!(answer.cached.replace(cached_tokens).is_none(), "it starts once");
                }
                Ok(Event::Prefill { done, .. }) => answer.progress.push(done),
                Ok(Event::PromptLogprobs(tokens)) => answer.scores.extend(tokens),
                Ok(Event::Token(token)) => answer.tokens.push(token),
                Ok(Event::Finished(finish)) => answer.end = Some(Ok(finish)),
                Err(error) => answer.end = Some(Err(error)),
            }
        }
        answer
    }
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub log: Arc<Mutex<Log>>,
}

impl Rig {
    pub fn over(backend: Box<dyn Backend>, program: &Program, capacity: Capacity) -> Self {
        let log = Arc::<Mutex<Log>>::default();
        let watched = Watched::new(backend, program, &capacity, log.clone());
        Self { scheduler: Scheduler::new(Box::new(watched), program, &capacity), log }
    }

    pub fn new(device: &dyn Device, program: &Program, capacity: Capacity) -> Self {
        Self::over(device.load(program, &capacity, &|_| {}).unwrap(), program, capacity)
    }

    pub fn fake(program: &Program, capacity: Capacity, kinds_agree: bool) -> Self {
        Self::over(Box::new(Fake::new(program, capacity, kinds_agree)), program, capacity)
    }

    pub fn tiny(capacity: Capacity) -> Self {
        Self::new(&Reference, &Decoder { layers: 1, ..Decoder::default() }.program(), capacity)
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap()
    }

    pub fn submit(&mut self, request: Request) -> Stream {
        self.scheduler.submit(request).unwrap()
    }

    pub fn ticks(&mut self, count: usize) {
        (0..count).for_each(|_| self.scheduler.tick());
    }

    /// Runs to the end, at which nothing may be held.
    pub fn drain(&mut self) {
        self.scheduler.run_to(usize::MAX);
        assert_eq!(self.scheduler.in_use(), Load::default());
    }

    /// Answers requests that arrive `gap` ticks apart.
    pub fn answers(&mut self, requests: &[Request], gap: usize) -> Vec<Answer> {
        let mut streams = Vec::new();
        for request in requests {
            streams.push(self.submit(request.clone()));
            self.ticks(gap);
        }
        self.drain();
        streams.iter_mut().map(Answer::so_far).collect()
    }

    pub fn answer(&mut self, request: &Request) -> Answer {
        self.answers(std::slice::from_ref(request), 0).remove(0)
    }
}
