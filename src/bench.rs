//! Times the engine, sampler included, on random tokens.

use std::{iter::repeat_with, time::Instant};

use fastrand::Rng;
use volano_engine::{Limits, Plan, Request, Scheduler};
use volano_program::{PAGE_TOKENS, Sampling};

use crate::{Error, Opened, RequestError};

/// What to time. Token counts are those of each sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    /// Tokens put in the cache first, untimed.
    pub depth: usize,
    /// Tokens then read, and timed as prefill.
    pub prompt: usize,
    /// Steps then taken at temperature 1, and timed as decode.
    pub generate: usize,
    /// Sequences that go through each of those stages together.
    pub batch: usize,
}

/// Tokens a second, summed over the batch. A stage without tokens has a rate of zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rates {
    /// While reading the prompts.
    pub prefill: f64,
    /// While generating.
    pub decode: f64,
}

impl Workload {
    /// Even a sequence without a prompt starts from one token.
    fn given(&self) -> usize {
        self.depth.saturating_add(self.prompt).max(1)
    }

    /// Prefill samples one token, and each decode step another.
    fn context(&self) -> usize {
        self.given().saturating_add(self.generate).saturating_add(1)
    }

    fn cache_tokens(&self) -> usize {
        self.context().div_ceil(PAGE_TOKENS).saturating_mul(PAGE_TOKENS).saturating_mul(self.batch)
    }

    fn check(&self, plan: &Plan) -> Result<(), Error> {
        let sizes = [
            ("context", self.context(), plan.capacity.context),
            ("cache", self.cache_tokens(), plan.cache_tokens()),
            ("batch", self.batch, plan.capacity.slots),
        ];
        match sizes.into_iter().find(|(_, needed, planned)| needed > planned) {
            Some((what, needed, planned)) => Err(Error::Workload { what, needed, planned }),
            None => Ok(()),
        }
    }
}

/// A model that is loaded to be timed. It has no tokenizer, and ignores end tokens.
pub struct Bench {
    scheduler: Scheduler,
    plan: Plan,
    vocabulary: u32,
    rng: Rng,
}

impl Bench {
    /// Loads `model` with its usual plan, enlarged if one of `workloads` needs more.
    pub fn load(model: &Opened, workloads: &[Workload]) -> Result<Self, Error> {
        let most = |size: fn(&Workload) -> usize| workloads.iter().map(size).max();
        let fits = |plan: &Plan| workloads.iter().try_for_each(|workload| workload.check(plan));
        let mut plan = model.plan()?;
        if fits(&plan).is_err() {
            let context = model.limits.context.or(most(Workload::context));
            plan = model.plan_with(&Limits {
                context,
                cache_tokens: model
                    .limits
                    .cache_tokens
                    .or(most(Workload::cache_tokens).max(context)),
                sequences: model.limits.sequences.or(most(|workload| workload.batch)),
                ..model.limits
            })?;
            fits(&plan)?;
        }
        let vocabulary = model.program().vocabulary().min(model.program().token_ids()) as u32;
        Ok(Self { scheduler: model.schedule(&plan)?, plan, vocabulary, rng: Rng::new() })
    }

    /// Runs `workload` once, on fresh tokens and seeds.
    pub fn measure(&mut self, workload: &Workload) -> Result<Rates, Error> {
        workload.check(&self.plan)?;
        let mut streams = Vec::new();
        for _ in 0..workload.batch {
            let tokens = repeat_with(|| self.rng.u32(..self.vocabulary));
            let request = Request {
                prompt: tokens.take(workload.given()).collect(),
                sampling: Sampling { seed: self.rng.u64(..), ..Sampling::default() },
                max_tokens: Some(workload.generate + 1),
                ..Request::default()
            };
            streams.push(self.scheduler.submit(request).map_err(RequestError::from)?);
        }
        let mut rate = |horizon, tokens: usize| {
            let start = Instant::now();
            self.scheduler.run_to(horizon);
            (tokens * workload.batch) as f64 / start.elapsed().as_secs_f64().max(1e-9)
        };
        rate(workload.depth, 0);
        let prefill = rate(workload.given(), workload.prompt);
        let decode = rate(usize::MAX, workload.generate);
        // A sequence that failed did less work than it is counted for.
        streams.into_iter().flatten().try_for_each(|event| event.map(drop))?;
        Ok(Rates { prefill, decode })
    }
}
