//! The token loop for back ends whose device is the host, which then supply only [`Kernels`].

mod drafting;
mod encoder;
mod slot;
mod span;
mod trails;

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::{
    Backend, BackendError, Capacity, Drafter, Fault, Footprint, Holder, Input, Mask, Noise,
    Outcome, Output, PAGE_TOKENS, Program, Row, Sampling, Sequence, SlotId, Step, StepError,
    Timing, Token, TokenId, Traffic, Value,
};
use drafting::Drafting;
pub use encoder::{HostEncoder, tower_capacity};
use slot::Slot;
pub use span::Span;
pub use trails::Trails;

/// The arithmetic of a host back end. [`crate::reference`] defines each method.
pub trait Kernels: Send {
    /// Runs the program, and replaces `logits` with those of the spans' outputs in turn.
    fn forward(&mut self, spans: &[Span<'_>], logits: &mut Vec<f32>) -> Result<(), BackendError>;

    /// A vector for each token of the last forward pass, and perhaps more. A draft head and a tower ask.
    fn vectors(&self, _value: Value) -> Vec<&[f32]> {
        Vec::new()
    }

    /// The slots for whose tokens the last forward pass could not read some weights. It goes on
    /// without them, and their rows end in [`Fault::Unreadable`].
    fn unreadable(&self) -> &[usize] {
        &[]
    }

    /// See [`Backend::traffic`].
    fn traffic(&self) -> Traffic {
        Traffic::default()
    }

    /// What each op took in the last forward pass, or nothing if they were not timed.
    fn op_times(&self) -> &[Duration] {
        &[]
    }

    /// Copies recurrent state between the holders with these [`Holder::index`]es.
    fn copy_state(&mut self, from: usize, to: usize);

    /// The logarithm of the softmax's denominator, or `None` if a logit is not finite.
    fn log_sum_exp(&mut self, logits: &[f32]) -> Option<f32>;

    /// Applies the temperature and the cut-offs, and draws. Forbidden tokens score minus infinity,
    /// and `None` means that all do. It may leave anything in `scores`.
    fn draw(&mut self, scores: &mut [f32], sampling: &Sampling, noise: Noise) -> Option<TokenId>;
}

enum Command {
    Admit(SlotId, Box<Slot>),
    CopyState(usize, usize),
    Forward(Step),
    Sample(Vec<Mask>),
}

/// A [`Backend`] that does its queued work when a result is asked for, since a thread of its own
/// would only take a core from the kernels.
pub struct HostBackend<K> {
    kernels: K,
    drafting: Option<Drafting<K>>,
    program: Program,
    capacity: Capacity,
    slots: Vec<Slot>,
    queue: VecDeque<Command>,
    /// The rows of the last forward pass, each with whether it ran.
    rows: Vec<(Row, Result<bool, Fault>)>,
    logits: Vec<f32>,
    scores: Vec<f32>,
    log: VecDeque<Vec<Outcome>>,
    sampler_time: Duration,
}

/// What [`HostBackend::load`] takes, given what the kernels of one program do.
pub fn footprint(
    program: &Program,
    capacity: &Capacity,
    of: impl Fn(&Program, &Capacity) -> Footprint,
) -> Footprint {
    let own = of(program, capacity);
    let Some(drafter) = program.drafter().and_then(Drafter::program) else { return own };
    let other = of(drafter, &Capacity { experts: None, ..*capacity });
    Footprint {
        weights: own.weights + other.weights,
        scratch: own.scratch + other.scratch + capacity.slots as u64 * other.snapshot,
        page: own.page + other.page,
        window_page: own.window_page + other.window_page,
        snapshot: own.snapshot + other.snapshot,
        ..own
    }
}

impl<K: Kernels> HostBackend<K> {
    /// Loads kernels for `program`, and for that of its drafter.
    pub fn load(
        program: &Program,
        capacity: &Capacity,
        load: impl Fn(&Program, &Capacity) -> Result<K, BackendError>,
    ) -> Result<Self, BackendError> {
        let mut backend = Self::new(load(program, capacity)?, program, capacity);
        if let Some(drafter) = program.drafter().and_then(Drafter::program) {
            let kernels = load(drafter, &drafting::capacity(capacity))?;
            backend.drafting = Some(Drafting::new(kernels, drafter, program, capacity));
        }
        Ok(backend)
    }

    /// Wraps kernels that were loaded with `program` and `capacity`. Drafts are looked up.
    pub fn new(kernels: K, program: &Program, capacity: &Capacity) -> Self {
        Self {
            kernels,
            drafting: None,
            program: program.clone(),
            capacity: *capacity,
            slots: (0..capacity.slots).map(|_| Slot::vacant()).collect(),
            queue: VecDeque::new(),
            rows: Vec::new(),
            logits: Vec::new(),
            scores: Vec::new(),
            log: VecDeque::new(),
            sampler_time: Duration::ZERO,
        }
    }

    fn execute(&mut self, command: Command) -> Result<(), BackendError> {
        match command {
            Command::Admit(id, slot) => {
                self.slots[id.0 as usize] = *slot;
                self.drafting.iter_mut().for_each(|drafting| drafting.admit(id.0 as usize));
            }
            Command::CopyState(from, to) => {
                self.kernels.copy_state(from, to);
                self.drafting.iter_mut().for_each(|drafting| drafting.copy_state(from, to));
            }
            Command::Forward(step) => self.run_forward(step)?,
            Command::Sample(masks) => self.run_sampler(&masks),
        }
        Ok(())
    }

    fn execute_all(&mut self) -> Result<(), BackendError> {
        while let Some(command) = self.queue.pop_front() {
            self.execute(command)?;
        }
        Ok(())
    }

    /// Weights that the kernels could not go on without fail every row, but not the back end.
    fn run_forward(&mut self, step: Step) -> Result<(), BackendError> {
        let error = match self.try_forward(&step) {
            Err(BackendError::Weights(error)) => error,
            outcome => return outcome,
        };
        tracing::error!("{error}");
        let fate = |row: &Row| match self.slots[row.slot.0 as usize].done {
            true => Ok(false),
            false => Err(Fault::Unreadable),
        };
        self.rows = step.rows.iter().map(|row| (row.clone(), fate(row))).collect();
        Ok(())
    }

    fn try_forward(&mut self, step: &Step) -> Result<(), BackendError> {
        let (mut spans, mut ran) = (Vec::with_capacity(step.rows.len()), Vec::new());
        for (index, row) in step.rows.iter().enumerate() {
            let slot = &self.slots[row.slot.0 as usize];
            let span = (!slot.done).then(|| resolve(row, slot, &self.program)).transpose();
            ran.push(span.map(|span| span.map(|span| spans.push((index, span))).is_some()));
        }
        let is_drafted = |index: usize| matches!(step.rows[index].input, Input::Drafted { .. });
        let drafted = spans.iter_mut().filter(|(index, _)| is_drafted(*index));
        self.draft(drafted.map(|(_, span)| span).collect())?;

        self.rows = step.rows.iter().cloned().zip(ran).collect();
        for (index, span) in spans.iter().filter(|(index, _)| is_drafted(*index)) {
            self.rows[*index].0.input = Input::Fed { drafts: span.tokens[1..].to_vec() };
        }
        let spans: Vec<_> = spans.into_iter().map(|(_, span)| span).collect();
        if spans.is_empty() {
            return Ok(());
        }
        self.kernels.forward(&spans, &mut self.logits)?;
        self.drafting.as_mut().map_or(Ok(()), |drafting| drafting.follow(&spans, &self.kernels))
    }

    fn draft(&mut self, mut spans: Vec<&mut Span<'_>>) -> Result<(), BackendError> {
        if let Some(drafting) = &mut self.drafting {
            return drafting.draft(&mut spans, &self.slots);
        }
        let last_id = self.program.token_ids() as TokenId - 1;
        for span in spans {
            let pairs = span.tokens[1..].iter_mut().zip(self.slots[span.slot].history.guess());
            pairs.for_each(|(draft, guess)| *draft = guess.min(last_id));
        }
        Ok(())
    }

    fn run_sampler(&mut self, masks: &[Mask]) {
        let (start, vocabulary) = (Instant::now(), self.program.vocabulary());
        let mut unread = self.logits.as_slice();
        let mut outcomes = Vec::with_capacity(self.rows.len());
        for (index, (row, ran)) in self.rows.iter().enumerate() {
            let slot = &mut self.slots[row.slot.0 as usize];
            let outcome = if *ran == Ok(true) {
                let (logits, rest) = unread.split_at(row.input.outputs() * vocabulary);
                unread = rest;
                let mask =
                    |draft| masks.iter().find(|mask| (mask.row, mask.draft) == (index, draft));
                if self.kernels.unreadable().contains(&(row.slot.0 as usize)) {
                    Err(Fault::Unreadable)
                } else {
                    let mut sampler =
                        Sampler { kernels: &mut self.kernels, scores: &mut self.scores, slot };
                    sampler.row(&row.input, logits.chunks(vocabulary), mask)
                }
            } else {
                ran.map(|_| Vec::new())
            };
            slot.done |= outcome.is_err();
            outcomes.push(outcome);
        }
        self.log.push_back(outcomes);
        self.sampler_time = start.elapsed();
    }
}

fn resolve<'a>(row: &'a Row, slot: &Slot, program: &Program) -> Result<Span<'a>, Fault> {
    let (position, tokens, embeddings) = match &row.input {
        Input::Given(given) => (given.position, given.tokens.clone(), given.embeddings.as_slice()),
        input => {
            let fed = slot
                .last
                .filter(|&token| (token as usize) < program.token_ids())
                .ok_or(Fault::BadIndex)?;
            let mut tokens = [&[fed], drafts_of(input)].concat();
            tokens.resize(input.positions(), 0);
            (slot.position, tokens, [].as_slice())
        }
    };
    let position = position as usize;
    if position + tokens.len() > row.room() {
        return Err(Fault::BadIndex);
    }
    let count = (position + tokens.len()).div_ceil(PAGE_TOKENS);
    let [pages, window_pages] =
        [&row.pages, &row.window_pages].map(|pages| pages.get(..count).unwrap_or_default());
    let drafts = if let Input::Given(_) = row.input { 0 } else { tokens.len() - 1 };
    let (slot, outputs) = (row.slot.0 as usize, row.input.outputs());
    Ok(Span {
        slot,
        position,
        tokens,
        drafts,
        embeddings,
        embedding_width: program.embedding_width(),
        coordinates: &row.coordinates,
        patches: None,
        pages,
        window_pages,
        outputs,
    })
}

