//! How a projection's work is spread over a chip.

use crate::Chip;
use crate::tiles::{SPAN_COLUMNS, Tiles};

/// The most warps in a block.
pub(super) const MAX_WARPS: usize = 16;
/// The most stages in a ring, as `kernels/copy.cuh` has it.
const MAX_STAGES: usize = 8;

pub(crate) fn knob(name: &str, default: usize) -> usize {
    std::env::var(name).ok().and_then(|v| v.parse().ok()).unwrap_or(default)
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
    /// Tiles in a block of the narrow kernel.
    pub narrow_tiles: usize,
}

/// A launch of either kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spread {
    pub blocks: [usize; 3],
    pub warps: usize,
    pub weight_stages: usize,
    pub input_stages: usize,
    pub shared_bytes: usize,
}

impl Geometry {
    pub fn new(segments: &[Tiles], chip: Chip) -> Self {
        let most = |of: fn(&Tiles) -> usize| segments.iter().map(of).max().unwrap_or(1);
        let tiles: Vec<usize> = segments.iter().map(Tiles::count).collect();
        let (spans, grain) = (most(Tiles::spans), most(|tiles| tiles.codec.stage_spans()));
        let stage_bytes = most(|tiles| tiles.codec.stage_bytes());
        // One block for each processor, with enough warps to keep its four schedulers busy.
        let roomy = (chip.neighbourly_budget() / (3 * stage_bytes)).min(MAX_WARPS);
        let total = tiles.iter().sum::<usize>();
        let even_share = total.div_ceil(chip.processors);
        let narrow_tiles = if even_share <= MAX_WARPS {
            even_share
        } else {
            even_share.div_ceil(even_share.div_ceil(roomy))
        };
        let slices = (knob("WARPS", 12) / narrow_tiles).clamp(1, spans.div_ceil(grain));
        Self { chip, tiles, stage_bytes, spans, grain, slices: 1 << slices.ilog2(), narrow_tiles }
    }

    /// `None` if the tokens leave too little shared memory for the weights.
    pub fn narrow(&self, tokens: usize) -> Option<Spread> {
        let warps = self.narrow_tiles * self.slices;
        let input_bytes = tokens * (2 * self.spans * SPAN_COLUMNS + 16);
        let needed = self.spans.div_ceil(self.grain * self.slices) * self.grain;
        let budgets = [self.chip.neighbourly_budget(), self.chip.whole_budget()];
        budgets
            .into_iter()
            .take(knob("BUDGETS", 1))
            .filter(|_| tokens <= knob("NARROW", 8))
            .find_map(|budget| {
                let fitting = budget.checked_sub(input_bytes)? / (warps * self.stage_bytes);
                let weight_stages = fitting.min(knob("STAGES", MAX_STAGES)).min(needed);
                (fitting >= 2).then(|| Spread {
                    blocks: [self.tiles.iter().sum::<usize>().div_ceil(self.narrow_tiles), 1, 1],
                    warps,
                    weight_stages,
                    input_stages: 0,
                    shared_bytes: weight_stages * warps * self.stage_bytes + input_bytes,
                })
            })
    }

    /// Takes the number of warps in a block with which the last block ends soonest.
    pub fn wide(&self, tokens: usize, token_block: usize, slices: usize) -> Spread {
        let piece_bytes = piece_spans(token_block) * token_block * 2 * SPAN_COLUMNS;
        let roomy = token_block > knob("HALF", 32);
        let budget = if roomy { self.chip.whole_budget() } else { self.chip.neighbourly_budget() };
        let spread = |warps: usize| {
            let lap_bytes = warps * self.stage_bytes;
            let input_stages = (budget.saturating_sub(2 * lap_bytes) / piece_bytes)
                .clamp(3, if roomy { 6 } else { 3 });
            let weight_stages = ((budget - input_stages * piece_bytes) / lap_bytes).min(MAX_STAGES);
            let groups = self.tiles.iter().map(|tiles| tiles.div_ceil(warps)).sum();
            Spread {
                blocks: [tokens.div_ceil(token_block), groups, slices],
                warps,
                weight_stages,
                input_stages,
                shared_bytes: input_stages * piece_bytes + weight_stages * lap_bytes,
            }
        };
        // A block also pays for reading the tokens and for its start, whatever its size.
        let time = |spread: &Spread| {
            spread.blocks.iter().product::<usize>().div_ceil(self.chip.processors)
                * (spread.warps + 4)
        };
        let larger = (8..=knob("WIDE", MAX_WARPS))
            .step_by(4)
            .map(spread)
            .filter(|spread| spread.weight_stages >= 2);
        larger.fold(spread(4), |best, other| if time(&other) <= time(&best) { other } else { best })
    }

    /// An upper bound on the warps that one slice of one block of tokens takes.
    pub fn most_jobs(&self) -> usize {
        self.tiles.iter().map(|tiles| tiles + MAX_WARPS).sum()
    }
}

/// The spans of input that the wide kernel fetches at once.
pub(super) fn piece_spans(token_block: usize) -> usize {
    (128 / token_block).clamp(1, 4)
}
