//! Lowers the [`Indexer`] of an attention.

use volano_program::{Attention, Indexer, Kind, PAGE_TOKENS};

use super::Lowering;
use super::heads::{Heads, WIDEST_HEAD, head_bytes, shaped};
use crate::compiler::Kernel;
use crate::launch::{Argument, Launch, arguments};
use crate::pass::Pass;
use crate::resources::{Address, KernelId, Region, Workspace};

/// There is room for the scores of this many tokens with the longest context, and so of more with less.
const SCORED_TOKENS: usize = 256;
/// The tokens of a prompt that a warp scores with one read of its keys.
const PROMPT_GROUP: usize = 16;
const SCORE_WARPS: usize = 4;
const WARP_BLOCKS: usize = 16;

pub(super) struct Index {
    heads: Heads,
    block: usize,
    kept: usize,
    /// In the longest context.
    most_blocks: usize,
    /// Of a token.
    query_bytes: usize,
    queries: Address,
    scores: Address,
    score_count: usize,
    picks: Address,
    append: KernelId,
    score: KernelId,
    pick: KernelId,
}

/// Gives `kernel` the shape that `kernels/index.cuh` needs. Without an indexer, nothing is kept.
pub(super) fn indexed(kernel: Kernel, indexer: Option<&Indexer>) -> Kernel {
    let [block, kept, width] = indexer.map_or([1, 0, 1], |it| [it.block, it.kept, it.width]);
    let kernel = kernel.with("BLOCK", block).with("KEPT", kept.min(i32::MAX as usize / block));
    kernel.with("INDEX_WIDTH", width.next_multiple_of(64))
}

/// Words with a bit for each block and the unfinished one, which are read in pairs.
fn mask_words(blocks: usize) -> usize {
    2 * (blocks / 64 + 1)
}

impl Index {
    pub fn new(
        op: &Attention,
        indexer: &Indexer,
        lowering: &mut Lowering<'_>,
    ) -> Result<Self, String> {
        let Indexer { heads, width, block, kept, .. } = *indexer;
        if width > WIDEST_HEAD {
            return Err(format!("its indexer's heads are wider than {WIDEST_HEAD}"));
        }
        // Its heads are prepared as those of an attention with one key.
        let own = Attention {
            query_norm: Some(indexer.query_norm.clone()),
            key_norm: Some(indexer.key_norm.clone()),
            ..Attention::new(op.input, op.output, heads, 1, width, op.rotary.clone())
        };
        let page_bytes = PAGE_TOKENS * head_bytes(&own)
            + PAGE_TOKENS / block * (head_bytes(&own) + size_of::<[u32; 4]>());
        let pages = lowering.resources.region(Region::Pages(page_bytes));
        let mut prepared = Heads::new(&own, Some(pages), lowering);
        prepared.input = prepared.input.plus(op.indexer_start() * size_of::<f32>());

        let (tokens, query_bytes) = (lowering.tokens, heads * head_bytes(&own));
        let most_blocks = lowering.context.next_multiple_of(PAGE_TOKENS) / block;
        let score_count = tokens.min(SCORED_TOKENS) * most_blocks;
        let pick_words = (tokens * mask_words(most_blocks))
            .max(lowering.generated_tokens * kept.min(most_blocks));
        let resources = &mut *lowering.resources;
        let mut kernel = |kernel| resources.kernel(indexed(kernel, Some(indexer)));
        Ok(Self {
            append: kernel(shaped(Kernel::new("index_append"), &own)),
            score: kernel(Kernel::new("index_score").with("HEADS", heads)),
            pick: kernel(Kernel::new("index_pick")),
            queries: resources.workspace(Workspace::Intermediate, tokens * query_bytes),
            scores: resources.workspace(Workspace::Scores, score_count * size_of::<f32>()),
            picks: resources.workspace(Workspace::Picks, pick_words * size_of::<u32>()),
            heads: prepared,
            block,
            kept,
            most_blocks,
            query_bytes,
            score_count,
        })
    }

    /// The most positions that a token sees.
    pub fn most_seen(&self) -> usize {
        (self.kept.min(self.most_blocks) + 1) * self.block - 1
    }

    /// Keeps the pass's keys. If some token may drop blocks, it also picks, and returns the kernels' `Picks`.
    pub fn launch(&self, pass: &Pass, launches: &mut Vec<Launch>) -> Option<[Argument; 3]> {
        let blocks = (pass.reach / self.block).min(self.most_blocks);
        let queries = (blocks > self.kept).then_some(self.queries);
        let append = Launch::new(self.append, [pass.tokens, 1, 1], 5);
        launches.push(self.heads.given_to(append, pass).with(arguments![queries]));

        let (queries, tables, is_prompt) = (queries?, self.heads.tables, pass.kind == Kind::Prompt);
        let (group, words) =
            if is_prompt { (PROMPT_GROUP, mask_words(blocks)) } else { (1, self.kept) };
        let picks = |first| arguments![self.picks.plus(first * words * size_of::<u32>()), words, 0];
        let at_once = self.score_count / blocks;
        for first in (0..pass.tokens).step_by(at_once) {
            let tokens = at_once.min(pass.tokens - first);
            let places = tables.places(&Pass { first_place: pass.first_place + first, ..*pass });
            let grid = [blocks.div_ceil(SCORE_WARPS * WARP_BLOCKS), tokens.div_ceil(group), 1];
            launches.push(
                Launch::new(self.score, grid, SCORE_WARPS)
                    .with(arguments![self.heads.cache, places, tables.step])
                    .with(arguments![queries.plus(first * self.query_bytes), self.scores])
                    .with(arguments![blocks, tokens, group]),
            );
            let pick = Launch::new(self.pick, [tokens, 1, 1], 32).with(picks(first));
            launches.push(pick.with(arguments![places, self.scores, blocks, !is_prompt]));
        }
        Some(picks(0))
    }
}
