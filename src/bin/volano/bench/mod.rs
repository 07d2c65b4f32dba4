//! `volano bench`: a sweep of workloads over one loaded model.

mod profile;
mod tower;

use std::{
    io::{self, Write},
    num::NonZeroUsize,
};

use serde_json::{Value, json};
use volano::{
    CheckpointError, Error, Opened, RandomFormat, Traffic,
    bench::{self, ImageSize, Stage, Workload},
};

use crate::{Failure, loading::Loading, note, streamed::Streamed};
use profile::Ceilings;

#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    loading: Loading,
    /// Tokens that each sequence reads, timed as prefill
    #[arg(long, value_name = "P", value_delimiter = ',', default_value = "512")]
    prompt: Vec<usize>,
    /// Tokens that each sequence then generates, timed as decode
    #[arg(long, value_name = "G", value_delimiter = ',', default_value = "128")]
    generate: Vec<usize>,
    /// Tokens that each sequence has read before, untimed
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "0")]
    depth: Vec<usize>,
    /// Sequences that run together
    #[arg(long, value_name = "B", value_delimiter = ',', default_value = "1")]
    batch: Vec<NonZeroUsize>,
    /// Time the vision tower instead, on pictures of these sizes in pixels
    #[arg(long, value_name = "WxH", value_delimiter = ',', value_parser = tower::image_size)]
    #[arg(conflicts_with_all = ["prompt", "generate", "depth", "batch", "profile"])]
    image: Vec<ImageSize>,
    /// Timed runs after the warm-up. Their median is reported
    #[arg(long, value_name = "R", default_value = "3")]
    repeats: NonZeroUsize,
    /// Make up weights in this format, such as bf16, q4_k or q8_0+mxfp4. MODEL needs only a config
    #[arg(long, value_name = "FORMAT")]
    random_weights: Option<RandomFormat>,
    /// Also time each kind of op in the last step of prefill and of decode
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    ceilings: Ceilings,
    /// Print each result as a line of JSON
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub fn execute(self) -> Result<(), Failure> {
        let workloads = self.workloads();
        let model = match &self.random_weights {
            Some(format) => self.loading.builder().open_random(Some(format.clone()))?,
            None => self.loading.builder().open().inspect_err(|error| {
                if let Error::Checkpoint(CheckpointError::NoWeights { .. }) = error {
                    note(format_args!("a config alone can be timed with --random-weights FORMAT"));
                }
            })?,
        };
        let random = model.checkpoint().random_weights();
        for sentence in random.iter().flat_map(|random| random.substitutions()) {
            note(format_args!("{sentence}"));
        }
        if !self.image.is_empty() {
            return self.time_tower(&model);
        }
        let largest =
            |workload: &Workload| if self.profile { workload.for_profile() } else { *workload };
        let mut bench = bench::Bench::load(&model, &Vec::from_iter(workloads.iter().map(largest)))?;
        note(format_args!("running on {}", model.device()));
        let mut out = io::stdout().lock();
        for (index, workload) in workloads.into_iter().enumerate() {
            if !self.json && (index == 0 || self.profile) {
                writeln!(out, " batch    depth   prompt  generate  prefill tok/s   decode tok/s")?;
            }
            bench.measure(&workload)?;
            let (mut prefills, mut decodes) = (Vec::new(), Vec::new());
            let mut traffic = [Traffic::default(); 2];
            for _ in 0..self.repeats.get() {
                let rates = bench.measure(&workload)?;
                prefills.push(rates.prefill);
                decodes.push(rates.decode);
                traffic = [0, 1].map(|stage| traffic[stage] + rates.experts[stage]);
            }
            let (prefill, decode) = (median(&prefills), median(&decodes));
            let Workload { depth, prompt, generate, batch } = workload;
            let stages = [("prefill", Stage::Prefill, prompt), ("decode", Stage::Decode, generate)];
            let streamed =
                stages.into_iter().zip(traffic).filter_map(|((name, _, tokens), traffic)| {
                    Some((name, Streamed::new(traffic, tokens * batch * self.repeats.get())?))
                });
            let mut profiles = Vec::new();
            for (name, stage, _) in stages.into_iter().filter(|stage| self.profile && stage.2 > 0) {
                profiles.push((name, bench.profile(&workload, stage)?));
            }
            if profiles.iter().any(|(_, profile)| profile.ops.is_empty()) {
                note(format_args!("{} has no timers, so there is no profile", model.device()));
                profiles.clear();
            }
            if self.json {
                let own = json!({
                    "batch": batch,
                    "depth": depth,
                    "prompt": prompt,
                    "generate": generate,
                    "prefill_tok_s": prefill,
                    "decode_tok_s": decode,
                    "prefill_runs": prefills,
                    "decode_runs": decodes,
                });
                let mut result = self.described(&model, own);
                streamed.for_each(|(stage, one)| result[format!("{stage}_experts")] = one.json());
                for (stage, profile) in &profiles {
                    result[format!("{stage}_profile")] = self.ceilings.json(profile);
                }
                writeln!(out, "{result}")?;
            } else {
                let cell = |rate: f64| if rate > 0.0 { format!("{rate:.1}") } else { "-".into() };
                let (prefill, decode) = (cell(prefill), cell(decode));
                writeln!(
                    out,
                    "{batch:6} {depth:8} {prompt:8} {generate:9} {prefill:>14} {decode:>14}"
                )?;
                for (stage, streamed) in streamed {
                    writeln!(out, "        {stage}: {streamed}")?;
                }
                for (stage, profile) in &profiles {
                    self.ceilings.write_table(&mut out, stage, profile)?;
                }
            }
        }
        Ok(())
    }

    /// A line of JSON: what ran where, and then its `own` fields.
    fn described(&self, model: &Opened, own: Value) -> Value {
        let format = model.checkpoint().random_weights().map(|random| random.format().to_string());
        let mut line = json!({
            "model": self.loading.model,
            "device": model.device(),
            "random_weights": format,
        });
        own.as_object().into_iter().flatten().for_each(|(key, value)| line[key] = value.clone());
        line
    }

    fn workloads(&self) -> Vec<Workload> {
        let mut all = Vec::new();
        for batch in self.batch.iter().map(|batch| batch.get()) {
            for &depth in &self.depth {
                for &prompt in &self.prompt {
                    let workload = |&generate| Workload { depth, prompt, generate, batch };
                    all.extend(self.generate.iter().map(workload));
                }
            }
        }
        all
    }
}

fn median(rates: &[f64]) -> f64 {
    let mut sorted = rates.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}
