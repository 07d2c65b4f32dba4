//! Rotary frequencies. As in transformers, scalars are worked out in f64 and each frequency in f32.

use std::f64::consts::TAU;

use serde_json::{Value, json};
use volano_checkpoint::{CheckpointError, Config, Positive};
use volano_program::Rotary;

use crate::{Result, decoder::Decoder};

impl Decoder<'_> {
    /// The rotation that a config gives a head. It may stretch the model's context.
    pub fn rotary(&mut self, config: &Config, head_width: usize) -> Result<Rotary> {
        let scaling = scaling(config)?;
        for key in LAYER_TYPES {
            scaling.refuse_unless(key, &Value::Null)?;
        }
        let has_sections = self.family.understands.contains(&SECTIONS);
        if !has_sections {
            scaling.refuse_unless(SECTIONS, &Value::Null)?;
        }
        let kind = Kind::of(&scaling)?;
        let proportional = matches!(kind, Kind::Proportional);
        let may_be_partial = proportional || self.family.understands.contains(&PARTIAL);
        let turned = turned_elements(config, &scaling, head_width, may_be_partial)?;

        let base = scaling.positive("rope_theta")?.or(config.positive("rope_theta")?);
        let context = config.size("max_position_embeddings")?;
        let original = "original_max_position_embeddings";
        let original = config.positive(original)?.or(scaling.positive(original)?);
        let unscaled = Unscaled {
            base: base.unwrap_or(10_000.0),
            width: if proportional { head_width } else { turned },
            context: original.unwrap_or(context) as f64,
        };

        let (mut frequencies, magnitude) = match kind {
            Kind::Default => (unscaled.slowed(1.0), 1.0),
            Kind::Linear => (unscaled.slowed(required(&scaling, "factor")?), 1.0),
            // The frequencies of a whole head, of which the slowest stand still.
            Kind::Proportional => {
                let mut frequencies = unscaled.slowed(scaling.positive("factor")?.unwrap_or(1.0));
                frequencies[turned / 2..].fill(0.0);
                (frequencies, 1.0)
            }
            Kind::Llama3 => (unscaled.llama3(&scaling)?, 1.0),
            Kind::Yarn => {
                let factor =
                    scaling.positive("factor")?.unwrap_or(context as f64 / unscaled.context);
                // People turn YaRN on without raising the length beside it.
                self.context = self.context.max((unscaled.context * factor).min(1e9) as usize);
                (unscaled.yarn(&scaling, factor)?, yarn_magnitude(&scaling, factor)? as f32)
            }
        };
        if scaling.flag("has_divisors")? {
            let divisors = self.modules.rotary_divisors(frequencies.len())?;
            frequencies.iter_mut().zip(divisors).for_each(|(frequency, by)| *frequency /= by);
        }
        if !frequencies.iter().chain([&magnitude]).all(|x| x.is_finite()) {
            let expected = "such that every frequency is finite";
            return Err(config.invalid("rope_scaling", expected).into());
        }
        let mut rotary = Rotary { magnitude, ..Rotary::new(frequencies.into()) };
        // Text has the same position on all axes, so they matter only to images.
        if has_sections && self.vision().is_some() {
            let holder = if scaling.raw(SECTIONS).is_some() { &scaling } else { config };
            rotary.axes = interleaved_axes(holder, rotary.frequencies.len())?.into();
        }
        Ok(rotary)
    }
}

/// Time, row and column take turns, until the last two have had their shares of the frequencies.
fn interleaved_axes(holder: &Config, frequencies: usize) -> Result<Vec<u8>> {
    let shares: Vec<usize> = holder.require(SECTIONS)?;
    if shares.len() < 3 {
        return Err(holder.invalid(SECTIONS, "a list of three counts").into());
    }
    Ok((0..frequencies).map(|i| if i / 3 < shares[i % 3] { (i % 3) as u8 } else { 0 }).collect())
}

/// The plain frequencies for this many elements.
pub(crate) fn frequencies(base: f64, width: usize) -> Vec<f32> {
    Unscaled { base, width, context: 0.0 }.frequencies().collect()
}

/// Checks the rotary type of the whole model, and of each type of layer that has its own.
pub(crate) fn refuse_unknown_types(config: &Config) -> Result<(), CheckpointError> {
    let scaling = scaling(config)?;
    Kind::of(&scaling)?;
    LAYER_TYPES.iter().try_for_each(|key| Kind::of(&scaling.section(key)?).map(drop))
}

fn scaling(config: &Config) -> Result<Config, CheckpointError> {
    let older = config.section("rope_scaling")?;
    if older.keys().next().is_some() { Ok(older) } else { config.section("rope_parameters") }
}

enum Kind {
    Default,
    Linear,
    Proportional,
    Llama3,
    Yarn,
}

impl Kind {
    fn of(scaling: &Config) -> Result<Self, CheckpointError> {
        let key = if scaling.raw("rope_type").is_some() { "rope_type" } else { "type" };
        match scaling.get::<String>(key)?.as_deref() {
            None | Some("default") => Ok(Self::Default),
            Some("linear") => Ok(Self::Linear),
            Some("proportional") => Ok(Self::Proportional),
            Some("llama3") => Ok(Self::Llama3),
            Some("yarn") => Ok(Self::Yarn),
            Some(_) => {
                Err(scaling
                    .unsupported(key, "it has default, linear, proportional, llama3 and yarn"))
            }
        }
    }
}

pub(crate) const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];
const SECTIONS: &str = "mrope_section";
const PARTIAL: &str = "partial_rotary_factor";

/// How many of a head's elements are turned.
fn turned_elements(
    config: &Config,
    scaling: &Config,
    head_width: usize,
    may_be_partial: bool,
) -> Result<usize> {
    let holder = if scaling.raw(PARTIAL).is_some() { scaling } else { config };
    if !may_be_partial {
        holder.refuse_unless(PARTIAL, &json!(1))?;
    }
    let turned = (head_width as f64 * holder.positive(PARTIAL)?.unwrap_or(1.0)) as usize;
    if turned > head_width || !turned.is_multiple_of(2) {
        let expected = format!("a share that leaves an even number of {head_width} elements");
        return Err(holder.invalid(PARTIAL, expected).into());
    }
    Ok(turned)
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

    fn slowed(&self, factor: f64) -> Vec<f32> {
        self.frequencies().map(|frequency| frequency / factor as f32).collect()
    }

    /// Slows long waves by the factor, keeps short ones, and blends those between.
    fn llama3(&self, scaling: &Config) -> Result<Vec<f32>> {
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
    fn yarn(&self, scaling: &Config, factor: f64) -> Result<Vec<f32>> {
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

fn yarn_magnitude(scaling: &Config, factor: f64) -> Result<f64> {
    let grown = |rate: f64| 0.1 * rate * factor.max(1.0).ln() + 1.0;
    let rates = nonzero(scaling, "mscale")?.zip(nonzero(scaling, "mscale_all_dim")?);
    let derived = rates.map_or(grown(1.0), |(rate, all)| grown(rate) / grown(all));
    Ok(scaling.positive("attention_factor")?.unwrap_or(derived))
}

fn required(scaling: &Config, key: &str) -> Result<f64> {
    Ok(scaling.require(key).map(|Positive(value)| value)?)
}

/// A setting for which zero means absent.
fn nonzero(scaling: &Config, key: &str) -> Result<Option<f64>> {
    if scaling.get(key)? == Some(0.0_f64) { Ok(None) } else { Ok(scaling.positive(key)?) }
}
