//! How the work of a product is spread over a chip.

use crate::tiles::{SPAN_COLUMNS, Tiles};
use crate::{
    Chip, compiler::Kernel, launch::Launch, pass::Pass, resources::KernelId, values::Stored,
};

/// The most warps in a block.
pub(super) const MAX_WARPS: usize = 16;
/// Enough warps to keep a processor's four schedulers busy.
const BUSY_WARPS: usize = 12;
/// The most stages in a ring, as `kernels/copy.cuh` has it.
const MAX_STAGES: usize = 8;

fn most(segments: &[Tiles], of: fn(&Tiles) -> usize) -> usize {
    segments.iter().map(of).max().unwrap_or(1)
}

/// The size of a launch, and of its rings.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spread {
    blocks: usize,
    warps: usize,
    shared_bytes: usize,
    pub weight_stages: usize,
    /// Groups of tiles, in the wide kernel.
    pub groups: usize,
    pub input_stages: usize,
}

impl Spread {
    pub fn launch(self, kernel: KernelId, copies: usize) -> Launch {
        Launch::new(kernel, [self.blocks, copies, 1], self.warps).shared(self.shared_bytes)
    }
}

/// The part that never depends on the number of tokens, because it decides the order of sums.
#[derive(Clone, Debug)]
pub(super) struct Geometry {
    chip: Chip,
    /// The tiles of each segment.
    tiles: Vec<usize>,
    stage_bytes: usize,
    pub spans: usize,
    /// Slices start at multiples of this many spans.
    pub grain: usize,
    /// How many slices the columns are cut into for generated tokens. Prompt tokens have one.
    pub slices: usize,
}

impl Geometry {
    pub fn new(segments: &[Tiles], chip: Chip) -> Self {
        let tiles: Vec<usize> = segments.iter().map(Tiles::count).collect();
        let (spans, grain) =
            (most(segments, Tiles::spans), most(segments, |tiles| tiles.codec.stage_spans()));
        let slices = BUSY_WARPS / tiles.iter().sum::<usize>().div_ceil(chip.processors);
        let slices = 1 << slices.clamp(1, spans.div_ceil(grain)).ilog2();
        Self {
            chip,
            tiles,
            stage_bytes: most(segments, |tiles| tiles.codec.stage_bytes()),
            spans,
            grain,
            slices,
        }
    }

    pub fn all_tiles(&self) -> usize {
        self.tiles.iter().sum()
    }

    /// Takes the number of warps in a block with which the last block ends soonest.
    pub fn wide(&self, pass: &Pass, slices: usize, is_sorted: bool) -> Spread {
        let piece_bytes = piece_spans(pass.block) * pass.block * 2 * SPAN_COLUMNS;
        // Blocks that are short, or have little to multiply, share a processor with the next.
        let shares = is_sorted || pass.block <= 32;
        let budget = if shares { self.chip.neighbourly_budget() } else { self.chip.whole_budget() };
        let most_warps = if shares && pass.block > 32 { MAX_WARPS / 2 } else { MAX_WARPS };
        let spread = |warps: usize| {
            let lap_bytes = warps * self.stage_bytes;
            let input_stages = if shares {
                3
            } else {
                (budget.saturating_sub(2 * lap_bytes) / piece_bytes).clamp(3, 6)
            };
            let weight_stages = ((budget - input_stages * piece_bytes) / lap_bytes).min(MAX_STAGES);
            let groups: usize = self.tiles.iter().map(|tiles| tiles.div_ceil(warps)).sum();
            Spread {
                blocks: (pass.tokens.div_ceil(pass.block) * groups * slices)
                    .max(self.chip.processors),
                warps,
                weight_stages,
                shared_bytes: input_stages * piece_bytes + weight_stages * lap_bytes,
                groups,
                input_stages,
            }
        };
        // A block also pays for reading the tokens and for its start, whatever its size.
        let time =
            |spread: &Spread| spread.blocks.div_ceil(self.chip.processors) * (spread.warps + 4);
        let larger =
            (8..=most_warps).step_by(4).map(spread).filter(|spread| spread.weight_stages >= 2);
        larger.fold(spread(4), |best, other| if time(&other) <= time(&best) { other } else { best })
    }

    /// An upper bound on the warps that one slice of one block of tokens takes.
    pub fn most_jobs(&self) -> usize {
        self.tiles.iter().map(|tiles| tiles + MAX_WARPS).sum()
    }
}

/// The blocks of a kernel that holds its tokens whole: the same number on each processor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Narrow {
    spans: usize,
    tiles: usize,
    blocks: usize,
    warps: usize,
    stage_bytes: usize,
    most_stages: usize,
    chip: Chip,
}

impl Narrow {
    /// For `tiles` tiles out of `segments`, each of which takes `tile_warps` warps.
    pub fn new(segments: &[Tiles], tiles: usize, tile_warps: usize, chip: Chip) -> Self {
        let (stage_bytes, budget) =
            (most(segments, |tiles| tiles.codec.stage_bytes()), chip.neighbourly_budget());
        // A quarter of the memory is left for tokens.
        let most_warps = (budget * 3 / 4 / (2 * stage_bytes)).min(MAX_WARPS);
        let blocks =
            tiles.div_ceil((most_warps / tile_warps).max(1)).next_multiple_of(chip.processors);
        Self {
            spans: most(segments, Tiles::spans),
            tiles,
            blocks,
            warps: tiles.div_ceil(blocks) * tile_warps,
            stage_bytes,
            // Two blocks of one kernel run at once if it has more, and deep rings in both thrash the memory.
            most_stages: if blocks > chip.processors { 2 } else { MAX_STAGES },
            chip,
        }
    }

    pub fn shape(&self, kernel: Kernel) -> Kernel {
        kernel
            .with("ALL_SPANS", self.spans)
            .with("ALL_TILES", self.tiles)
            .with("BLOCKS", self.blocks)
            .with("WARPS", self.warps)
    }

    /// `None` if the tokens leave too little shared memory for the weights.
    pub fn spread(&self, tokens: usize) -> Option<Spread> {
        let (input_bytes, lap_bytes) =
            (tokens * (2 * self.spans * SPAN_COLUMNS + 16), self.warps * self.stage_bytes);
        let weight_stages = (self.chip.neighbourly_budget().checked_sub(input_bytes)? / lap_bytes)
            .min(self.most_stages);
        let shared_bytes =
            (weight_stages * lap_bytes + input_bytes).max(self.chip.place_holding_bytes());
        (weight_stages >= 2).then(|| Spread {
            blocks: self.blocks,
            warps: self.warps,
            weight_stages,
            shared_bytes,
            ..Spread::default()
        })
    }
}

/// The spans of input that the wide kernel fetches at once.
pub(super) fn piece_spans(token_block: usize) -> usize {
    (128 / token_block).clamp(1, 4)
}

/// For a block that converts one token of `value`.
pub(super) fn normalizer_warps(value: Stored) -> usize {
    value.stride().div_ceil(256).min(MAX_WARPS)
}
