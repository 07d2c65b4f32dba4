//! A back end that hashes where a model would multiply. Its tokens depend on everything that a row
//! reads, so any wrong page, snapshot or kind of position changes them.

use std::collections::VecDeque;

use fastrand::Rng;
use volano_program::{
    Backend, BackendError, Capacity, Fault, History, Holder, Input, Kind, Mask, Outcome, Output,
    PAGE_TOKENS, PageId, Program, Row, Sequence, SlotId, Step, StepError, Token, TokenId,
};

#[derive(Default)]
struct Slot {
    sequence: Sequence,
    position: usize,
    done: bool,
}

/// A cell for each position of each page.
struct Cells(Vec<[u64; PAGE_TOKENS]>);

impl Cells {
    fn at(&mut self, pages: &[PageId], position: usize) -> &mut u64 {
        &mut self.0[pages[position / PAGE_TOKENS].0 as usize][position % PAGE_TOKENS]
    }

    fn digest(&mut self, pages: &[PageId], positions: impl Iterator<Item = usize>) -> u64 {
        positions.fold(0, |sum, at| sum.wrapping_mul(3).wrapping_add(*self.at(pages, at)))
    }
}

pub struct Fake {
    /// Unset, generated positions get other values than prompt ones, as on a GPU.
    kinds_agree: bool,
    /// Decides which rows fault, and with what chance.
    pub faults: Option<(Rng, f64)>,
    program: Program,
    capacity: Capacity,
    slots: Vec<Slot>,
    /// By [`Holder::index`].
    states: Vec<u64>,
    cells: Cells,
    window_cells: Cells,
    unsampled: Vec<Row>,
    log: VecDeque<Vec<Outcome>>,
}

