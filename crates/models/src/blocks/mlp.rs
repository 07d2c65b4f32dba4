//! The dense feed-forward block.

use volano_checkpoint::Config;
use volano_program::Activation;

use crate::decoder::{Branch, Decoder};
use crate::{Result, linear::Stored};

#[derive(Clone, Copy)]
pub(crate) struct MlpOptions {
    pub inner_width: usize,
    pub activation: Activation,
    pub bias: bool,
}

impl MlpOptions {
    /// As wide as a config says, with SiLU and no biases.
    pub fn read(config: &Config) -> Result<Self> {
        let inner_width = config.size("intermediate_size")?;
        Ok(Self { inner_width, activation: Activation::Silu, bias: false })
    }
}

impl Decoder<'_> {
    pub fn mlp(&mut self, layer: usize, branch: Branch, options: MlpOptions) -> Result<()> {
        let [gate, up, down] = self.feed_forward(&format!("layers.{layer}.mlp"), &[], options)?;
        let gated = self.graph.project_gated(branch.input, [gate, up], options.activation)?;
        self.write(gated, down, branch.output)
    }

    /// A module's gate, up and down projections, whose shapes start with `leading`.
    pub(super) fn feed_forward(
        &mut self,
        module: &str,
        leading: &[usize],
        MlpOptions { inner_width, bias, .. }: MlpOptions,
    ) -> Result<[Stored; 3]> {
        let width = self.settings.width;
        let mut linear = |part, shape: [usize; 2]| {
            self.modules.linear(&format!("{module}.{part}_proj"), &[leading, &shape].concat(), bias)
        };
        let inward = [inner_width, width];
        Ok([linear("gate", inward)?, linear("up", inward)?, linear("down", [width, inner_width])?])
    }
}
