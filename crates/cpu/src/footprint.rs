//! What a program will take once it is loaded and has run its largest step.

use volano_program::{Capacity, Footprint, Op, Program};

use crate::{
    attention::{Cache, scratch_bytes},
    experts::feed_forwards,
    forward::State,
    isa::Core,
    matrix::{Inputs, Layout},
    streamed,
};

pub(crate) fn of<C: Core>(
    c: C,
    threads: usize,
    program: &Program,
    capacity: &Capacity,
) -> Footprint {
    let widths = program.widths();
    let mut all = capacity.prompt_tokens + capacity.outputs;
    let (mut values, mut inputs, mut inners) = (vec![0; widths.len()], [0; 2], [0; 2]);
    let (mut state, mut attending, mut launches) = (0, 0, 0);
    for (index, op) in program.ops().iter().enumerate() {
        if let Op::Select(_) = op {
            all = capacity.outputs;
        }
        let tokens = all / program.pooling(index);
        state += State::holder_bytes::<C>(op);
        match op {
            Op::Attention(op) => {
                launches += 1 + usize::from(op.has_cache()) + usize::from(op.indexer.is_some());
                attending = attending.max(scratch_bytes(op, tokens, capacity.context, threads));
            }
            Op::DeltaNet(_) | Op::Ngrams(_) => launches += 1,
            Op::Project(op) => {
                inputs[0] = inputs[0].max(tokens * Inputs::row_bytes(widths[op.input.0]));
                launches += 1;
            }
            Op::Experts(op) => {
                for (bank, (weights, experts)) in feed_forwards(op).enumerate() {
                    let (rows, inner) =
                        (tokens * op.routing.chosen.min(experts), weights.inner_width());
                    let widest = widths[op.input.0].max(inner);
                    inputs[bank] = inputs[bank].max(rows * Inputs::row_bytes(widest));
                    inners[bank] = inners[bank].max(rows * inner * size_of::<f32>());
                }
                launches += 2;
            }
            _ => {}
        }
        let value = op.output().0;
        values[value] = values[value].max(tokens * widths[value] * size_of::<f32>());
    }
    let buffers: usize = values.iter().chain(&inputs).chain(&inners).chain([&attending]).sum();
    Footprint {
        weights: Layout::new(c, program, capacity).bytes as u64,
        scratch: buffers.saturating_add(capacity.slots.saturating_mul(state)) as u64,
        page: Cache::page_bytes(program, false) as u64,
        window_page: Cache::page_bytes(program, true) as u64,
        snapshot: state as u64,
        experts: streamed::layers(c, program).footprint(false),
        launches,
    }
}
