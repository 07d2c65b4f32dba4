//! The ops that keep state for each slot.

use volano_program::{DeltaNet, Infuse, MAX_DRAFTS, Ngrams};

use super::{Lowering, Refusal, refuse_over};
use crate::call::{Call, Stored};
use crate::chain::{Role, Task};
use crate::resources::{BufferId, CONSTANTS, Region, Workspace};

/// As `shaders/delta_recur.wgsl` has it.
const WIDEST_KEY: usize = 128;

/// What `shaders/lib/trail.wgsl` needs to know.
struct Trail {
    states: BufferId,
    numbers: [(&'static str, usize); 5],
}

impl Lowering<'_> {
    /// A state that starts with a convolution's trail, and has `more` words after it.
    fn trail(
        &mut self,
        convolution: &[f32],
        channels: usize,
        dilation: usize,
        more: usize,
    ) -> Trail {
        let taps = convolution.len() / channels;
        let size = (((taps - 1) * dilation + 1 + MAX_DRAFTS) * channels + more).next_multiple_of(4);
        let is_drafter = matches!(self.context.role, Role::Drafter);
        let spares = if is_drafter { self.resources.capacity.slots } else { 0 };
        let states = self.resources.region(Region::States { each: 4 * size, spares });
        let copy = Call::new("copy_state")
            .writes("states", states)
            .number("size", size / 4)
            .late(["source", "receiver"])
            .grid(move |_| [1, size.div_ceil(4 * 256), 1]);
        self.state_copies.push(self.resources.call(copy));
        let numbers = [
            ("state_size", size),
            ("channels", channels),
            ("taps", taps),
            ("dilation", dilation),
            ("taps_at", self.resources.constant(convolution)),
        ];
        Trail { states, numbers }
    }

    fn on_trail(&self, name: &'static str, trail: &Trail, input: Stored) -> Call {
        let call = self.placed(name).reads("constants", CONSTANTS).input(input);
        call.writes("states", trail.states).numbers(trail.numbers)
    }

    pub(super) fn delta_net(&mut self, op: &DeltaNet) -> Result<(), Refusal> {
        let DeltaNet { key_heads, value_heads, key_width, value_width, .. } = *op;
        refuse_over("elements in a key", key_width, WIDEST_KEY)?;
        let (input, output) = (self.value(op.input), self.value(op.output));
        let (quads, size) = (key_width.div_ceil(16), op.channels() + 2 * value_heads);
        let more = 1 + MAX_DRAFTS * size + 16 * quads * output.width;
        let trail = self.trail(&op.convolution, op.channels(), 1, more);
        let prepared = self.resources.workspace(Workspace::First, self.tokens() * size);
        let recalled = self.resources.workspace(Workspace::Second, self.tokens() * output.width);
        let [prepare, recur, finish] =
            ["delta_prepare", "delta_recur", "delta_finish"].map(|name| {
                self.on_trail(name, &trail, input)
                    .writes("prepared", prepared)
                    .numbers([("key_heads", key_heads), ("value_heads", value_heads)])
                    .numbers([("key_width", key_width), ("value_width", value_width)])
            });

        let prepare = prepare
            .number("rates_at", self.resources.constant(&op.decay_rates))
            .number("step_biases_at", self.resources.constant(&op.step_biases))
            .float("length_epsilon", DeltaNet::LENGTH_EPSILON);
        self.push(prepare.per_token(2 * key_heads + value_heads));
        self.push(
            recur
                .constants([("QUADS", quads)])
                .writes("recalled", recalled)
                .number("interleaved", op.interleaved)
                .grid(move |pass| [value_width.div_ceil(64), pass.tokens, value_heads]),
        );
        let finish = finish.reads("recalled", recalled).number("sigmoid_gate", op.sigmoid_gate);
        let finish = self.resources.with_norm(finish, ["norm_at", "epsilon"], Some(&op.norm));
        self.push_sink(finish.number("width", output.width).per_token(size.div_ceil(256)), output);
        Ok(())
    }

    pub(super) fn infuse(&mut self, op: &Infuse) {
        let (input, streams, channels) =
            (self.value(op.input), self.value(op.output), op.channels());
        let (width, trail) =
            (input.width - channels, self.trail(&op.convolution, channels, op.dilation, 0));
        let shares = self.resources.temporary(Workspace::First, channels, self.tokens());
        let mut call = Call::new("infuse_shares");
        for (names, norm) in [
            (["key_norm_at", "key_epsilon"], &op.key_norm),
            (["stream_norm_at", "stream_epsilon"], &op.stream_norm),
            (["share_norm_at", "share_epsilon"], &op.share_norm),
        ] {
            call = self.resources.with_norm(call, names, Some(norm));
        }
        self.push(
            call.input(input)
                .reads("constants", CONSTANTS)
                .writes("streams", streams.buffer)
                .writes("shares", shares.buffer)
                .numbers([("width", width), ("channels", channels), ("stride", streams.stride())])
                .float("least_agreement", Infuse::LEAST_AGREEMENT)
                .per_token(channels / width),
        );
        self.push(
            self.on_trail("infuse_convolve", &trail, shares).output(streams).across(channels),
        );
        self.push(self.on_trail("infuse_keep", &trail, shares).across(channels));
    }

    pub(super) fn ngrams(&mut self, op: &Ngrams) {
        let output = self.value(op.output);
        self.prepared = None;
        self.tasks.push(Task::Ngrams { op: op.clone(), id: self.resources.next_id(), output });
    }
}
