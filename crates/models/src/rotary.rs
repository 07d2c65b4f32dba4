//! Rotary frequencies. As in transformers, scalars are worked out in f64 and each frequency in f32.

use std::f64::consts::TAU;

use serde_json::{Value, json};
use volano_checkpoint::{CheckpointError, Config, Positive};
use volano_program::Rotary;

/// How positions are encoded, and how many of them the model was trained for.
pub(crate) struct Positions {
    pub rotary: Rotary,
    pub context: usize,
}

impl Positions {
    /// `divisors` are a GGUF file's own scaling, one for each frequency.
    pub fn read(
        config: &Config,
        head_width: usize,
        divisors: Option<Vec<f32>>,
    ) -> Result<Self, CheckpointError> {
        let mut scaling = config.section("rope_scaling")?;
        if scaling.keys().next().is_none() {
            scaling = config.section("rope_parameters")?;
        }
        config.refuse_unless("partial_rotary_factor", &json!(1))?;
        scaling.refuse_unless("partial_rotary_factor", &json!(1))?;
        for key in ["mrope_section", "full_attention", "sliding_attention"] {
            scaling.refuse_unless(key, &Value::Null)?;
        }
        let base = scaling.positive("rope_theta")?.or(config.positive("rope_theta")?);
        let Positive::<usize>(mut context) = config.require("max_position_embeddings")?;
        let original = "original_max_position_embeddings";
        let original = config.positive(original)?.or(scaling.positive(original)?);
        let unscaled = Unscaled {
            base: base.unwrap_or(10_000.0),
            width: head_width,
            context: original.unwrap_or(context) as f64,
        };

        let type_key = if scaling.raw("rope_type").is_some() { "rope_type" } else { "type" };
        let (mut frequencies, magnitude) = match scaling.get::<String>(type_key)?.as_deref() {
            None | Some("default") => (unscaled.frequencies().collect(), 1.0),
            Some("linear") => {
                let factor = required(&scaling, "factor")? as f32;
                (unscaled.frequencies().map(|frequency| frequency / factor).collect(), 1.0)
            }
            Some("llama3") => (unscaled.llama3(&scaling)?, 1.0),
            Some("yarn") => {
                let factor =
                    scaling.positive("factor")?.unwrap_or(context as f64 / unscaled.context);
                // People turn YaRN on without raising the length beside it.
                context = context.max((unscaled.context * factor).min(1e9) as usize);
                (unscaled.yarn(&scaling, factor)?, yarn_magnitude(&scaling, factor)? as f32)
            }
            Some(_) => {
                return Err(
                    scaling.unsupported(type_key, "it has default, linear, llama3 and yarn")
                );
            }
        };
        for (frequency, divisor) in frequencies.iter_mut().zip(divisors.iter().flatten()) {
            *frequency /= divisor;
        }
        if !frequencies.iter().chain([&magnitude]).all(|x| x.is_finite()) {
            return Err(config.invalid("rope_scaling", "such that every frequency is finite"));
        }
        Ok(Self { rotary: Rotary { frequencies: frequencies.into(), magnitude }, context })
    }
}

/// The embedding that a model had before its context was stretched.
struct Unscaled {
    base: f64,
    width: usize,
    context: f64,
}

impl Unscaled {
    /// The reciprocal of each frequency.
    fn powers(&self) -> impl Iterator<Item = f32> {
        (0..self.width).step_by(2).map(|i| (self.base as f32).powf(i as f32 / self.width as f32))
    }

    fn frequencies(&self) -> impl Iterator<Item = f32> {
        self.powers().map(f32::recip)
    }

    /// Slows long waves by the factor, keeps short ones, and blends those between.
    fn llama3(&self, scaling: &Config) -> Result<Vec<f32>, CheckpointError> {
        let factor = required(scaling, "factor")? as f32;
        let low = required(scaling, "low_freq_factor")?;
        let high = required(scaling, "high_freq_factor")?;
        let scale = |frequency: f32| match TAU as f32 / frequency {
            wavelength if wavelength > (self.context / low) as f32 => frequency / factor,
            wavelength if wavelength < (self.context / high) as f32 => frequency,
            wavelength => {
                let kept = (self.context as f32 / wavelength - low as f32) / (high - low) as f32;
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        };
        Ok(self.frequencies().map(scale).collect())
    }

    /// The same idea, with a blend that is linear in a frequency's index.
    fn yarn(&self, scaling: &Config, factor: f64) -> Result<Vec<f32>, CheckpointError> {
        let width = self.width as f64;
        let index =
            |turns: f64| width * (self.context / (turns * TAU)).ln() / (2.0 * self.base.ln());
        let mut low = index(nonzero(scaling, "beta_fast")?.unwrap_or(32.0));
        let mut high = index(nonzero(scaling, "beta_slow")?.unwrap_or(1.0));
        if scaling.get("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(width - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        let scale = |(i, power): (usize, f32)| {
            let kept = 1.0 - ((i as f32 - low as f32) / span as f32).clamp(0.0, 1.0);
            (factor as f32 * power).recip() * (1.0 - kept) + power.recip() * kept
        };
        Ok(self.powers().enumerate().map(scale).collect())
    }
}

fn yarn_magnitude(scaling: &Config, factor: f64) -> Result<f64, CheckpointError> {
    let grown = |rate: f64| 0.1 * rate * factor.max(1.0).ln() + 1.0;
    let rates = nonzero(scaling, "mscale")?.zip(nonzero(scaling, "mscale_all_dim")?);
    let derived = rates.map_or(grown(1.0), |(rate, all)| grown(rate) / grown(all));
    Ok(scaling.positive("attention_factor")?.unwrap_or(derived))
}

fn required(scaling: &Config, key: &str) -> Result<f64, CheckpointError> {
    scaling.require(key).map(|Positive(value)| value)
}

/// A setting for which zero means absent.
fn nonzero(scaling: &Config, key: &str) -> Result<Option<f64>, CheckpointError> {
    if scaling.get(key)? == Some(0.0_f64) { Ok(None) } else { scaling.positive(key) }
}
