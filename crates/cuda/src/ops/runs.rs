//! Lowers [`Normalize`] and [`Spread`], which share a kernel that passes over runs of a value.
//!
//! A spread's shares depend on the streams alone, so a norm that reads those beforehand works them
//! out on the way. The adding is left to a norm that follows. Between two sublayers, one launch
//! then does all three.

use volano_program::{Normalize, Op, Spread, Value};

use super::elementwise::warps;
use super::{Lowered, Lowering};
use crate::launch::{Launch, arguments};
use crate::pass::Pass;
use crate::resources::{Address, Workspace};

/// Blocks take more than one token once each processor has this many warps.
const PROCESSOR_WARPS: usize = 40;

/// What a launch does, with the index of each spread.
#[derive(Default)]
struct Jobs<'a> {
    spreads: Option<(usize, &'a Spread)>,
    weighs: Option<(usize, &'a Spread)>,
    normalizes: Option<&'a Normalize>,
}

pub(super) fn normalize(op: &Normalize, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let own = lowering.index;
    let before = spreads(lowering).find(|&(index, _)| index + 1 == own);
    let after = spreads(lowering).find(|&(index, _)| index > own);
    let jobs = Jobs {
        spreads: before.filter(|(_, spread)| lowering.reads_streams(own, spread)),
        weighs: after.filter(|&(index, spread)| lowering.weigher(index, spread) == Some(own)),
        normalizes: Some(op),
    };
    jobs.lower(op.input, op.run, lowering)
}

/// Whatever no norm does for it.
pub(super) fn spread(op: &Spread, lowering: &mut Lowering<'_>) -> Vec<Box<dyn Lowered>> {
    let (own, run) = (lowering.index, lowering.value(op.input).width);
    let weighs = lowering.weigher(own, op).is_none().then_some((own, op));
    let spreads = (!lowering.reads_streams(own + 1, op)).then_some((own, op));
    [Jobs { weighs, ..Jobs::default() }, Jobs { spreads, ..Jobs::default() }]
        .into_iter()
        .filter(|jobs| jobs.weighs.or(jobs.spreads).is_some())
        .map(|jobs| Box::new(jobs.lower(op.output, run, lowering)) as _)
        .collect()
}

fn spreads<'a>(lowering: &Lowering<'a>) -> impl Iterator<Item = (usize, &'a Spread)> + use<'a> {
    let ops = lowering.program.ops().iter().enumerate();
    ops.filter_map(|(index, op)| if let Op::Spread(op) = op { Some((index, op)) } else { None })
}

impl Lowering<'_> {
    /// Whether the op at `index` normalizes each of the streams that `spread` adds to.
    fn reads_streams(&self, index: usize, spread: &Spread) -> bool {
        matches!(self.program.ops().get(index), Some(Op::Normalize(op))
            if op.input == spread.output && op.run == self.value(spread.input).width && !op.centered)
    }

    /// The norm that sees the streams as the spread at `index` finds them, if no other spread is between.
    fn weigher(&self, index: usize, spread: &Spread) -> Option<usize> {
        let is_harmless = |op: &Op| op.output() != spread.output && !matches!(op, Op::Spread(_));
        let earlier = (0..index).rev();
        earlier
            .take_while(|&index| is_harmless(&self.program.ops()[index]))
            .find(|&index| self.reads_streams(index, spread))
    }

    /// Where the terms of a spread's logits wait. One launch may read those of a spread and write
    /// those of the next, so there are two places.
    fn terms(&mut self, spread: usize, streams: usize) -> Address {
        let bytes = self.tokens * streams * streams * size_of::<f32>();
        let earlier = spreads(self).take_while(|&(index, _)| index < spread).count();
        self.resources.workspace(Workspace::Terms, 2 * bytes).plus(earlier % 2 * bytes)
    }
}

impl Jobs<'_> {
    fn lower(self, value: Value, run: usize, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
        let Self { spreads, weighs, normalizes } = self;
        let (rows, warps) = (lowering.value(value), warps(run, 8));
        let (sink, runs) =
            (lowering.value(normalizes.map_or(value, |op| op.output)).sink(), rows.width / run);
        let bias = normalizes.and_then(|op| op.bias.as_deref());
        let kernel = sink.kernel("runs").with("RUN", run).with("RUNS", runs).with("WARPS", warps);
        let kernel = lowering.resources.kernel(
            kernel
                .with("SPREADS", spreads.is_some().into())
                .with("WEIGHS", weighs.is_some().into())
                .with("NORMALIZES", normalizes.is_some().into())
                .with("CENTERED", normalizes.is_some_and(|op| op.centered).into())
                .with("BIASED", bias.is_some().into()),
        );
        let [weight, epsilon] = lowering.norm(normalizes.map(|op| &op.norm));
        let constants = arguments![
            rows.address,
            spreads.map(|(_, op)| lowering.value(op.input).address),
            spreads.map(|(index, _)| lowering.terms(index, runs)),
            weighs.map(|(_, op)| lowering.resources.floats(&op.weights)),
            weighs.map(|(index, _)| lowering.terms(index, runs)),
            weighs.map_or(0.0, |(_, op)| op.epsilon),
            0,
            weight,
            bias.map(|bias| lowering.resources.floats(bias)),
            epsilon,
            0
        ];
        let most_blocks = (PROCESSOR_WARPS / warps * lowering.chip.processors).div_ceil(runs);
        move |pass: &Pass| {
            let launch = Launch::new(kernel, [pass.tokens.min(most_blocks), runs, 1], warps);
            launch.with(sink.arguments(pass)).with(constants)
        }
    }
}
