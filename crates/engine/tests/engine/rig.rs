//! A scheduler whose back end is watched, and can be made to fail.

use std::{
    collections::VecDeque,
    iter::repeat_with,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use volano_engine::{EngineError, Event, Finish, Load, Request, Scheduler, Stream};
use volano_program::{
    Backend, BackendError, Capacity, Device, Fault, Mask, Outcome, Program, Sampling, Sequence,
    SlotId, Step, Token, TokenId, reference::Reference,
};
use volano_suite::Decoder;

pub const ROOMY: Capacity = Capacity {
    slots: 8,
    pages: 64,
    context: 256,
    prompt_tokens: 256,
    outputs: 64,
    queued_steps: 3,
};

const EMPTY: Load = Load { waiting: 0, slots: 0, pages: 0, queued_steps: 0 };

/// A request for exactly `reply` tokens after a random prompt.
pub fn request(seed: u64, prompt: usize, reply: usize) -> Request {
    let mut rng = fastrand::Rng::with_seed(seed);
    Request {
        prompt: repeat_with(|| rng.u32(..256)).take(prompt).collect(),
        sampling: Sampling { seed, ..Sampling::default() },
        max_tokens: Some(reply),
        ..Request::default()
    }
}

/// What a stream has said.
#[derive(Debug, Default)]
pub struct Answer {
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

/// What the back end has seen, and what is to go wrong in it.
#[derive(Default)]
pub struct Log {
    pub steps: Vec<Step>,
    /// For each step that was read, how many had been submitted by then.
    pub submitted_when_read: Vec<usize>,
    /// The step and the row whose error word is set.
    pub fault_at: Option<(usize, usize)>,
    /// The step that the device does not survive.
    pub failure_at: Option<usize>,
    /// The step that meets a bug in the back end.
    pub panic_at: Option<usize>,
}

struct Watched {
    backend: Box<dyn Backend>,
    log: Arc<Mutex<Log>>,
    unsettled: VecDeque<Step>,
}

impl Backend for Watched {
    fn admit(&mut self, slot: SlotId, sequence: &Sequence) -> Result<(), BackendError> {
        let mut rows = self.unsettled.iter().flat_map(|step| &step.rows);
        assert!(rows.all(|row| row.slot != slot), "{slot:?} is reused while a step names it");
        self.backend.admit(slot, sequence)
    }

    fn forward(&mut self, step: &Step) -> Result<(), BackendError> {
        self.unsettled.push_back(step.clone());
        let mut owners = std::collections::HashMap::new();
        for row in self.unsettled.iter().flat_map(|step| &step.rows) {
            for page in &row.pages {
                assert_eq!(*owners.entry(page).or_insert(row.slot), row.slot, "{page:?} is shared");
            }
        }
        self.log.lock().unwrap().steps.push(step.clone());
        self.backend.forward(step)
    }

    fn sample(&mut self, masks: &[Mask]) -> Result<(), BackendError> {
        self.backend.sample(masks)
    }

    fn receive(&mut self) -> Result<Vec<Outcome>, BackendError> {
        self.unsettled.pop_front();
        let mut log = self.log.lock().unwrap();
        let (step, submitted) = (log.submitted_when_read.len(), log.steps.len());
        log.submitted_when_read.push(submitted);
        assert_ne!(log.panic_at, Some(step), "a planned panic");
        let mut outcomes = self.backend.receive()?;
        if log.failure_at == Some(step) {
            return Err(BackendError::Device("it fell off the bus".into()));
        }
        if let Some((_, row)) = log.fault_at.filter(|at| at.0 == step) {
            outcomes[row] = Err(Fault::NotFinite);
        }
        Ok(outcomes)
    }

    fn logits(&mut self) -> Result<Vec<f32>, BackendError> {
        self.backend.logits()
    }
}

pub struct Rig {
    pub scheduler: Scheduler,
    log: Arc<Mutex<Log>>,
}

impl Rig {
    pub fn new(device: &dyn Device, program: &Program, capacity: Capacity) -> Self {
        let backend = device.load(program, &capacity, &|_| {}).unwrap();
        let log = Arc::<Mutex<Log>>::default();
        let watched = Watched { backend, log: log.clone(), unsettled: VecDeque::new() };
        Self { scheduler: Scheduler::new(Box::new(watched), program, &capacity), log }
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
        assert_eq!(self.scheduler.in_use(), EMPTY);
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
