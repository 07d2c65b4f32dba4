//! The two ends of the token loop: the kernel that feeds a step from the slots, and those that
//! sample into them.

use volano_program::{Capacity, Drafter, Program};

use crate::compiler::Kernel;
use crate::launch::{Argument, Launch, arguments};
use crate::lookup::Lookup;
use crate::plan::{Chain, Tables};
use crate::resources::{Address, KernelId, Region, Resources};
use crate::{
    staging::Staged,
    values::{Form, Stored},
};

/// As `kernels/sample.cuh` has them.
const CELL_TOKENS: usize = 256;
const CELL_BYTES: usize = 24;

const CELL_WARPS: usize = 4;

pub(crate) struct Sampler {
    pub lookup: Option<Lookup>,
    tables: Tables,
    token_ids: usize,
    logits: Stored,
    counts: Address,
    scores: Address,
    cells: Address,
    begin_step: KernelId,
    sample_cells: KernelId,
    sample_rows: KernelId,
}

impl Sampler {
    pub fn new(
        program: &Program,
        capacity: &Capacity,
        model: &Chain,
        resources: &mut Resources,
    ) -> Self {
        let Chain { tables, logits, .. } = *model;
        let lookup = matches!(program.drafter(), Some(Drafter::Lookup))
            .then(|| Lookup::new(program.token_ids(), capacity, resources));
        let mut scratch = |bytes| resources.region(Region::Scratch(bytes));
        Self {
            lookup,
            tables,
            token_ids: program.token_ids(),
            logits,
            counts: scratch(capacity.slots * logits.width * size_of::<u32>()),
            scores: scratch(Form::Floats.bytes(logits.width, capacity.outputs)),
            cells: scratch(capacity.outputs * logits.width.div_ceil(CELL_TOKENS) * CELL_BYTES),
            begin_step: resources.kernel(Kernel::new("begin_step")),
            sample_cells: resources.kernel(Kernel::new("sample_cells").with("WARPS", CELL_WARPS)),
            sample_rows: resources.kernel(Kernel::new("sample_rows")),
        }
    }

    /// How often each token has appeared in a slot's sequence.
    pub fn counts(&self, slot: usize) -> Address {
        self.counts.plus(slot * self.logits.width * size_of::<u32>())
    }

    /// Words for each output: one that says whether it is masked, and then its bits.
    pub fn mask_stride(&self) -> usize {
        1 + self.logits.width.next_multiple_of(CELL_TOKENS) / 32
    }

    pub fn begin(&self, staged: &Staged, pinned: u64) -> Launch {
        let Tables { step, slots, .. } = self.tables;
        Launch::new(self.begin_step, [staged.units.div_ceil(128), 1, 1], 4)
            .with([Argument::Pointer(pinned)])
            .with(arguments![step, slots, staged.places(), staged.units, self.token_ids])
    }

    /// The pointers are to pinned memory, and `masks` may be null.
    pub fn sample(&self, staged: &Staged, masks: u64, row_log: u64, token_log: u64) -> Vec<Launch> {
        let (Tables { step, slots, .. }, logits) = (self.tables, self.logits);
        let outputs = step.plus(staged.outputs_at);
        let sampler = arguments![
            step,
            outputs,
            slots,
            self.counts,
            logits.address,
            self.scores,
            self.cells,
            logits.width,
            logits.stride()
        ];
        let blocks = [logits.width.div_ceil(CELL_TOKENS * CELL_WARPS), staged.outputs, 1];
        let cells = Launch::new(self.sample_cells, blocks, CELL_WARPS)
            .with(sampler)
            .with([Argument::Pointer(masks), self.mask_stride().into()]);
        let rows = Launch::new(self.sample_rows, [staged.rows.len(), 1, 1], 32)
            .with(sampler)
            .with(Lookup::histories(self.lookup))
            .with([
                step.plus(staged.prompt.rows_at).into(),
                Argument::Pointer(row_log),
                Argument::Pointer(token_log),
            ]);
        (staged.outputs > 0).then_some(cells).into_iter().chain([rows]).collect()
    }
}
