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
mod split;

use std::{mem, ops::Range};

use half::f16;
use volano_program::{Attention, PAGE_TOKENS, PageId, host::Span};

use crate::{
    isa::{Core, MAX_LANES},
    math::{damp_all, normalize},
    memory::{Disjoint, Line, grown},
    pool::Pool,
    tables::tokens,
};
pub(crate) use cache::Cache;
use cache::Sheets;
use indexer::picking_bytes;
use product::Product;
pub(crate) use rotary::Turns;
use softmax::Mix;

/// Positions in a split.
const SPLIT: usize = 8 * PAGE_TOKENS;
/// A bundle takes tokens until it has this many queries.
const BUNDLE_QUERIES: usize = 32;
/// A wave takes bundles until it has this many tasks for each thread.
const WAVE_TASKS: usize = 64;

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

#[derive(Clone, Copy)]
struct Task<'a> {
    bundle: &'a Bundle<'a>,
    split: usize,
}

/// Tasks whose mixes are held at once, each in a room of its own, until they are merged.
#[derive(Default)]
struct Wave<'a> {
    tasks: Vec<Task<'a>>,
    /// For each bundle of several splits, its first task and how far apart its tasks are.
    merges: Vec<(usize, usize)>,
}

impl<'a> Wave<'a> {
    /// Adds bundles of the same tokens, split by split.
    fn add(&mut self, bundles: &'a [Bundle<'a>]) {
        if bundles[0].splits().len() > 1 {
            self.merges.extend(
                (self.tasks.len()..).take(bundles.len()).map(|first| (first, bundles.len())),
            );
        }
        for split in bundles[0].splits() {
            self.tasks.extend(bundles.iter().map(|bundle| Task { bundle, split }));
        }
    }
}

/// The most bytes that the op takes beside its cache, in a step of `tokens`.
pub(crate) fn scratch_bytes(
    op: &Attention,
    tokens: usize,
    context: usize,
    threads: usize,
) -> usize {
    let group = op.heads / op.kv_heads;
    let width = op.head_width.next_multiple_of(MAX_LANES);
    let room = Mix::lines(BUNDLE_QUERIES.next_multiple_of(group), width) * size_of::<Line>();
    let picks = op.indexer.as_ref().map_or(0, |indexer| picking_bytes(indexer, tokens, context));
    picks + room * (WAVE_TASKS * threads + op.kv_heads * context.div_ceil(SPLIT))
}

