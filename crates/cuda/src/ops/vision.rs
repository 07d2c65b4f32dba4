//! Lowers the ops of a tower, whose tokens are patches.

use volano_program::{Attention, Kind, Locate, Pixels, Pool};

use super::elementwise::{Table, warps};
use super::heads::{Heads, WARP_QUERIES, shaped};
use super::{Lowered, Lowering};
use crate::compiler::Kernel;
use crate::encoder::Patch;
use crate::launch::{Launch, arguments};
use crate::pass::Pass;
use crate::resources::{Address, KernelId, Workspace};
use crate::values::{Sink, Stored};

/// A head's sums have to fit in a warp's registers, beside its scores.
const WIDEST_HEAD: usize = 128;
/// Patches are padded to whole blocks of queries and whole tiles of keys.
const PATCH_GRAIN: usize = 256;

pub(super) fn pixels(op: &Pixels, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let (sink, patches) = (lowering.value(op.output).sink(), lowering.tables.step);
    let kernel = lowering
        .resources
        .kernel(sink.kernel("pixels").with("SIDE", (sink.value.width / 3).isqrt()));
    let settings = [0, 1, 2].map(|colour| [op.scale[colour], op.shift[colour]]);
    let settings = lowering.resources.floats(settings.as_flattened());
    move |pass: &Pass| {
        let picture = patches.plus(pass.tokens * size_of::<Patch>());
        let launch = Launch::new(kernel, [pass.tokens, 1, 1], 6).after_everything();
        launch.with(sink.arguments(pass)).with(arguments![patches, picture, settings])
    }
}

pub(super) fn locate(op: &Locate, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let (sink, patches) =
        (Sink { value: lowering.value(op.output), accumulates: true }, lowering.tables.step);
    let table = Table::new(&op.table, sink.kernel("locate"), lowering);
    move |pass: &Pass| {
        let launch = Launch::new(table.kernel, [pass.tokens, 1, 1], table.warps);
        launch.with(sink.arguments(pass)).with(arguments![patches]).with(table.arguments)
    }
}

pub(super) fn pool(op: &Pool, lowering: &mut Lowering<'_>) -> impl Lowered + use<> {
    let (input, sink) = (lowering.value(op.input), lowering.value(op.output).sink());
    let patches = op.patches;
    let kernel = input.read_by(sink.kernel("pool")).with("PATCHES", patches);
    let kernel = lowering.resources.kernel(kernel.with("AVERAGES", op.averages.into()));
    move |pass: &Pass| {
        Launch::new(kernel, [pass.tokens, 1, 1], warps(input.width, 4))
            .with(sink.arguments(pass))
            .with(input.source(&Pass::new(Kind::Prompt, pass.tokens * patches)))
            .with(arguments![input.width])
    }
}

/// Attention in which every patch sees all the others. Its heads lie in workspaces, so all layers
/// share their memory.
pub(super) struct PatchAttention {
    heads: Heads,
    input: Stored,
    sink: Sink,
    query_heads: usize,
    queries: Address,
    keys_and_values: Address,
    prepare: KernelId,
    /// The blocks that prepare the heads of one kind.
    batches: usize,
    attend: KernelId,
    warps: usize,
    stages: usize,
    shared_bytes: usize,
}

impl PatchAttention {
    pub fn new(op: &Attention, lowering: &mut Lowering<'_>) -> Result<Self, String> {
        let width = op.head_width;
        if width > WIDEST_HEAD || !width.is_multiple_of(2) {
            return Err(format!("heads of width {width} are odd or too wide for a tower"));
        }
        let (sink, chip) = (lowering.value(op.output).sink(), lowering.chip);
        // Wider heads leave fewer registers for scores, and less shared memory.
        let (keys, warps, batch) = match width {
            ..=72 if chip.warps_that_multiply_together() > 1 => (128, 16, 8),
            ..=72 => (64, 16, 8),
            73..=96 => (64, 16, 4),
            _ => (64, 8, 4),
        };
        let key_bytes = 2 * width.next_multiple_of(16);
        let pair_bytes = key_bytes + 2 * width.next_multiple_of(8);
        let (tile_bytes, staged_bytes) = (keys * pair_bytes, warps * WARP_QUERIES * key_bytes);
        let stages = ((chip.whole_budget() - staged_bytes) / tile_bytes).min(6);
        let patches = lowering.tokens.next_multiple_of(PATCH_GRAIN);
        let (heads, input) = (Heads::new(op, None, lowering), lowering.value(op.input));
        let resources = &mut *lowering.resources;
        let mut kernel = |kernel| resources.kernel(shaped(kernel, op));
        Ok(Self {
            prepare: kernel(input.read_by(Kernel::new("patches_prepare")).with("BATCH", batch)),
            attend: kernel(sink.kernel("patches_attend").with("WARPS", warps).with("KEYS", keys)),
            queries: resources.workspace(Workspace::Intermediate, patches * op.heads * key_bytes),
            keys_and_values: resources
                .workspace(Workspace::Chunks, patches * op.kv_heads * pair_bytes),
            heads,
            input,
            sink,
            query_heads: op.heads,
            batches: op.heads.div_ceil(batch),
            warps,
            stages,
            shared_bytes: stages * tile_bytes + staged_bytes,
        })
    }
}

impl Lowered for PatchAttention {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>) {
        let groups = pass.tokens.next_multiple_of(PATCH_GRAIN) / 8;
        let prepared = arguments![self.queries, self.keys_and_values, groups, 0];
        let prepare = Launch::new(self.prepare, [self.batches, groups, 3], 8);
        let prepare =
            self.heads.given_to(prepare, pass).with(prepared).with(self.input.source(pass));
        launches.push(prepare.with(arguments![self.heads.tables.step, pass.tokens]));

        let blocks = [pass.tokens.div_ceil(WARP_QUERIES * self.warps), self.query_heads, 1];
        let attend = Launch::new(self.attend, blocks, self.warps).shared(self.shared_bytes);
        let attend = self.heads.given_to(attend, pass).with(self.sink.arguments(pass));
        launches.push(attend.with(prepared).with(arguments![self.stages]));
    }
}
