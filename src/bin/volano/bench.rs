//! `volano bench`: a sweep of workloads over one loaded model.

use std::{
    io::{self, Write},
    num::NonZeroUsize,
};

use serde_json::json;
use volano::bench::{self, Workload};

use crate::{Failure, loading::Loading, note};

#[derive(clap::Args)]
#[command(after_help = "--prompt, --generate, --depth and --batch take lists such as 1,8,64, and \
                        every combination is timed.")]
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
    /// Timed runs after the warm-up. Their median is reported
    #[arg(long, value_name = "R", default_value = "3")]
    repeats: NonZeroUsize,
    /// Print each result as a line of JSON
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub fn execute(self) -> Result<(), Failure> {
        let workloads = self.workloads();
        let model = self.loading.builder().open()?;
        let mut bench = bench::Bench::load(&model, &workloads)?;
        note(format_args!("running on {}", model.device()));
        let mut out = io::stdout().lock();
        if !self.json {
            writeln!(out, " batch    depth   prompt  generate  prefill tok/s   decode tok/s")?;
        }
        for workload in workloads {
            bench.measure(&workload)?;
            let (mut prefills, mut decodes) = (Vec::new(), Vec::new());
            for _ in 0..self.repeats.get() {
                let rates = bench.measure(&workload)?;
                prefills.push(rates.prefill);
                decodes.push(rates.decode);
            }
            let (prefill, decode) = (median(&prefills), median(&decodes));
            let Workload { depth, prompt, generate, batch } = workload;
            if self.json {
                let result = json!({
                    "model": self.loading.model,
                    "device": model.device(),
                    "batch": batch,
                    "depth": depth,
                    "prompt": prompt,
                    "generate": generate,
                    "prefill_tok_s": prefill,
                    "decode_tok_s": decode,
                    "prefill_runs": prefills,
                    "decode_runs": decodes,
                });
                writeln!(out, "{result}")?;
            } else {
                let cell = |rate: f64| if rate > 0.0 { format!("{rate:.1}") } else { "-".into() };
                let (prefill, decode) = (cell(prefill), cell(decode));
                writeln!(
                    out,
                    "{batch:6} {depth:8} {prompt:8} {generate:9} {prefill:>14} {decode:>14}"
                )?;
            }
        }
        Ok(())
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
