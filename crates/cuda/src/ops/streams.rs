//! Lowers [`Blend`] and [`Infuse`].

use volano_program::{Blend, Infuse};

use super::elementwise::warps;
use super::{Lowered, Lowering, Trail};
use crate::launch::{Launch, arguments};
use crate::pass::Pass;
use crate::resources::Workspace;
use crate::values::{Form, Sink, Stored};

/// For kernels with a thread for each column. Small blocks spread one token over the chip.
const WARPS: usize = 4;

fn by_column(pass: &Pass, width: usize) -> [usize; 3] {
    [pass.tokens, width.div_ceil(32 * WARPS), 1]
}

pub(super) fn blend(op: &Blend, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let [streams, gates, output] = [op.streams, op.gates, op.output].map(|it| lowering.value(it));
    let kernel = output.sink().kernel("blend").with("STREAMS", streams.width / output.width);
    let kernel = lowering.resources.kernel(streams.read_by(kernel));
    move |pass: &Pass| {
        Launch::new(kernel, by_column(pass, output.width), WARPS)
            .with(output.sink().arguments(pass))
            .with(streams.source(pass))
            .with(arguments![gates.address, output.width])
    }
}

pub(super) fn trail(op: &Infuse) -> Trail {
    Trail { width: op.channels(), memory: op.memory() }
}

pub(super) fn infuse(op: &Infuse, lowering: &mut Lowering<'_>) -> Vec<Box<dyn Lowered>> {
    let (input, streams, tables) =
        (lowering.value(op.input), lowering.value(op.output), lowering.tables);
    let (run, trails) = (input.width - streams.width, trail(op).place(lowering));
    let (resources, tokens) = (&mut *lowering.resources, lowering.tokens);
    let shares =
        Stored::temporary(resources, Workspace::Intermediate, Form::Floats, streams.width, tokens);

    let weights = op.key_norm.weight.iter().zip(&op.stream_norm.weight);
    let constants = arguments![
        resources.floats(&weights.map(|(key, stream)| key * stream).collect::<Vec<_>>()),
        resources.floats(&op.share_norm.weight),
        op.key_norm.epsilon,
        op.stream_norm.epsilon,
        op.share_norm.epsilon,
        0,
        input.address,
        shares.address,
        input.stride()
    ];
    let kernel = streams.sink().kernel("infuse_shares").with("RUN", run);
    let kernel = resources.kernel(
        kernel
            .with("WARPS", warps(run, 8))
            .defining("LEAST_AGREEMENT", format_args!("{:?}f", Infuse::LEAST_AGREEMENT)),
    );
    let share = move |pass: &Pass| {
        let launch = Launch::new(kernel, [pass.tokens, streams.width / run, 1], warps(run, 8));
        launch.with(streams.sink().arguments(pass)).with(constants)
    };

    let sink = Sink { value: streams, accumulates: true };
    let kernel = sink.kernel("infuse_convolve").with("MEMORY", op.memory());
    let kernel = resources.kernel(kernel.with("TAPS", op.taps()).with("DILATION", op.dilation));
    let convolution = resources.floats(&op.convolution);
    let convolve = move |pass: &Pass| {
        Launch::new(kernel, by_column(pass, streams.width), WARPS)
            .with(sink.arguments(pass))
            .with(trails)
            .with(arguments![tables.places(pass), shares.address, convolution])
    };
    vec![Box::new(share), Box::new(convolve)]
}
