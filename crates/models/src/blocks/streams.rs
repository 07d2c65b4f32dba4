//! A residual of several streams. A block reads a gated mean of them, and adds its result to each
//! with a weight of its own.

use volano_checkpoint::Config;
use volano_program::{Blend, Curve, Norm, Op, Spread, Value};

use crate::decoder::{Branch, Decoder};
use crate::settings::{MAX_WIDTH, size_up_to};
use crate::{Result, linear::Stored};

/// More streams than this is a damaged config.
const MAX_STREAMS: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct Streams {
    pub count: usize,
    /// The width of the bottleneck that gates come from.
    rank: usize,
}

impl Decoder<'_> {
    /// Makes the residual into copies of itself.
    pub fn split_residual(&mut self, config: &Config) -> Result<Streams> {
        let count = size_up_to(config, "hc_count", MAX_STREAMS)?;
        let width = size_up_to(config, "hidden_size", MAX_WIDTH)?;
        self.residual = self.graph.repeat(self.residual, count * width, "streams");
        Ok(*self.streams.insert(Streams { count, rank: config.size("hc_lowrank")? }))
    }

    /// Runs a `block` between the two halves of the connection that `module` holds.
    pub fn connect(
        &mut self,
        streams: Streams,
        module: &str,
        block: impl FnOnce(&mut Self, Branch) -> Result<()>,
    ) -> Result<()> {
        let (Streams { count, rank }, all) = (streams, self.graph.width(self.residual));
        let merged = self.modules.has(&format!("{module}.down_inject"));
        let mut linear =
            |part, rows| self.modules.linear(&format!("{module}.{part}"), &[rows, all], false);
        let [down, inject] = if merged {
            linear("down_inject", rank + count)?.split([rank, count])
        } else {
            [linear("input_mix_weight_down", rank)?, linear("block_inject_weight", count)?]
        };
        let norm = self.modules.norm(&format!("{module}.hc_norm"), all)?;
        let mut weights = inject.decode()?;
        let folded = weights.iter_mut().zip(norm.weight.iter().cycle());
        folded.for_each(|(weight, factor)| *weight *= factor / count as f32);

        let input = self.blend(streams, module, self.residual, norm, down)?.into();
        let result = self.graph.value("result", self.settings.width);
        block(self, Branch { input, output: result })?;
        let (epsilon, output) = (self.modules.epsilon, self.residual);
        self.graph.push(Op::Spread(Spread { input: result, weights, epsilon, output }));
        Ok(())
    }

    /// What the output head reads of the `selected` streams.
    pub fn last_blend(&mut self, streams: Streams, selected: Value) -> Result<Value> {
        let (module, all) = ("hyper_connection_mixer", self.graph.width(selected));
        let norm = self.modules.norm(&format!("{module}.hc_norm"), all)?;
        let name = format!("{module}.input_mix_weight_down");
        let down = self.modules.linear(&name, &[streams.rank, all], false)?;
        self.blend(streams, module, selected, norm, down)
    }

    fn blend(
        &mut self,
        Streams { count, rank }: Streams,
        module: &str,
        input: Value,
        norm: Norm,
        down: Stored,
    ) -> Result<Value> {
        let (width, graph) = (self.settings.width, &mut self.graph);
        let name = format!("{module}.input_mix_weight_up");
        let up = self.modules.linear(&name, &[count * width, rank], false)?;
        let streams = graph.normalize(input, norm, width, None);
        let curve = Some(Curve::Silu((count as f32).recip()));
        let narrow = graph.project_curved(streams, vec![down], curve, "bottleneck")?;
        let gates = graph.project(narrow, vec![up], "gates")?;
        let output = graph.value("blended", width);
        graph.push(Op::Blend(Blend { streams, gates, output }));
        Ok(output)
    }
}
