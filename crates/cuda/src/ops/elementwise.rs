//! Lowers the small ops. Each is one launch with a block for each token.

use volano_program::{Activation, Embed, Gate, Mix, Permute, Select};

use super::{Lowered, Lowering, product::Finish};
use crate::compiler::Kernel;
use crate::launch::{Launch, arguments};
use crate::pass::Pass;
use crate::tiles::{Codec, Tiles};
use crate::values::{Sink, Stored};

/// Enough for a thread to take `each` of `width` elements, as far as a block allows.
fn warps(width: usize, each: usize) -> usize {
    width.div_ceil(32 * each).min(32)
}

pub(super) fn embed(op: &Embed, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let (sink, tables, tiles) =
        (lowering.value(op.output).sink(), lowering.tables, Tiles::table(&op.table));
    let kernel = lowering.resources.kernel(
        sink.kernel("embed")
            .defining("CODEC", tiles.codec)
            .with("IS_F32", matches!(tiles.codec, Codec::Singles).into()),
    );
    let (table, stand_ins) =
        (lowering.resources.tiles(&tiles), tables.stand_ins.filter(|_| lowering.index == 0));
    let constants = arguments![
        table,
        table.plus(tiles.factors_offset()),
        stand_ins,
        sink.value.width,
        op.table.rows - 1,
        op.scale
    ];
    let warps = tiles.spans().div_ceil(tiles.codec.stage_spans()).clamp(4, 32);
    move |pass: &Pass| {
        // This one wait is what lets every later kernel read the step before it awaits its input.
        let launch = Launch::new(kernel, [pass.tokens, 1, 1], warps).after_everything();
        launch.with(sink.arguments(pass)).with(arguments![tables.places(pass)]).with(constants)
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
