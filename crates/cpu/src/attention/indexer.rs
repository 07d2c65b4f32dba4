//! Picks the blocks of positions that each token attends to.

use std::ops::Range;

use half::{f16, slice::HalfFloatSliceExt};
use volano_program::{Indexer, PAGE_TOKENS, PageId, host::Span};

use super::{Attend, Product, Turns, tokens};
use crate::{
    isa::{Core, MAX_LANES},
    math::normalize,
    memory::Disjoint,
    pool::Pool,
    stream::Stream,
};

/// Tokens whose scores are held at once.
const SCORED_TOKENS: usize = 32;
/// Pages that one task scores.
const SCORED_PAGES: usize = 16;

/// What an indexer keeps in a page, in elements.
///
/// The blocks' keys come first, one element of all blocks after another. Then come what they are
/// made from, since a block may be finished in a later step, or again after a rejected draft: each
/// position's key, and each block's coordinates.
#[derive(Clone, Copy)]
pub(super) struct Index {
    width: usize,
    pub block: usize,
}

impl Index {
    const COORDINATES: usize = size_of::<[u32; 3]>() / size_of::<f16>();

    pub fn new(indexer: &Indexer) -> Self {
        Self { width: indexer.width, block: indexer.block }
    }

    pub fn blocks(self) -> usize {
        PAGE_TOKENS / self.block
    }

    /// A page's blocks, rounded up to whole vectors.
    fn lanes(self) -> usize {
        self.blocks().next_multiple_of(MAX_LANES)
    }

    pub fn size(self) -> usize {
        let size = self.width * (self.lanes() + PAGE_TOKENS) + self.blocks() * Self::COORDINATES;
        size.next_multiple_of(PAGE_TOKENS)
    }
}

