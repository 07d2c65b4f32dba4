//! Lowers [`Attention`].

use volano_program::{Attention, Keys, Kind, PAGE_TOKENS};

use super::heads::{self, Heads, WARP_QUERIES, WIDEST_HEAD, WIDEST_PART, head_bytes, parts};
use super::indexer::{Index, indexed};
use super::{Lowered, Lowering};
use crate::compiler::Kernel;
use crate::launch::{Launch, arguments};
use crate::resources::{Address, KernelId, Region, Workspace};
use crate::values::Sink;
use crate::{Chip, pass::Pass};

/// A split gives each warp this many tiles, until there are splits enough to fill the chip.
const SPLIT_ROUNDS: usize = 2;
/// Up to this many tiles, merging would cost about what splitting saves.
const UNSPLIT_TILES: usize = 40;
/// The splits that a thread merges at once, and the most warps in a block that merges them.
const MERGE_RUN: usize = 8;
const MERGE_WARPS: usize = 9;

pub(super) struct Layer {
    heads: Heads,
    index: Option<Index>,
    sink: Sink,
    has_cache: bool,
    append: KernelId,
    queries: Address,
    prompt: Prompt,
    decode: Decode,
}

struct Prompt {
    kernel: KernelId,
    warps: usize,
    stages: usize,
    shared_bytes: usize,
    /// Parts of key heads, and the query heads that share each.
    parts: usize,
    sharing: usize,
}

struct Decode {
    kernel: KernelId,
    warps: usize,
    shared_bytes: usize,
    head_groups: usize,
    chip: Chip,
    results: Address,
    merge: KernelId,
    heads: usize,
    panels: usize,
    /// The positions of a tile.
    keys: usize,
    window_tiles: usize,
    unsplit_tiles: usize,
    max_splits: usize,
}

fn shaped(kernel: Kernel, op: &Attention) -> Kernel {
    indexed(heads::shaped(kernel, op), op.indexer.as_ref())
}

impl Layer {
    pub fn new(op: &Attention, lowering: &mut Lowering<'_>) -> Result<Self, String> {
        let width = op.head_width;
        if width > WIDEST_HEAD || !width.is_multiple_of(if width > WIDEST_PART { 128 } else { 2 }) {
            return Err(format!("heads of width {width} are odd or too wide"));
        }
        let sink = lowering.value(op.output).sink();
        let page_bytes = op.kv_heads * PAGE_TOKENS * 2 * head_bytes(op);
        let cache = match (op.keys, op.window) {
            (Keys::SharedWith(owner), _) => lowering.caches[&owner],
            (_, None) => lowering.resources.region(Region::Pages(page_bytes)),
            (_, Some(_)) => lowering.resources.region(Region::WindowPages(page_bytes)),
        };
        lowering.caches.insert(lowering.index, cache);

        let index = op.indexer.as_ref().map(|indexer| Index::new(op, indexer, lowering));
        let (heads, index) = (Heads::new(op, Some(cache), lowering), index.transpose()?);
        let most_seen = index.as_ref().map(Index::most_seen).or(op.window);
        let resources = &mut *lowering.resources;
        Ok(Self {
            heads,
            index,
            sink,
            has_cache: op.has_cache(),
            append: resources.kernel(shaped(Kernel::new("attention_append"), op)),
            queries: resources
                .workspace(Workspace::Intermediate, lowering.tokens * op.heads * head_bytes(op)),
            prompt: Prompt::new(op, sink, lowering),
            decode: Decode::new(op, sink, most_seen, lowering),
        })
    }
}

impl Prompt {
    fn new(op: &Attention, sink: Sink, lowering: &mut Lowering<'_>) -> Self {
        // Wider heads leave fewer registers for scores.
        let (keys, most_warps) = match op.head_width {
            ..=128 => (64, 16),
            129..=256 => (32, 8),
            _ => (16, 8),
        };
        let (tile_bytes, warp_bytes) = (keys * 2 * head_bytes(op), WARP_QUERIES * head_bytes(op));
        let (budget, unit) =
            (lowering.chip.whole_budget(), lowering.chip.warps_that_multiply_together());
        let warps = ((budget - 2 * tile_bytes) / warp_bytes / unit * unit).min(most_warps);
        let stages = ((budget - warps * warp_bytes) / tile_bytes).min(5);
        let kernel =
            shaped(sink.kernel("attention_prompt"), op).with("WARPS", warps).with("KEYS", keys);
        Self {
            kernel: lowering.resources.kernel(kernel.with("BOTH_WAYS", op.both_ways.into())),
            warps,
            stages,
            shared_bytes: stages * tile_bytes + warps * warp_bytes,
            parts: op.kv_heads * parts(op),
            sharing: op.heads / op.kv_heads,
        }
    }
}

