//! The attention op.
//!
//! A *bundle* is the queries of a few consecutive tokens that share a key head, which read each
//! key and value once between them. Its context is cut at absolute positions into *splits*, which
//! are mixed apart and merged in order. So the bits are the same whether one thread takes all of a
//! bundle's splits or several share them.

mod cache;
mod indexer;
mod product;
mod rotary;
mod softmax;

use std::{ops::Range, sync::OnceLock};

use half::f16;
use volano_program::{Attention, PAGE_TOKENS, PageId, host::Span};

use crate::{
    isa::{CACHE_LINE, Core},
    math::{damp_all, normalize},
    memory::Disjoint,
    pool::Pool,
    stream::Stream,
    tables::tokens,
};
pub(crate) use cache::Cache;
use cache::Sheets;
pub(crate) use indexer::picking_bytes;
use product::Product;
pub(crate) use rotary::Turns;
use softmax::Mix;

/// Positions in a split.
const SPLIT: usize = 8 * PAGE_TOKENS;
/// A bundle takes tokens until it has this many queries.
const BUNDLE_QUERIES: usize = 32;

/// One attention op in one step.
pub(crate) struct Attend<'a, C> {
    pub c: C,
    pub op: &'a Attention,
    pub sheets: Sheets,
    pub turns: &'a Turns,
    pub spans: &'a [Span<'a>],
    pub input: &'a [f32],
    pub input_width: usize,
}

struct Bundle<'a> {
    kv_head: usize,
    /// Its tokens' indices in the step.
    tokens: Range<usize>,
    /// The positions that each of them sees.
    visible: &'a [Range<usize>],
    pages: &'a [PageId],
    /// The blocks that its positions are counted through, if they are not all.
    picks: Option<&'a [u32]>,
}

impl Bundle<'_> {
    /// The positions that any of its tokens sees.
    fn context(&self) -> Range<usize> {
        let ends = self.visible.iter().map(|visible| visible.end);
        self.visible[0].start..ends.max().unwrap_or(0)
    }

    fn splits(&self) -> Range<usize> {
        let context = self.context();
        context.start / SPLIT..context.end.div_ceil(SPLIT)
    }
}