impl<C: Core> Attend<'_, C> {
    /// The indexer's part of a token's input: its queries, and its key.
    fn index_input(&self, indexer: &Indexer, token: usize) -> (&[f32], &[f32]) {
        self.input_of(token)[self.op.indexer_start()..].split_at(indexer.heads * indexer.width)
    }

    /// Writes every token's key to the cache, and the key of each block that it finishes.
    pub(super) fn remember_index(&self, indexer: &Indexer, cache: &Disjoint<'_, f16>) {
        let index @ Index { width, block } = Index::new(indexer);
        let (mut mean, mut key) = (vec![0.0; width], vec![0.0; width]);
        for (token, (span, within)) in tokens(self.spans).enumerate() {
            let position = span.position + within;
            let (page, place) = (span.pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
            // SAFETY: one task writes all indices.
            let stored = unsafe { cache.part(self.sheets.locate_index(page)) };
            let (block_keys, stored) = stored.split_at_mut(width * index.lanes());
            let (keys, coordinates) = stored.split_at_mut(width * PAGE_TOKENS);
            let coordinates = &mut coordinates.as_chunks_mut().0[place / block];
            keys[place * width..][..width]
                .convert_from_f32_slice(self.index_input(indexer, token).1);
            if place.is_multiple_of(block) {
                *coordinates =
                    bytemuck::cast::<_, [f16; Index::COORDINATES]>(span.coordinates_of(within));
            }
            if !(place + 1).is_multiple_of(block) {
                continue;
            }
            mean.fill(0.0);
            for stored in keys[(place + 1 - block) * width..].chunks(width).take(block) {
                stored.convert_to_f32_slice(&mut key);
                mean.iter_mut().zip(&key).for_each(|(mean, x)| *mean += x / block as f32);
            }
            self.c.run(
                #[inline(always)]
                || normalize(self.c, Some(&indexer.key_norm), &mean, &mut key),
            );
            Turns::at(&self.op.rotary, bytemuck::cast(*coordinates)).apply(0, &mut key);
            for (elements, &element) in block_keys.chunks_exact_mut(index.lanes()).zip(&key) {
                elements[place / block] = f16::from_f32(element);
            }
        }
    }

    /// For each token, the whole blocks that it sees in the order of their positions, and then the
    /// unfinished one.
    pub(super) fn pick(&self, indexer: &Indexer, pool: &mut Pool, cache: &[f16]) -> Vec<Vec<u32>> {
        let whole = |span: &Span<'_>, within| (span.position + within + 1) / indexer.block;
        let mut picks = vec![Vec::new(); tokens(self.spans).count()];
        let mut choosy = Vec::new();
        for ((token, (span, within)), picks) in tokens(self.spans).enumerate().zip(&mut picks) {
            match whole(span, within) {
                whole if whole <= indexer.kept => picks.extend(0..=whole as u32),
                whole => choosy.push((token, span.pages, whole, picks)),
            }
        }
        let share = SCORED_PAGES * Index::new(indexer).blocks();
        for group in choosy.chunks_mut(SCORED_TOKENS) {
            let mut scores: Vec<_> = group.iter().map(|token| vec![0.0; token.2]).collect();
            let tasks = group.iter().zip(&mut scores).flat_map(|(&(token, pages, ..), scores)| {
                let shares = pages.chunks(SCORED_PAGES).zip(scores.chunks_mut(share));
                shares.map(move |(pages, scores)| (token, pages, scores))
            });
            pool.for_each(tasks, |(token, pages, scores)| {
                self.score(indexer, cache, *token, pages, scores);
            });
            pool.for_each(group.iter_mut().zip(&scores), |((.., picks), scores)| {
                **picks = best(scores, indexer.kept);
                picks.push(scores.len() as u32);
            });
        }
        picks
    }

    /// Writes a token's scores for the blocks of some pages.
    fn score(
        &self,
        indexer: &Indexer,
        cache: &[f16],
        token: usize,
        pages: &[PageId],
        scores: &mut [f32],
    ) {
        let (c, index, depth) = (self.c, Index::new(indexer), indexer.width);
        let mut queries = vec![0.0; indexer.heads * depth];
        let given = self.index_input(indexer, token).0.chunks(depth);
        for (query, given) in queries.chunks_mut(depth).zip(given) {
            c.run(
                #[inline(always)]
                || normalize(c, Some(&indexer.query_norm), given, query),
            );
            self.turns.apply(token, query);
        }
        let width = index.lanes();
        let keys_of = |page| &cache[self.sheets.locate_index(page)][..depth * width];
        let mut products = vec![0.0; indexer.heads * width];
        for (page, scores) in scores.chunks_mut(index.blocks()).enumerate() {
            let right = keys_of(pages[page]);
            let next = pages.get(page + 1).map_or(right, |&next| keys_of(next));
            let stream = Stream { bytes: bytemuck::cast_slice(right), next: next.as_ptr().cast() };
            Product { left: &queries, right, depth, width, inner: 0..depth, stream }
                .write_to(c, &mut products);
            for products in products.chunks(width) {
                scores.iter_mut().zip(products).for_each(|(score, x)| *score += x.max(0.0));
            }
        }
    }
}

/// The most bytes that it takes to pick for `tokens` in a `context`.
pub(super) fn picking_bytes(indexer: &Indexer, tokens: usize, context: usize) -> usize {
    let blocks = context / indexer.block;
    (tokens * (indexer.kept.min(blocks) + 1) + tokens.min(SCORED_TOKENS) * blocks)
        * size_of::<f32>()
}

/// The positions that a token sees, were its `picks` moved together.
pub(super) fn gathered(indexer: &Indexer, picks: &[u32], position: usize) -> Range<usize> {
    0..(picks.len() - 1) * indexer.block + (position + 1) % indexer.block
}

/// The indices of the `count` highest `scores`, the earlier among equals, in ascending order.
fn best(scores: &[f32], count: usize) -> Vec<u32> {
    // No score is negative, so their bits are in their order.
    let rank = |(index, score): (u32, &f32)| u64::from(!score.to_bits()) << 32 | u64::from(index);
    let mut ranks: Vec<_> = (0..).zip(scores).map(rank).collect();
    let mut best: Vec<_> =
        ranks.select_nth_unstable(count).0.iter().map(|&rank| rank as u32).collect();
    best.sort_unstable();
    best
}