pub fn mix(values: impl IntoIterator<Item = u64>) -> u64 {
    values
        .into_iter()
        .fold(1, |hash, value| (hash ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
}

impl Fake {
    /// Of `program`, only its window, its state and how it sees images matter.
    pub fn new(program: &Program, capacity: Capacity, kinds_agree: bool) -> Self {
        Self {
            kinds_agree,
            faults: None,
            program: program.clone(),
            capacity,
            slots: (0..capacity.slots).map(|_| Slot::default()).collect(),
            states: vec![0; capacity.slots + capacity.snapshots],
            cells: Cells(vec![[0; PAGE_TOKENS]; capacity.pages]),
            window_cells: Cells(vec![[0; PAGE_TOKENS]; capacity.window_pages]),
            unsampled: Vec::new(),
            log: VecDeque::new(),
        }
    }

    /// Runs a row one position after another. Rejected drafts leave their mark on pages alone.
    fn run(&mut self, row: &Row, masks: &[&Mask]) -> Outcome {
        let index = row.slot.0 as usize;
        let mask = |draft| masks.iter().copied().find(|mask| mask.draft == draft);
        let drafts = self.drafts_for(row);
        let end = self.slots[index].position + 1 + drafts.len();
        let mut tokens = self.run_certain(row, mask(0))?;
        if drafts.is_empty() || tokens.is_empty() {
            return Ok(tokens);
        }
        while !self.slots[index].done
            && drafts.get(tokens.len() - 1) == tokens.last().map(|t| &t.id)
        {
            tokens.extend(self.run_certain(row, mask(tokens.len()))?);
        }
        let state = self.states[index];
        (self.slots[index].position..end).for_each(|position| self.write(row, position, 0));
        self.states[index] = state;
        Ok(tokens)
    }

    fn drafts_for(&self, row: &Row) -> Vec<TokenId> {
        let Input::Drafted { count } = row.input else { return Vec::new() };
        History::of(&self.slots[row.slot.0 as usize].sequence).guess().take(count).collect()
    }

    fn run_certain(&mut self, row: &Row, mask: Option<&Mask>) -> Outcome {
        let index = row.slot.0 as usize;
        let slot = &self.slots[index];
        if slot.done {
            return Ok(Vec::new());
        }
        let (start, tokens, output) = match &row.input {
            Input::Given(given) => (given.position as usize, given.tokens.clone(), &given.output),
            _ => (slot.position, vec![*slot.sequence.reply.last().unwrap()], &Output::Sample),
        };
        let is_faulty = self.faults.as_mut().is_some_and(|(rng, chance)| rng.f64() < *chance);
        let differs = !self.kinds_agree && row.input.kind() == Kind::Generated;
        let mut results = Vec::new();
        for (position, &token) in (start..).zip(&tokens) {
            let shown = self.shown(row, position - start, position);
            self.write(row, position, mix([token.into(), differs.into(), is_faulty.into(), shown]));
            if let Output::Score(targets) = output {
                results.push(report(targets[position - start], self.read(row, position)));
            }
        }
        let end = start + tokens.len();
        self.slots[index].position = end;
        if is_faulty {
            return Err(Fault::NotFinite);
        }
        if let Output::Sample = output {
            let logits = self.read(row, end - 1);
            results.push(report(self.slots[index].draw(logits, mask)?, logits));
        }
        Ok(results)
    }

    /// A token's coordinates and its stand-in, or all of its image where that is seen both ways.
    fn shown(&self, row: &Row, index: usize, position: usize) -> u64 {
        let width = self.program.embedding_width();
        let embeddings =
            if let Input::Given(given) = &row.input { &*given.embeddings } else { &[] };
        let seen = match embeddings.iter().find(|image| image.tokens(width).contains(&index)) {
            Some(image) if self.program.keeps_images_whole() => &image.vectors,
            Some(image) => &image.vectors[(index - image.start) * width..][..width],
            None => &[],
        };
        let seen = seen.iter().step_by(width).map(|element| element.to_bits());
        mix(seen.chain(row.coordinates.of(index, position)).map(u64::from))
    }

    /// Computes a position from the one before it, the far end of its window and the state.
    fn write(&mut self, row: &Row, position: usize, input: u64) {
        let state = &mut self.states[row.slot.0 as usize];
        let mut value = mix([input, position as u64]);
        if let Some(before) = position.checked_sub(1) {
            let carried = if self.program.is_recurrent() { *state } else { 0 };
            let oldest = self.program.window().map_or(0, |window| {
                *self.window_cells.at(&row.window_pages, (position + 1).saturating_sub(window))
            });
            value = mix([value, carried, oldest, *self.cells.at(&row.pages, before)]);
        }
        *state = !value;
        *self.cells.at(&row.pages, position) = value;
        if self.program.window().is_some() {
            *self.window_cells.at(&row.window_pages, position) = value.swap_bytes();
        }
    }

    /// Stands for the logits at a position.
    fn read(&mut self, row: &Row, position: usize) -> u64 {
        let end = position + 1;
        let window = end.saturating_sub(self.program.window().unwrap_or(0))..end;
        mix([
            self.cells.digest(&row.pages, 0..end),
            self.window_cells.digest(&row.window_pages, window),
        ])
    }
}

impl Slot {
    fn draw(&mut self, logits: u64, mask: Option<&Mask>) -> Result<TokenId, Fault> {
        let sequence = &mut self.sequence;
        let mut first = mix([logits, sequence.sampling.seed, sequence.reply.len() as u64]) as u8;
        // A greedy reply mostly repeats itself.
        if sequence.sampling.is_greedy() && first > 24 {
            first = History::of(sequence).guess().next().unwrap() as u8;
        }
        let allows =
            |id: u32| mask.is_none_or(|mask| mask.allowed[id as usize / 32] >> (id % 32) & 1 == 1);
        let mut ids = (0..=u8::MAX).map(|offset| TokenId::from(first.wrapping_add(offset)));
        let id = ids.find(|&id| allows(id)).ok_or(Fault::NothingAllowed)?;
        sequence.reply.push(id);
        sequence.budget -= 1;
        self.done = sequence.budget == 0 || sequence.end_tokens.contains(&id);
        Ok(id)
    }
}

fn report(id: TokenId, logits: u64) -> Token {
    Token { id, logprob: -((logits >> 40) as f32), alternatives: Vec::new() }
}

impl Backend for Fake {
    fn admit(&mut self, slot: SlotId, sequence: &Sequence) -> Result<(), BackendError> {
        self.slots[slot.0 as usize] = Slot { sequence: sequence.clone(), ..Slot::default() };
        Ok(())
    }

    fn copy_state(&mut self, from: Holder, to: Holder) -> Result<(), BackendError> {
        self.states[to.index(&self.capacity)?] = self.states[from.index(&self.capacity)?];
        Ok(())
    }

    fn forward(&mut self, step: &Step) -> Result<(), BackendError> {
        step.validate(&self.program, &self.capacity).unwrap();
        self.unsampled.clone_from(&step.rows);
        Ok(())
    }

    fn drafts(&mut self, row: usize) -> Result<Vec<TokenId>, BackendError> {
        Ok(self.drafts_for(&self.unsampled[row]))
    }

    fn sample(&mut self, masks: &[Mask]) -> Result<(), BackendError> {
        let mut outcomes = Vec::new();
        for (index, row) in std::mem::take(&mut self.unsampled).iter().enumerate() {
            let masks: Vec<_> = masks.iter().filter(|mask| mask.row == index).collect();
            let outcome = self.run(row, &masks);
            self.slots[row.slot.0 as usize].done |= outcome.is_err();
            outcomes.push(outcome);
        }
        self.log.push_back(outcomes);
        Ok(())
    }

    fn receive(&mut self) -> Result<Vec<Outcome>, BackendError> {
        Ok(self.log.pop_front().expect("a sampled step is queued"))
    }

    fn logits(&mut self) -> Result<Vec<f32>, BackendError> {
        Err(StepError("the fake device has no logits").into())
    }

    fn kinds_agree(&self) -> bool {
        self.kinds_agree
    }
}