impl<C: Core> Attend<'_, C> {
    pub fn run(&self, pool: &mut Pool, cache: &mut [f16], output: &mut [f32]) {
        let Attention { kv_heads, ref indexer, .. } = *self.op;
        if self.op.has_cache() {
            let sheets = Disjoint::new(cache);
            pool.run(kv_heads + usize::from(indexer.is_some()), |heads| {
                heads.for_each(|head| match indexer {
                    Some(indexer) if head == kv_heads => self.remember_index(indexer, &sheets),
                    _ => self.remember(head, &sheets),
                });
            });
        }

        let (cache, output) = (&*cache, Disjoint::new(output));
        let picks = indexer.as_ref().map_or(Vec::new(), |indexer| self.pick(indexer, pool, cache));
        let visible = self.visible(&picks);
        let bundles = self.bundles(&visible, &picks);
        let enough_bundles = bundles.len() >= 4 * pool.threads();
        if enough_bundles || bundles.iter().all(|bundle| bundle.splits().len() == 1) {
            return pool.for_each(&bundles, |bundle| {
                let queries = self.queries(bundle);
                let mixes = bundle.splits().map(|split| self.mix(cache, bundle, &queries, split));
                self.finish(bundle, mixes, &output);
            });
        }
        let mut mixes: Vec<Vec<OnceLock<Mix>>> =
            bundles.iter().map(|b| b.splits().map(|_| OnceLock::new()).collect()).collect();
        let tasks = bundles.iter().zip(&mixes).flat_map(|(bundle, mixes)| {
            bundle.splits().zip(mixes).map(move |(split, mix)| (bundle, split, mix))
        });
        pool.for_each(tasks, |&mut (bundle, split, mix)| {
            mix.get_or_init(|| self.mix(cache, bundle, &self.queries(bundle), split));
        });
        pool.for_each(bundles.iter().zip(&mut mixes), |(bundle, mixes)| {
            self.finish(bundle, mixes.iter_mut().filter_map(OnceLock::take), &output);
        });
    }

    /// Query heads for each key head.
    fn group(&self) -> usize {
        self.op.heads / self.op.kv_heads
    }

    fn input_of(&self, token: usize) -> &[f32] {
        &self.input[token * self.input_width..][..self.input_width]
    }

    /// One head of the input, counting through queries, keys, values and gates.
    fn head(&self, token: usize, head: usize) -> &[f32] {
        &self.input_of(token)[head * self.op.head_width..][..self.op.head_width]
    }

    /// The positions that each token sees.
    fn visible(&self, picks: &[Vec<u32>]) -> Vec<Range<usize>> {
        let of_token = |(token, (span, index)): (usize, (&Span<'_>, usize))| {
            let position = span.position + index;
            if let Some(indexer) = &self.op.indexer {
                return indexer::gathered(indexer, &picks[token], position);
            }
            let start = self.op.window.map_or(0, |window| (position + 1).saturating_sub(window));
            start..span.reach(self.op, index)
        };
        tokens(self.spans).enumerate().map(of_token).collect()
    }

    /// A token that picks its own blocks shares them with no other.
    fn bundles<'b>(
        &'b self,
        visible: &'b [Range<usize>],
        picks: &'b [Vec<u32>],
    ) -> Vec<Bundle<'b>> {
        let size = if picks.is_empty() { BUNDLE_QUERIES.div_ceil(self.group()) } else { 1 };
        let mut bundles = Vec::new();
        for kv_head in 0..self.op.kv_heads {
            let mut first = 0;
            for span in self.spans {
                let (pages, end) = (span.pages_for(self.op), first + span.tokens.len());
                bundles.extend((first..end).step_by(size).map(|start| {
                    let (tokens, picks) = (start..end.min(start + size), picks.get(start));
                    let visible = &visible[tokens.clone()];
                    Bundle { kv_head, tokens, visible, pages, picks: picks.map(Vec::as_slice) }
                }));
                first = end;
            }
        }
        bundles
    }

    /// Writes one head of every token's key and value to the cache.
    fn remember(&self, head: usize, cache: &Disjoint<'_, f16>) {
        let Self { c, op, .. } = *self;
        let places = self.spans.iter().flat_map(|span| {
            let positions = (span.position..).take(span.tokens.len());
            let pages = span.pages_for(op);
            positions.map(|position| (pages[position / PAGE_TOKENS], position % PAGE_TOKENS))
        });
        let (mut key, mut value) = (vec![0.0; op.head_width], vec![0.0; op.head_width]);
        let [keys, values, _] = op.heads_before();
        for (token, (page, place)) in places.enumerate() {
            c.run(
                #[inline(always)]
                || {
                    normalize(c, op.key_norm.as_ref(), self.head(token, keys + head), &mut key);
                    normalize(
                        c,
                        op.value_norm.as_ref(),
                        self.head(token, values + head),
                        &mut value,
                    );
                    self.turns.apply(token, &mut key);
                },
            );
            // SAFETY: a sheet belongs to one head, and each head is one task.
            let sheet = unsafe { cache.part(self.sheets.locate(page, head)) };
            self.sheets.write(sheet, place, &key, &value);
        }
    }

    /// The token and the head of each of a bundle's queries.
    fn members(&self, bundle: &Bundle<'_>) -> impl Iterator<Item = (usize, usize)> + use<C> {
        let heads = bundle.kv_head * self.group()..(bundle.kv_head + 1) * self.group();
        bundle.tokens.clone().flat_map(move |token| heads.clone().map(move |head| (token, head)))
    }

    /// A bundle's queries: normed, turned and scaled.
    fn queries(&self, bundle: &Bundle<'_>) -> Vec<f32> {
        let Self { c, op, .. } = *self;
        let mut queries = vec![0.0; bundle.tokens.len() * self.group() * op.head_width];
        for (query, (token, head)) in queries.chunks_mut(op.head_width).zip(self.members(bundle)) {
            c.run(
                #[inline(always)]
                || {
                    normalize(c, op.query_norm.as_ref(), self.head(token, head), query);
                    self.turns.apply(token, query);
                    query.iter_mut().for_each(|element| *element *= op.scale);
                },
            );
        }
        queries
    }

    fn mix(&self, cache: &[f16], bundle: &Bundle<'_>, queries: &[f32], split: usize) -> Mix {
        let count = bundle.tokens.len() * self.group();
        let mut mix = Mix::new(count, self.sheets.value_width);
        let mut scores = vec![[0.0; PAGE_TOKENS]; count];
        let context = bundle.context();
        let (start, end) = (context.start.max(split * SPLIT), context.end.min((split + 1) * SPLIT));
        let sheet = |page: PageId| &cache[self.sheets.locate(page, bundle.kv_head)];
        let mut gathered = vec![f16::ZERO; self.sheets.index.map_or(0, |_| self.sheets.size())];
        for page in start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
            let (this, next) = if gathered.is_empty() {
                let this = sheet(bundle.pages[page]);
                (this, bundle.pages.get(page + 1).map_or(this, |&next| sheet(next)))
            } else {
                self.gather(cache, bundle, page * PAGE_TOKENS..end, &mut gathered);
                (&*gathered, &*gathered)
            };
            let stream = Stream { bytes: bytemuck::cast_slice(this), next: next.as_ptr().cast() };
            let ((keys, values), depth) = (self.sheets.split(this), self.op.head_width);
            scores.as_flattened_mut().fill(0.0);
            Product {
                left: queries,
                right: keys,
                depth,
                width: PAGE_TOKENS,
                inner: 0..depth,
                stream,
            }
            .add_to(self.c, scores.as_flattened_mut());
            self.mix_values(bundle, page, &mut scores, values, stream, &mut mix);
        }
        mix
    }

    /// Fills a plain sheet with the blocks that hold the first of a bundle's `positions`.
    fn gather(
        &self,
        cache: &[f16],
        bundle: &Bundle<'_>,
        positions: Range<usize>,
        plain: &mut [f16],
    ) {
        let (c, size) = (self.c, self.sheets.block());
        let block = |position: usize| {
            let start =
                bundle.picks.map_or(position, |picks| picks[position / size] as usize * size);
            let sheet = self.sheets.locate(bundle.pages[start / PAGE_TOKENS], bundle.kv_head);
            self.sheets.block_at(&cache[sheet], start % PAGE_TOKENS)
        };
        c.run(
            #[inline(always)]
            || {
                for position in positions.clone().take(PAGE_TOKENS).step_by(size) {
                    for next in block((position + size).min((positions.end - 1) / size * size)) {
                        for line in bytemuck::cast_slice::<_, u8>(next).chunks(CACHE_LINE) {
                            c.prefetch(line.as_ptr());
                        }
                    }
                    self.sheets.gather(block(position), plain, position % PAGE_TOKENS);
                }
            },
        );
    }

    /// Adds a page's values to `mix`. A place that a token does not see may hold anything, so its
    /// score is overwritten and its value is never multiplied, even by zero.
    fn mix_values(
        &self,
        bundle: &Bundle<'_>,
        page: usize,
        scores: &mut [[f32; PAGE_TOKENS]],
        values: &[f16],
        stream: Stream<'_>,
        mix: &mut Mix,
    ) {
        let (c, width, tokens) = (self.c, self.sheets.value_width, bundle.tokens.len());
        let places = |token: usize| {
            let place =
                |position: usize| position.saturating_sub(page * PAGE_TOKENS).min(PAGE_TOKENS);
            let visible = &bundle.visible[token];
            place(visible.start)..place(visible.end)
        };
        let together = if (1..tokens).all(|token| places(token) == places(0)) { tokens } else { 1 };
        for token in (0..tokens).step_by(together) {
            let inner = places(token);
            if inner.is_empty() {
                continue;
            }
            let queries = token * self.group()..(token + together) * self.group();
            c.run(
                #[inline(always)]
                || {
                    for query in queries.clone() {
                        if inner.len() < PAGE_TOKENS {
                            scores[query][..inner.start].fill(f32::NEG_INFINITY);
                            scores[query][inner.end..].fill(f32::NEG_INFINITY);
                        }
                        mix.weigh(c, query, &mut scores[query]);
                    }
                },
            );
            let left = scores[queries.clone()].as_flattened();
            Product { left, right: values, depth: PAGE_TOKENS, width, inner, stream }
                .add_to(c, &mut mix.values[queries.start * width..queries.end * width]);
        }
    }

    /// Merges a bundle's splits and writes its output. Each bundle is finished once.
    fn finish(
        &self,
        bundle: &Bundle<'_>,
        mixes: impl Iterator<Item = Mix>,
        output: &Disjoint<'_, f32>,
    ) {
        let Self { c, op, .. } = *self;
        let mut whole = Mix::new(bundle.tokens.len() * self.group(), self.sheets.value_width);
        c.run(
            #[inline(always)]
            || {
                if let Some(sinks) = &op.sinks {
                    for (query, (_, head)) in self.members(bundle).enumerate() {
                        whole.start_with_sink(query, sinks[head]);
                    }
                }
                for mix in mixes {
                    whole.merge(c, &mix);
                }
                for (query, (token, head)) in self.members(bundle).enumerate() {
                    let start = (token * op.heads + head) * op.head_width;
                    // SAFETY: this head of this token is in no other bundle.
                    let output = unsafe { output.part(start..start + op.head_width) };
                    whole.finish(query, output);
                    if op.gated {
                        damp_all(c, self.head(token, op.heads_before()[2] + head), output);
                    }
                }
            },
        );
    }
}