fn drafts_of(input: &Input) -> &[TokenId] {
    if let Input::Fed { drafts } = input { drafts } else { &[] }
}

/// Turns one row's logits into its outcome, and moves its slot on.
struct Sampler<'a, K> {
    kernels: &'a mut K,
    scores: &'a mut Vec<f32>,
    slot: &'a mut Slot,
}

impl<K: Kernels> Sampler<'_, K> {
    fn row<'a>(
        &mut self,
        input: &Input,
        logits: impl Iterator<Item = &'a [f32]>,
        mask: impl Fn(usize) -> Option<&'a Mask>,
    ) -> Outcome {
        if let Input::Given(given) = input {
            self.slot.position = given.position + given.tokens.len() as u32;
            self.slot.last = None;
            if let Output::Score(targets) = &given.output {
                return logits.zip(targets).map(|(l, &id)| self.report(l, |_| Ok(id))).collect();
            }
        } else {
            self.slot.position += 1;
        }
        let drafts = drafts_of(input);
        let mut tokens = Vec::new();
        for (draft, logits) in logits.enumerate() {
            let token = self.report(logits, |sampler| sampler.choose(logits, mask(draft)))?;
            self.slot.accept(token.id);
            let go_on = !self.slot.done && drafts.get(draft) == Some(&token.id);
            tokens.push(token);
            if !go_on {
                break;
            }
            self.slot.position += 1;
        }
        Ok(tokens)
    }

    fn choose(&mut self, logits: &[f32], mask: Option<&Mask>) -> Result<TokenId, Fault> {
        logits.clone_into(self.scores);
        self.slot.adjust(self.scores, mask);
        let noise = Noise::new(self.slot.sampling.seed, self.slot.position);
        self.kernels.draw(self.scores, &self.slot.sampling, noise).ok_or(Fault::NothingAllowed)
    }

    fn report(
        &mut self,
        logits: &[f32],
        choose: impl FnOnce(&mut Self) -> Result<TokenId, Fault>,
    ) -> Result<Token, Fault> {
        let total = self.kernels.log_sum_exp(logits).ok_or(Fault::NotFinite)?;
        let id = choose(self)?;
        let mut alternatives = likeliest(logits, self.slot.alternatives);
        alternatives.iter_mut().for_each(|(_, logit)| *logit -= total);
        Ok(Token { id, logprob: logits[id as usize] - total, alternatives })
    }
}