impl Decode {
    /// `most_seen` limits the positions that a token sees.
    fn new(
        op: &Attention,
        sink: Sink,
        most_seen: Option<usize>,
        lowering: &mut Lowering<'_>,
    ) -> Self {
        let (sharing, chip) = (op.heads / op.kv_heads, lowering.chip);
        let (keys, block_heads) =
            (if op.head_width <= 64 { 32 } else { 16 }, sharing.min(WARP_QUERIES));
        // The queries, and the token's own key and value.
        let (tile_bytes, staged_bytes) =
            (keys * 2 * head_bytes(op), (block_heads.next_multiple_of(8) + 2) * head_bytes(op));
        let warps = ((chip.neighbourly_budget() - staged_bytes) / tile_bytes)
            .min(if op.head_width <= 128 { 8 } else { 4 });
        let head_groups = op.kv_heads * sharing.div_ceil(WARP_QUERIES) * parts(op);
        let max_splits = (chip.processors / head_groups).max(1);
        // A head in two parts has tiles twice as large, and about half as many warps for them.
        let unsplit_tiles = UNSPLIT_TILES / parts(op).pow(2);
        let splitting = |name| {
            let kernel = shaped(sink.kernel(name), op).with("KEYS", keys);
            kernel
                .with("SPLIT_TILES", SPLIT_ROUNDS * warps)
                .with("UNSPLIT_TILES", unsplit_tiles)
                .with("MAX_SPLITS", max_splits)
        };
        let result_bytes = (2 * parts(op) + op.head_width) * size_of::<f32>();
        let results = lowering.generated_tokens * op.heads * max_splits * result_bytes;
        let resources = &mut *lowering.resources;
        Self {
            kernel: resources.kernel(splitting("attention_decode").with("WARPS", warps)),
            warps,
            shared_bytes: (warps * tile_bytes + staged_bytes).max(chip.place_holding_bytes()),
            head_groups,
            chip,
            results: resources.workspace(Workspace::Partials, results),
            merge: resources.kernel(splitting("attention_merge").with("RUN", MERGE_RUN)),
            heads: op.heads,
            panels: op.head_width.div_ceil(64),
            keys,
            // A window may begin and end inside a tile.
            window_tiles: most_seen.map_or(usize::MAX, |seen| seen.div_ceil(keys) + 1),
            unsplit_tiles,
            max_splits,
        }
    }
}

impl Lowered for Layer {
    fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>) {
        let sink = self.sink.arguments(pass);
        let start =
            |kernel, blocks, warps| self.heads.given_to(Launch::new(kernel, blocks, warps), pass);
        let picks = self.index.as_ref().and_then(|index| index.launch(pass, launches));
        let appends_itself =
            pass.kind == Kind::Generated && pass.is_disjoint && self.has_cache && picks.is_none();
        let picks = picks.unwrap_or(arguments![None, 0, 0]);
        if pass.kind == Kind::Prompt || self.has_cache && !appends_itself {
            let queries = (pass.kind == Kind::Prompt).then_some(self.queries);
            let blocks = [pass.tokens, if queries.is_some() { 1 } else { 2 }, 1];
            launches.push(start(self.append, blocks, 8).with(arguments![queries]));
        }
        if pass.kind == Kind::Prompt {
            let Prompt { kernel, warps, stages, shared_bytes, parts, sharing } = self.prompt;
            let blocks = pass.tokens * sharing / (WARP_QUERIES * warps) + pass.rows;
            let launch = start(kernel, [parts, blocks, 1], warps).shared(shared_bytes).with(sink);
            let launch = launch.with(self.heads.tables.prompt_rows(pass)).with(picks);
            return launches.push(launch.with(arguments![self.queries, stages]));
        }
        let Decode { kernel, warps, shared_bytes, head_groups, chip, results, .. } = self.decode;
        let blocks = chip.blocks_for(pass.tokens * head_groups);
        launches.push(
            start(kernel, [blocks, 1, 1], warps)
                .shared(shared_bytes)
                .with(sink)
                .with(picks)
                .with(arguments![results, appends_itself]),
        );
        let Decode { merge, heads, panels, keys, window_tiles, max_splits, .. } = self.decode;
        let tiles = pass.reach.div_ceil(keys).min(window_tiles);
        if tiles > self.decode.unsplit_tiles {
            let runs = tiles.div_ceil(SPLIT_ROUNDS * warps).min(max_splits).div_ceil(MERGE_RUN);
            let launch = start(merge, [panels, heads, pass.tokens], runs.min(MERGE_WARPS));
            launches.push(
                launch
                    .shared(runs * 32 * size_of::<[f32; 4]>())
                    .with(sink)
                    .with(arguments![results]),
            );
        }
    }
}
