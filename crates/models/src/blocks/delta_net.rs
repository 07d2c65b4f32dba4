//! Gated DeltaNet, with its projections.

use volano_checkpoint::Config;
use volano_program::{DeltaNet, Norm, Op};

use crate::decoder::{Branch, Decoder};
use crate::{Result, linear::Stored};

#[derive(Clone, Copy)]
struct Heads {
    keys: usize,
    values: usize,
    key_width: usize,
    value_width: usize,
}

impl Heads {
    fn read(config: &Config) -> Result<Self> {
        let heads = Self {
            keys: config.size("linear_num_key_heads")?,
            values: config.size("linear_num_value_heads")?,
            key_width: config.size("linear_key_head_dim")?,
            value_width: config.size("linear_value_head_dim")?,
        };
        if !heads.values.is_multiple_of(heads.keys) {
            let expected = format!("a multiple of {}", heads.keys);
            return Err(config.invalid("linear_num_value_heads", expected).into());
        }
        Ok(heads)
    }

    fn outputs(self) -> usize {
        self.values * self.value_width
    }

    fn channels(self) -> usize {
        2 * self.keys * self.key_width + self.outputs()
    }
}

impl Decoder<'_> {
    pub fn delta_net(&mut self, layer: usize, branch: Branch, config: &Config) -> Result<()> {
        let (module, heads) = (format!("layers.{layer}.linear_attn"), Heads::read(config)?);
        let name = |part: &str| format!("{module}.{part}");
        let parts = self.delta_net_inputs(&module, heads)?;
        let input = self.graph.project(branch.input, parts, "projected")?;
        let output = self.graph.value("attended", heads.outputs());

        let modules = &mut self.modules;
        let taps = config.size("linear_conv_kernel_dim")?;
        let decay_rates = if modules.shape(&name("A")).is_some() {
            modules.values(&name("A"), &[heads.values])?.iter().map(|a| -a).collect()
        } else {
            modules.values(&name("A_log"), &[heads.values])?.iter().map(|a| a.exp()).collect()
        };
        // No family adds one to this norm's weights.
        let weight = modules.values(&name("norm.weight"), &[heads.value_width])?;
        self.graph.push(Op::DeltaNet(DeltaNet {
            sigmoid_gate: has_sigmoid_gate(config)?,
            input,
            output,
            key_heads: heads.keys,
            value_heads: heads.values,
            key_width: heads.key_width,
            value_width: heads.value_width,
            interleaved: config.flag("interleaved_value_heads")?,
            convolution: modules.convolution(&name("conv1d"), heads.channels(), taps)?,
            decay_rates,
            step_biases: modules.values(&name("dt_bias"), &[heads.values])?,
            norm: Norm { weight, epsilon: modules.epsilon },
        }));

        let shape = [self.settings.width, heads.outputs()];
        let weights = modules.linear(&name("out_proj"), &shape, false)?;
        self.write(output, weights, branch.output)
    }

    /// Queries, keys, values and gates, and then strengths and steps. Each of the two is stored
    /// with the rows of a key head together, or in one tensor in this order, or in two.
    fn delta_net_inputs(&mut self, module: &str, heads: Heads) -> Result<Vec<Stored>> {
        let Heads { keys, values, key_width, value_width } = heads;
        let name = |part: &str| format!("{module}.in_proj_{part}");
        let [qkvz, qkv_z, ba, b_a] =
            ["qkvz", "qkv_z", "ba", "b_a"].map(|part| self.modules.has(&name(part)));
        let shape = |rows| [rows, self.settings.width];
        let mut linear = |part, rows| self.modules.linear(&name(part), &shape(rows), false);

        let (channels, gates, sharing) = (heads.channels(), heads.outputs(), values / keys);
        let mut parts = if qkvz {
            let runs = [key_width, key_width, sharing * value_width, sharing * value_width];
            vec![Stored::join(&linear("qkvz", channels + gates)?.split(runs))?]
        } else if qkv_z {
            vec![linear("qkv_z", channels + gates)?]
        } else {
            vec![linear("qkv", channels)?, linear("z", gates)?]
        };
        if ba {
            parts.push(Stored::join(&linear("ba", 2 * values)?.split([sharing; 2]))?);
        } else if b_a {
            parts.push(linear("b_a", 2 * values)?);
        } else {
            parts.extend([linear("b", values)?, linear("a", values)?]);
        }
        Ok(parts)
    }
}

fn has_sigmoid_gate(config: &Config) -> Result<bool> {
    match config.get::<String>("output_gate_type")?.as_deref() {
        None | Some("silu" | "swish") => Ok(false),
        Some("sigmoid") => Ok(true),
        _ => Err(config.unsupported("output_gate_type", "it has silu and sigmoid").into()),
    }
}