fn likeliest(logits: &[f32], count: usize) -> Vec<(TokenId, f32)> {
    let mut best: Vec<(TokenId, f32)> = Vec::new();
    if count > 0 {
        for (id, &logit) in (0..).zip(logits) {
            if best.get(count - 1).is_none_or(|last| logit > last.1) {
                best.insert(best.partition_point(|other| other.1 >= logit), (id, logit));
                best.truncate(count);
            }
        }
    }
    best
}

impl<K: Kernels> Backend for HostBackend<K> {
    fn admit(&mut self, slot: SlotId, sequence: &Sequence) -> Result<(), BackendError> {
        sequence.validate(self.program.vocabulary())?;
        self.slots.get(slot.0 as usize).ok_or(StepError("no such slot"))?;
        self.queue.push_back(Command::Admit(slot, Box::new(Slot::new(sequence))));
        Ok(())
    }

    fn copy_state(&mut self, from: Holder, to: Holder) -> Result<(), BackendError> {
        self.queue
            .push_back(Command::CopyState(from.index(&self.capacity)?, to.index(&self.capacity)?));
        Ok(())
    }

    fn forward(&mut self, step: &Step) -> Result<(), BackendError> {
        step.validate(&self.program, &self.capacity)?;
        self.queue.push_back(Command::Forward(step.clone()));
        Ok(())
    }

