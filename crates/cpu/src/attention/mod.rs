//! The attention op.
//!
//! A *bundle* is the queries of a few consecutive tokens that share a key head, which read each
//! key and value once between them. Its context is cut at absolute positions into *splits*, which
//! are mixed apart and merged in order. So the bits are the same whether one thread takes all of a
//! bundle's splits or several share them.

mod cache;
mod product;
mod rotary;
mod softmax;

use std::{ops::Range, sync::OnceLock};

use half::f16;
use volano_program::{Attention, PAGE_TOKENS, PageId, host::Span};

use crate::{
    isa::Core,
    math::{damp, load_padded, normalize, store_clipped},
    memory::Disjoint,
    pool::Pool,
    stream::Stream,
};
pub(crate) use cache::Cache;
use cache::Sheets;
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
}

struct Bundle<'a> {
    kv_head: usize,
    /// Its tokens' indices in the step.
    tokens: Range<usize>,
    /// That of its first token.
    position: usize,
    pages: &'a [PageId],
}

impl<C: Core> Attend<'_, C> {
    pub fn run(&self, pool: &mut Pool, cache: &mut [f16], output: &mut [f32]) {
        if self.op.has_cache() {
            let sheets = Disjoint::new(cache);
            pool.run(self.op.kv_heads, |heads| heads.for_each(|head| self.remember(head, &sheets)));
        }

        let (cache, output, bundles) = (&*cache, Disjoint::new(output), self.bundles());
        let enough_bundles = bundles.len() >= 4 * pool.threads();
        if enough_bundles || bundles.iter().all(|bundle| self.splits(bundle).len() == 1) {
            return pool.for_each(&bundles, |bundle| {
                let queries = self.queries(bundle);
                let mixes =
                    self.splits(bundle).map(|split| self.mix(cache, bundle, &queries, split));
                self.finish(bundle, mixes, &output);
            });
        }
        let mut mixes: Vec<Vec<OnceLock<Mix>>> =
            bundles.iter().map(|b| self.splits(b).map(|_| OnceLock::new()).collect()).collect();
        let tasks = bundles.iter().zip(&mixes).flat_map(|(bundle, mixes)| {
            self.splits(bundle).zip(mixes).map(move |(split, mix)| (bundle, split, mix))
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

    /// One head of the input, counting through queries, keys, values and gates.
    fn head(&self, token: usize, head: usize) -> &[f32] {
        let Attention { heads, head_width, gated, .. } = *self.op;
        let all = self.op.heads_before()[2] + if gated { heads } else { 0 };
        &self.input[(token * all + head) * head_width..][..head_width]
    }

    /// The positions that a token at `position` sees.
    fn visible(&self, position: usize) -> Range<usize> {
        self.op.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    /// The positions that any of a bundle's tokens sees.
    fn context(&self, bundle: &Bundle<'_>) -> Range<usize> {
        self.visible(bundle.position).start..bundle.position + bundle.tokens.len()
    }

    fn splits(&self, bundle: &Bundle<'_>) -> Range<usize> {
        let context = self.context(bundle);
        context.start / SPLIT..context.end.div_ceil(SPLIT)
    }

    fn bundles(&self) -> Vec<Bundle<'_>> {
        let size = BUNDLE_QUERIES.div_ceil(self.group());
        let mut bundles = Vec::new();
        for kv_head in 0..self.op.kv_heads {
            let mut first = 0;
            for span @ Span { position, tokens, .. } in self.spans {
                let pages = span.pages_for(self.op);
                bundles.extend((0..tokens.len()).step_by(size).map(|start| {
                    let tokens = first + start..first + tokens.len().min(start + size);
                    Bundle { kv_head, tokens, position: position + start, pages }
                }));
                first += tokens.len();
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
        let context = self.context(bundle);
        let (start, end) = (context.start.max(split * SPLIT), context.end.min((split + 1) * SPLIT));
        let sheet = |page: PageId| &cache[self.sheets.locate(page, bundle.kv_head)];
        for page in start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
            let this = sheet(bundle.pages[page]);
            let next = bundle.pages.get(page + 1).map_or(this, |&next| sheet(next));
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
            let visible = self.visible(bundle.position + token);
            place(visible.start)..place(visible.end)
        };
        let together = if places(0) == places(tokens - 1) { tokens } else { 1 };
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
                        let gates = self.head(token, op.heads_before()[2] + head);
                        for (y, gates) in output.chunks_mut(C::LANES).zip(gates.chunks(C::LANES)) {
                            let gated = damp(c, load_padded(c, y, 0.0), load_padded(c, gates, 0.0));
                            store_clipped(c, gated, y);
                        }
                    }
                }
            },
        );
    }
}