impl<C: Core> Attend<'_, C> {
    pub fn run(
        &self,
        pool: &mut Pool,
        cache: &mut [f16],
        rooms: &mut Vec<Line>,
        output: &mut [f32],
    ) {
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
        let (spans, mut wave) = (self.bundles(&visible, &picks), Wave::default());
        for bundles in &spans {
            // A span with one bundle for each head reads its cache once, so it goes in the order of
            // memory. A longer one goes head by head, so that what it reads again is still near.
            for together in bundles.chunks(if bundles.len() == kv_heads { kv_heads } else { 1 }) {
                if wave.tasks.len() >= WAVE_TASKS * pool.threads() {
                    self.run_wave(pool, cache, &mem::take(&mut wave), rooms, &output);
                }
                wave.add(together);
            }
        }
        self.run_wave(pool, cache, &wave, rooms, &output);
    }

    fn run_wave(
        &self,
        pool: &mut Pool,
        cache: &[f16],
        Wave { tasks, merges }: &Wave<'_>,
        rooms: &mut Vec<Line>,
        output: &Disjoint<'_, f32>,
    ) {
        let width = self.sheets.value_width;
        let most = tasks.iter().map(|task| self.count(task.bundle)).max();
        let size = Mix::lines(most.unwrap_or(0), width);
        let rooms = Disjoint::new(grown(rooms, tasks.len() * size));
        let open = |task: usize| {
            // SAFETY: a room is opened once by its task, and once in a later job by its bundle.
            let room = unsafe { rooms.part(task * size..(task + 1) * size) };
            Mix::open(room, self.count(tasks[task].bundle), width)
        };
        pool.run(tasks.len(), |mut share| {
            let together = |a: &Task<'_>, b: &Task<'_>| {
                a.split == b.split
                    && a.bundle.tokens == b.bundle.tokens
                    && a.bundle.kv_head + 1 == b.bundle.kv_head
            };
            let (mut asked, mut queries) = (None, Vec::new());
            for run in tasks[share.clone()].chunk_by(together) {
                let asking = Some((run[0].bundle.tokens.start, run[0].bundle.kv_head, run.len()));
                if asked != asking {
                    (asked, queries) = (asking, self.queries(run));
                }
                let mut mixes: Vec<_> = share.by_ref().take(run.len()).map(open).collect();
                mixes.iter_mut().for_each(Mix::clear);
                self.mix(cache, run, &queries, &mut mixes);
                for (task, mix) in
                    run.iter().zip(mixes).filter(|(task, _)| task.bundle.splits().len() == 1)
                {
                    self.finish(task.bundle, mix, [].into_iter(), output);
                }
            }
        });
        pool.run(merges.len(), |share| {
            for &(first, stride) in &merges[share] {
                let bundle = tasks[first].bundle;
                let later = (1..bundle.splits().len()).map(|split| open(first + split * stride));
                self.finish(bundle, open(first), later, output);
            }
        });
    }

    /// A bundle's queries.
    fn count(&self, bundle: &Bundle<'_>) -> usize {
        bundle.tokens.len() * self.group()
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

    /// For each span, by head and then by token. A token that picks its own blocks is alone.
    fn bundles<'b>(
        &'b self,
        visible: &'b [Range<usize>],
        picks: &'b [Vec<u32>],
    ) -> Vec<Vec<Bundle<'b>>> {
        let size = if picks.is_empty() { BUNDLE_QUERIES.div_ceil(self.group()) } else { 1 };
        let mut end = 0;
        let of_span = |span: &Span<'b>| {
            let (first, pages) = (end, span.pages_for(self.op));
            end += span.tokens.len();
            let mut bundles = Vec::new();
            for kv_head in 0..self.op.kv_heads {
                bundles.extend((first..end).step_by(size).map(|start| {
                    let tokens = start..end.min(start + size);
                    let (visible, picks) =
                        (&visible[tokens.clone()], picks.get(start).map(Vec::as_slice));
                    Bundle { kv_head, tokens, visible, pages, picks }
                }));
            }
            bundles
        };
        self.spans.iter().map(of_span).collect()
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

    /// The queries of one task after another: normed, turned and scaled.
    fn queries(&self, tasks: &[Task<'_>]) -> Vec<f32> {
        let Self { c, op, .. } = *self;
        let count = tasks.len() * self.count(tasks[0].bundle);
        let members = tasks.iter().flat_map(|task| self.members(task.bundle));
        let mut queries = vec![0.0; count * op.head_width];
        for (query, (token, head)) in queries.chunks_mut(op.head_width).zip(members) {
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

    /// Merges a bundle's splits and writes its output. Each bundle is finished once.
    fn finish<'m>(
        &self,
        bundle: &Bundle<'_>,
        mut whole: Mix<'_>,
        later: impl Iterator<Item = Mix<'m>>,
        output: &Disjoint<'_, f32>,
    ) {
        let Self { c, op, .. } = *self;
        c.run(
            #[inline(always)]
            || {
                for mix in later {
                    whole.merge(c, &mix);
                }
                for (query, (token, head)) in self.members(bundle).enumerate() {
                    let start = (token * op.heads + head) * op.head_width;
                    // SAFETY: this head of this token is in no other bundle.
                    let output = unsafe { output.part(start..start + op.head_width) };
                    if let Some(sinks) = &op.sinks {
                        whole.add_sink(c, query, sinks[head]);
                    }
                    whole.finish(c, query, output);
                    if op.gated {
                        damp_all(c, self.head(token, op.heads_before()[2] + head), output);
                    }
                }
            },
        );
    }
}
