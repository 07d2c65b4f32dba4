//! Whole requests, and the plainest way to answer one, which other ways must match.

use volano_program::{Device, MAX_DRAFTS, Mask, Sampling, Sequence, Token};

use crate::{
    Decoder,
    report::{Checked, Report},
    rig::{CAPACITY, Rig, Seat},
    seeded::Seeded,
};

/// A prompt and how to answer it.
#[derive(Clone)]
pub struct Request {
    pub sequence: Sequence,
    /// For each token of the reply, what a grammar allows. Empty if there is none.
    pub grammar: Vec<Vec<u32>>,
}

impl Request {
    /// Seeds take turns at greedy, plain, cut-off and penalized sampling.
    pub fn new(seed: u64, prompt: usize, budget: u32, vocabulary: usize) -> Self {
        let plain = Sampling { seed, ..Sampling::default() };
        let sampling = match seed % 4 {
            0 => Sampling { temperature: 0.0, ..plain },
            1 => plain,
            2 => Sampling { temperature: 1.4, top_k: 40, top_p: 0.9, min_p: 0.01, ..plain },
            // A reward for repeating makes every count matter, even in a short reply.
            _ => Sampling {
                repetition_penalty: 1.3,
                frequency_penalty: 1.5,
                presence_penalty: -5.0,
                ..plain
            },
        };
        let prompt = Seeded::new(seed).tokens(prompt, vocabulary);
        let alternatives = seed as usize % 3;
        let sequence = Sequence { sampling, prompt, budget, alternatives, ..Sequence::default() };
        Self { sequence, grammar: Vec::new() }
    }

    /// What is left of it after the first tokens of its reply.
    pub fn resumed(&self, replied: &[Token]) -> Self {
        let mut resumed = self.clone();
        resumed.sequence.reply = replied.iter().map(|token| token.id).collect();
        resumed.sequence.budget -= replied.len() as u32;
        resumed
    }

    pub fn admit(&self, rig: &mut Rig) -> Checked<Seat> {
        let Sequence { prompt, reply, budget, .. } = &self.sequence;
        rig.admit(&self.sequence, prompt.len() + reply.len() + *budget as usize + MAX_DRAFTS)
    }

    /// The masks of a row that has `drafts`, and follows `replied` tokens of the reply.
    pub fn masks(&self, row: usize, replied: usize, drafts: usize) -> Vec<Mask> {
        let allowed = self.grammar.iter().skip(replied).take(1 + drafts).cloned();
        allowed.enumerate().map(|(draft, allowed)| Mask { row, draft, allowed }).collect()
    }

    /// Takes back every seat, then answers alone.
    pub fn answer(&self, rig: &mut Rig) -> Checked<Vec<Token>> {
        rig.vacate();
        let seat = self.admit(rig)?;
        self.answer_in(rig, &seat)
    }

    /// Answers one token and one step at a time, to the end of the budget.
    pub fn answer_in(&self, rig: &mut Rig, seat: &Seat) -> Checked<Vec<Token>> {
        let mut reply = Vec::new();
        for replied in 0..self.sequence.budget as usize {
            let row =
                if replied == 0 { seat.prefill(&self.sequence.prompt) } else { seat.fed(&[]) };
            let tokens = rig.step(vec![row], &self.masks(0, replied, 0))?.remove(0)?;
            let [token] = tokens.try_into().map_err(|t| format!("step {replied} gave {t:?}"))?;
            reply.push(token);
        }
        Ok(reply)
    }
}

/// Runs a test on each of the tiny models.
pub fn with_decoders(device: &dyn Device, test: impl Fn(&mut Rig, &mut Report) -> Checked) {
    Report::run(device.name(), |report| {
        for decoder in Decoder::pair() {
            report.case(decoder.encoding, |report| {
                test(&mut Rig::load(device, &decoder.program(), CAPACITY)?, report)
            });
        }
        Ok(())
    });
}