    fn drafts(&mut self, row: usize) -> Result<Vec<TokenId>, BackendError> {
        self.execute_all()?;
        let (row, _) = self.rows.get(row).ok_or(StepError("no such row"))?;
        Ok(drafts_of(&row.input).to_vec())
    }

    fn sample(&mut self, masks: &[Mask]) -> Result<(), BackendError> {
        self.queue.push_back(Command::Sample(masks.to_vec()));
        Ok(())
    }

    fn receive(&mut self) -> Result<Vec<Outcome>, BackendError> {
        loop {
            if let Some(outcomes) = self.log.pop_front() {
                return Ok(outcomes);
            }
            let command = self.queue.pop_front().ok_or(StepError("no sampled step is queued"))?;
            self.execute(command)?;
        }
    }

    fn logits(&mut self) -> Result<Vec<f32>, BackendError> {
        self.execute_all()?;
        let mut computed = self.logits.iter().copied();
        let mut all = Vec::new();
        for (row, ran) in &self.rows {
            let count = row.input.outputs() * self.program.vocabulary();
            match ran {
                Ok(true) => all.extend(computed.by_ref().take(count)),
                _ => all.resize(all.len() + count, 0.0),
            }
        }
        Ok(all)
    }

    /// Reading a clock costs a host so little that every step is timed, and none is run again.
    fn profile(&mut self) -> Result<Vec<Timing>, BackendError> {
        self.execute_all()?;
        let mut timings: Vec<Timing> = Vec::new();
        for (op, &time) in self.program.ops().iter().zip(self.kernels.op_times()) {
            let name = op.to_string();
            match timings.iter_mut().find(|timing| timing.name == name) {
                Some(timing) => timing.time += time,
                None => timings.push(Timing { name, time }),
            }
        }
        if !timings.is_empty() {
            timings.push(Timing { name: "sample".to_owned(), time: self.sampler_time });
        }
        Ok(timings)
    }

    fn traffic(&self) -> Traffic {
        self.kernels.traffic()
    }

    fn kinds_agree(&self) -> bool {
        true
    }
}
