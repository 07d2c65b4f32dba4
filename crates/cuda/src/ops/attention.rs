//! Lowers [`Attention`].

use volano_program::{Attention, Kind, Norm, PAGE_TOKENS};

use crate::compiler::Kernel;
use crate::launch::{Argument, Launch, arguments};
use crate::plan::{Lowered, Lowering, Pass, Tables};
use crate::resources::{Address, KernelId, Region, Workspace};
use crate::values::Stored;

/// A warp keeps a whole head's sums in registers.
const WIDEST_HEAD: usize = 256;
/// Queries that a warp multiplies at once.
const WARP_QUERIES: usize = 16;
/// A context is split between blocks once it is longer than this.
const SPLIT_POSITIONS: usize = 512;

pub(super) struct Layer {
    tables: Tables,
    input: Stored,
    output: Stored,
    cache: Address,
    /// The fields of the kernels' `Layer` that follow its tables.
    constants: [Argument; 9],
    kv_heads: usize,
    /// Query heads that share a key head.
    sharing: usize,
    append: KernelId,
    queries: Address,
    prompt: Prompt,
    decode: Decode,
}

struct Prompt {
    kernel: KernelId,
    warps: usize,
    stages: usize,
    page_bytes: usize,
}

struct Decode {
    kernel: KernelId,
    warps: usize,
    tile_bytes: usize,
    head_groups: usize,
    max_splits: usize,
    /// The blocks that the chip runs at once.
    resident: usize,
    partials: Address,
    arrivals: Address,
}

impl Layer {
    pub fn new(op: &Attention, lowering: &mut Lowering<'_>) -> Result<Self, String> {
        if op.head_width > WIDEST_HEAD || !op.head_width.is_multiple_of(2) {
            return Err(format!(
                "heads must have an even width of at most {WIDEST_HEAD}, not {}",
                op.head_width
            ));
        }
        let page_bytes = PAGE_TOKENS * position_bytes(op);
        let (prompt, decode) = (Prompt::new(op, lowering)?, Decode::new(op, lowering));
        let (input, output) = (lowering.value(op.input), lowering.value(op.output));
        let resources = &mut *lowering.resources;
        let epsilon = |norm: &Option<Norm>| norm.as_ref().map_or(0.0, |norm| norm.epsilon);
        let constants = arguments![
            resources.floats(&op.rotary.frequencies),
            op.query_norm.as_ref().map(|norm| resources.floats(&norm.weight)),
            op.key_norm.as_ref().map(|norm| resources.floats(&norm.weight)),
            epsilon(&op.query_norm),
            epsilon(&op.key_norm),
            op.rotary.magnitude,
            op.scale * std::f32::consts::LOG2_E,
            input.stride(),
            op.window.unwrap_or(usize::MAX),
        ];
        Ok(Self {
            tables: lowering.tables,
            input,
            output,
            cache: resources.region(Region::Cache(op.kv_heads * page_bytes)),
            constants,
            kv_heads: op.kv_heads,
            sharing: op.heads / op.kv_heads,
            append: resources.kernel(shaped("attention_append", op)),
            queries: resources.workspace(
                Workspace::Intermediate,
                lowering.tokens * op.heads * position_bytes(op) / 2,
            ),
            prompt,
            decode,
        })
    }

    fn with_layer(&self, launch: Launch, pass: &Pass) -> Launch {
        let Tables { step, slots, .. } = self.tables;
        launch
            .with(arguments![self.input.address, self.cache, self.tables.places(pass), step, slots])
            .with(self.constants)
    }
}

impl Prompt {
    fn new(op: &Attention, lowering: &mut Lowering<'_>) -> Result<Self, String> {
        let page_bytes = PAGE_TOKENS * position_bytes(op);
        let stages = (lowering.chip.whole_budget() / page_bytes).min(5);
        if stages < 2 {
            return Err(format!(
                "this GPU has too little shared memory for heads of width {}",
                op.head_width
            ));
        }
        let warps = if op.head_width > 128 { 8 } else { 12 };
        let kernel = lowering.resources.kernel(shaped("attention_prompt", op).with("WARPS", warps));
        Ok(Self { kernel, warps, stages, page_bytes })
    }
}

impl Decode {
    fn new(op: &Attention, lowering: &mut Lowering<'_>) -> Self {
        let (keys, warps) = match op.head_width {
            ..=64 => (32, 8),
            65..=128 => (16, 8),
            _ => (16, 4),
        };
        let sharing = op.heads / op.kv_heads;
        let head_groups = op.kv_heads * sharing.div_ceil(WARP_QUERIES);
        let max_splits = (lowering.chip.processors / head_groups).max(1);
        let kernel = shaped("attention_decode", op)
            .with("WARPS", warps)
            .with("KEYS", keys)
            .with("SPLIT_TILES", SPLIT_POSITIONS / keys)
            .with("MAX_SPLITS", max_splits);
        let jobs = lowering.generated_tokens * head_groups;
        let partial_bytes = sharing.min(WARP_QUERIES) * (op.head_width + 2) * size_of::<f32>();
        let resources = &mut *lowering.resources;
        Self {
            kernel: resources.kernel(kernel),
            warps,
            tile_bytes: keys * position_bytes(op),
            head_groups,
            max_splits,
            resident: 2 * lowering.chip.processors,
            partials: resources.workspace(Workspace::Partials, jobs * max_splits * partial_bytes),
            arrivals: resources.workspace(Workspace::Arrivals, jobs * size_of::<u32>()),
        }
    }
}

/// The cache of one key head at one position: a padded key and value, in halves.
fn position_bytes(op: &Attention) -> usize {
    4 * op.head_width.next_multiple_of(64)
}

fn shaped(name: &'static str, op: &Attention) -> Kernel {
    Kernel::new(name)
        .with("HEADS", op.heads)
        .with("KV_HEADS", op.kv_heads)
        .with("HEAD_WIDTH", op.head_width)
        .with("ROTARY_PAIRS", op.rotary.frequencies.len())
}

impl Lowered for Layer {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>) {
        let appends_itself = pass.kind == Kind::Generated && pass.is_disjoint;
        if !appends_itself {
            let append = Launch::new(self.append, [pass.tokens, 1, 1], 8);
            launches.push(self.with_layer(append, pass).with(arguments![self.queries]));
        }
        let with_sink = |launch| self.with_layer(launch, pass).with(self.output.sink(pass, false));
        launches.push(match pass.kind {
            Kind::Prompt => {
                let Prompt { kernel, warps, stages, page_bytes } = self.prompt;
                let (rows, row_count) = (self.tables.step.plus(pass.rows.0), pass.rows.1);
                let blocks = pass.tokens * self.sharing / (WARP_QUERIES * warps) + row_count;
                with_sink(
                    Launch::new(kernel, [self.kv_heads, blocks, 1], warps)
                        .shared(stages * page_bytes),
                )
                .with(arguments![
                    self.queries,
                    rows,
                    row_count,
                    pass.first_place,
                    stages
                ])
            }
            Kind::Generated => {
                let Decode { kernel, warps, tile_bytes, head_groups, max_splits, resident, .. } =
                    self.decode;
                let workers = (resident / head_groups).clamp(1, pass.tokens * max_splits);
                with_sink(
                    Launch::new(kernel, [head_groups, workers, 1], warps)
                        .shared(warps * tile_bytes),
                )
                .with(arguments![
                    self.decode.partials,
                    self.decode.arrivals,
                    appends_itself
                ])
            }
        });
    }
}
