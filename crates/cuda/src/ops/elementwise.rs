//! Lowers the small ops. Each is one launch with a block for each token.

use volano_program::{Activation, Adjust, Embed, Gate, Matrix, Mix, Permute, Select, StandIn};

use super::{Lowered, Lowering, product::Finish};
use crate::compiler::Kernel;
use crate::launch::{Argument, Launch, arguments};
use crate::pass::Pass;
use crate::resources::KernelId;
use crate::tiles::{Codec, Tiles};
use crate::values::{Sink, Stored};

/// Enough for a thread to take `each` of `width` elements, as far as a block allows.
pub(super) fn warps(width: usize, each: usize) -> usize {
    width.div_ceil(32 * each).min(32)
}

/// A kernel that reads rows of a matrix.
pub(super) struct Table {
    pub kernel: KernelId,
    pub warps: usize,
    /// The kernels' `Rows`.
    pub arguments: [Argument; 4],
}

impl Table {
    pub fn new(matrix: &Matrix, kernel: Kernel, lowering: &mut Lowering<'_>) -> Self {
        let tiles = Tiles::table(matrix);
        let kernel = kernel.defining("CODEC", tiles.codec);
        let kernel = kernel.with("IS_F32", matches!(tiles.codec, Codec::Singles).into());
        let address = lowering.resources.tiles(&tiles);
        let factors = address.plus(tiles.factors_offset());
        Self {
            kernel: lowering.resources.kernel(kernel),
            warps: tiles.spans().div_ceil(tiles.codec.stage_spans()).clamp(4, 32),
            arguments: arguments![address, factors, matrix.columns, matrix.rows - 1],
        }
    }
}

pub(super) fn embed(op: &Embed, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let (sink, tables) = (lowering.value(op.output).sink(), lowering.tables);
    let table = Table::new(&op.table, sink.kernel("embed"), lowering);
    let stand_ins = tables.stand_ins.filter(|_| lowering.index == 0);
    let constants = arguments![stand_ins, lowering.program.embedding_width(), op.scale];
    move |pass: &Pass| {
        // This one wait is what lets every later kernel read the step before it awaits its input.
        let launch = Launch::new(table.kernel, [pass.tokens, 1, 1], table.warps).after_everything();
        let launch = launch.with(sink.arguments(pass)).with(arguments![tables.places(pass)]);
        launch.with(table.arguments).with(constants)
    }
}

pub(super) fn stand_in(op: &StandIn, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let (value, tables, is_first) =
        (lowering.value(op.output), lowering.tables, lowering.index == 0);
    let sink = Sink { value, accumulates: op.accumulate };
    let kernel = lowering.resources.kernel(sink.kernel("stand_in"));
    let parts = tables.stand_ins.map(|vectors| vectors.plus(op.start * size_of::<f32>()));
    let constants = arguments![parts, lowering.program.embedding_width(), value.width];
    move |pass: &Pass| {
        let launch = Launch::new(kernel, [pass.tokens, 1, 1], warps(value.width, 8));
        let launch = if is_first { launch.after_everything() } else { launch };
        launch.with(sink.arguments(pass)).with(arguments![tables.places(pass)]).with(constants)
    }
}

pub(super) fn adjust(op: &Adjust, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let (input, sink) = (lowering.value(op.input), lowering.value(op.output).sink());
    let kernel = lowering.resources.kernel(sink.kernel("adjust"));
    let settings = lowering.resources.floats(op.settings.as_flattened());
    move |pass: &Pass| {
        Launch::new(kernel, [pass.tokens, 1, 1], warps(input.width, 4))
            .with(sink.arguments(pass))
            .with(arguments![input.address, settings, input.width])
    }
}

pub(super) fn mix(op: &Mix, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let sink = lowering.value(op.output).sink();
    let run = op
        .terms
        .iter()
        .find_map(|term| term.norm.as_ref())
        .map_or(sink.value.width, |norm| norm.weight.len());
    let kernel =
        lowering.resources.kernel(sink.kernel("mix").with("RUN", run).with("WARPS", warps(run, 8)));
    let terms = op.terms.each_ref().map(|term| {
        let [weight, epsilon] = lowering.norm(term.norm.as_ref());
        arguments![lowering.value(term.input).address, weight, epsilon, term.scale]
    });
    move |pass: &Pass| {
        Launch::new(kernel, [pass.tokens, sink.value.width / run, 1], warps(run, 8))
            .with(sink.arguments(pass))
            .with(terms.concat())
    }
}

pub(super) fn gate(op: &Gate, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let [gates, ups, output] = [op.gate, op.up, op.output].map(|value| lowering.value(value));
    gate_into(output.sink(), gates, (ups, op.up_start), op.activation, lowering)
}

/// Joins the first elements of `gates` with those of `ups` from `up_start` on.
pub(super) fn gate_into(
    sink: Sink,
    gates: Stored,
    (ups, up_start): (Stored, usize),
    activation: Activation,
    lowering: &mut Lowering<'_>,
) -> impl Lowered + use<> {
    let kernel = lowering
        .resources
        .kernel(sink.kernel("gate").defining("FINISH", Finish::Gated(activation)));
    let (first_up, output) = (ups.address.plus(up_start * size_of::<f32>()), sink.value);
    let inputs = arguments![
        gates.address,
        first_up,
        gates.stride(),
        ups.stride(),
        output.width,
        output.stride()
    ];
    move |pass: &Pass| {
        Launch::new(kernel, [pass.tokens, 1, 1], warps(output.width, 2))
            .with(sink.arguments(pass))
            .with(inputs)
    }
}

pub(super) fn permute(op: &Permute, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let (input, sink) = (lowering.value(op.input), lowering.value(op.output).sink());
    let kernel = lowering.resources.kernel(sink.kernel("permute"));
    let order = lowering.resources.floats(bytemuck::cast_slice(&op.order));
    let inputs = arguments![input.address, order, input.stride(), sink.value.width];
    move |pass: &Pass| {
        Launch::new(kernel, [pass.tokens, 1, 1], warps(sink.value.width, 2))
            .with(sink.arguments(pass))
            .with(inputs)
    }
}

pub(super) fn select(op: &Select, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let (input, output, tables) =
        (lowering.value(op.input), lowering.value(op.output), lowering.tables);
    let kernel = lowering.resources.kernel(Kernel::new("select"));
    move |pass: &Pass| {
        Launch::new(kernel, [pass.tokens, 1, 1], warps(input.width, 4)).with(arguments![
            tables.places(pass),
            input.address,
            output.address,
            input.stride() / 4
        ])
    }
}
