//! Tokens in the forms and the order in which the matrix kernel reads them.

use std::{iter, ops::Range};

use bytemuck::Zeroable;
use half::bf16;
use volano_program::Norm;

use super::{BATCH, CHUNK};
use crate::{
    isa::Core,
    math::{ROUNDER, normalize},
    memory::Disjoint,
    pool::{GRAIN, Pool},
};

/// Cuts rows of input into batches.
pub(crate) fn batches(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(BATCH).map(move |start| start..rows.end.min(start + BATCH))
}

/// Cuts a batch into panels: as many full ones as fit, then ever smaller powers of two.
#[inline(always)]
pub(super) fn panels<C: Core>(batch: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let mut rest = batch.clone();
    iter::from_fn(move || {
        let size = 1 << rest.len().min(C::SUMS / 2).checked_ilog2()?;
        rest.start += size;
        Some(rest.start - size..rest.start)
    })
}

/// A form of one [`CHUNK`] of one token.
pub(crate) trait Input: Copy + Zeroable + Send + Sync {
    fn new<C: Core>(c: C, x: &[f32; CHUNK]) -> Self;
    fn request(inputs: &mut Inputs);
    fn all(inputs: &Inputs) -> &[Self];
}

#[derive(Clone, Copy, Zeroable)]
#[repr(align(64))]
pub(super) struct Exact(pub [f32; CHUNK]);

impl Input for Exact {
    #[inline(always)]
    fn new<C: Core>(_: C, x: &[f32; CHUNK]) -> Self {
        Self(*x)
    }

    fn request(inputs: &mut Inputs) {
        inputs.exact.wanted = true;
    }

    fn all(inputs: &Inputs) -> &[Self] {
        &inputs.exact.chunks
    }
}

/// Pairs of bf16.
#[derive(Clone, Copy, Zeroable)]
#[repr(align(64))]
pub(super) struct Rounded(pub [u32; CHUNK / 2]);

impl Input for Rounded {
    #[inline(always)]
    fn new<C: Core>(_: C, x: &[f32; CHUNK]) -> Self {
        let mut rounded = [bf16::ZERO; CHUNK];
        for (rounded, &x) in rounded.iter_mut().zip(x) {
            *rounded = bf16::from_f32(x);
        }
        Self(bytemuck::cast(rounded))
    }

    fn request(inputs: &mut Inputs) {
        inputs.rounded.wanted = true;
    }

    fn all(inputs: &Inputs) -> &[Self] {
        &inputs.rounded.chunks
    }
}

/// `x = scale * code`. If any element is not finite, the scale is NaN.
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Quantized {
    /// Signed.
    pub codes: [u8; CHUNK],
    pub scale: f32,
    /// The [`Core::dot_origin`] of each half, and of the [`Self::WHOLE`].
    pub origins: [u32; 3],
    /// Of the rounded elements, likewise. The weights' offsets multiply them.
    pub sums: [f32; 3],
}

impl Quantized {
    pub const WHOLE: usize = 2;
}

impl Input for Quantized {
    #[inline(always)]
    fn new<C: Core>(c: C, x: &[f32; CHUNK]) -> Self {
        // The floor keeps the reciprocal finite.
        let mut largest = c.splat(1e-30);
        for x in x.chunks_exact(C::LANES) {
            let magnitude = c.and(c.as_words(c.load(x)), c.splat_word(u32::MAX >> 1));
            largest = c.max(largest, c.as_floats(magnitude));
        }
        let largest = c.max_lane(largest);
        let (mut codes, mut halves) = ([0; CHUNK], [c.splat(0.0); 2]);
        for start in (0..CHUNK).step_by(C::LANES) {
            let rounded =
                c.mul_add(c.load(&x[start..]), c.splat(127.0 / largest), c.splat(ROUNDER));
            c.store_bytes(c.as_words(rounded), &mut codes[start..]);
            let half = &mut halves[2 * start / CHUNK];
            *half = c.add(*half, c.add(rounded, c.splat(-ROUNDER)));
        }
        let whole = c.add(halves[0], halves[1]);
        let (first, second) = (c.sum_lanes(halves[0]), c.sum_lanes(halves[1]));
        let scale = if (first + second).is_finite() { largest * (1.0 / 127.0) } else { f32::NAN };
        let origins = [
            c.dot_origin(halves[0], first),
            c.dot_origin(halves[1], second),
            c.dot_origin(whole, first + second),
        ];
        let sums = [scale * first, scale * second, scale * (first + second)];
        Self { codes, scale, origins, sums }
    }

    fn request(inputs: &mut Inputs) {
        inputs.quantized.wanted = true;
    }

    fn all(inputs: &Inputs) -> &[Self] {
        &inputs.quantized.chunks
    }
}

/// A projection's input in each form that its matrices ask for.
#[derive(Default)]
pub(crate) struct Inputs {
    chunks_per_token: usize,
    exact: Form<Exact>,
    rounded: Form<Rounded>,
    quantized: Form<Quantized>,
}

struct Form<I> {
    wanted: bool,
    /// By panel, then chunk, then token.
    chunks: Vec<I>,
}

impl<I> Default for Form<I> {
    fn default() -> Self {
        Self { wanted: false, chunks: Vec::new() }
    }
}

impl<I: Input> Form<I> {
    /// Room for `count` chunks, if this form was requested since the last call.
    fn room(&mut self, count: usize) -> Option<Disjoint<'_, I>> {
        std::mem::take(&mut self.wanted).then(|| {
            self.chunks.resize(count.max(self.chunks.len()), I::zeroed());
            Disjoint::new(&mut self.chunks)
        })
    }
}

impl Inputs {
    /// The most bytes that a row of `width` elements takes.
    pub fn row_bytes(width: usize) -> usize {
        width.div_ceil(CHUNK) * (size_of::<Exact>() + size_of::<Rounded>() + size_of::<Quantized>())
    }

    /// Fills the requested forms, in rows that are cut into `batches`.
    pub fn prepare<C: Core>(
        &mut self,
        c: C,
        pool: &mut Pool,
        Source { x, width, norm, rows }: Source<'_>,
        batches: &[Range<usize>],
    ) {
        let (tokens, chunks) = (x.len() / width, width.div_ceil(CHUNK));
        let seats = batches.iter().flat_map(panels::<C>).flat_map(|panel| {
            let (start, stride) = (panel.start * chunks, panel.len());
            (0..stride).map(move |index| Seat { start: start + index, stride })
        });
        let mut seats: Vec<_> = seats.collect();
        if let Some(rows) = rows {
            seats = rows.iter().map(|&row| seats[row]).collect();
        }
        self.chunks_per_token = chunks;
        let exact = self.exact.room(seats.len() * chunks);
        let rounded = self.rounded.room(seats.len() * chunks);
        let quantized = self.quantized.room(seats.len() * chunks);
        let grain = GRAIN.div_ceil(width);
        pool.run(tokens.div_ceil(grain), |tasks| {
            let mut normed = vec![[0.0; CHUNK]; chunks];
            for token in tasks.start * grain..tokens.min(tasks.end * grain) {
                let seats = &seats[token * seats.len() / tokens..][..seats.len() / tokens];
                c.run(
                    #[inline(always)]
                    || {
                        let out = &mut normed.as_flattened_mut()[..width];
                        normalize(c, norm, &x[token * width..][..width], out);
                        // SAFETY: each row is one token's, and each token is in one task.
                        unsafe {
                            seat(c, &normed, seats, exact.as_ref());
                            seat(c, &normed, seats, rounded.as_ref());
                            seat(c, &normed, seats, quantized.as_ref());
                        }
                    },
                );
            }
        });
    }

    /// Some `chunks` of a panel.
    #[inline(always)]
    pub(super) fn panel<I: Input>(&self, panel: &Range<usize>, chunks: &Range<usize>) -> &[I] {
        let panel_chunks = &I::all(self)[panel.start * self.chunks_per_token..];
        &panel_chunks[chunks.start * panel.len()..chunks.end * panel.len()]
    }
}

/// The tokens that [`Inputs`] are made from.
pub(crate) struct Source<'a> {
    pub x: &'a [f32],
    pub width: usize,
    pub norm: Option<&'a Norm>,
    /// Every row once: those that the first token fills, then as many for the second, and so on.
    /// `None` gives each token the row of its own index.
    pub rows: Option<&'a [usize]>,
}

/// Where a row's chunks lie in a [`Form`].
#[derive(Clone, Copy)]
struct Seat {
    start: usize,
    stride: usize,
}

/// Writes a token to each of its `seats`.
///
/// # Safety
///
/// No other thread may be using those seats.
#[inline(always)]
unsafe fn seat<C: Core, I: Input>(
    c: C,
    x: &[[f32; CHUNK]],
    seats: &[Seat],
    form: Option<&Disjoint<'_, I>>,
) {
    let Some(form) = form else { return };
    for (chunk, x) in x.iter().enumerate() {
        let input = I::new(c, x);
        for Seat { start, stride } in seats {
            let index = start + chunk * stride;
            // SAFETY: the caller has this seat alone.
            unsafe { form.part(index..index + 1)[0] = input };
        }
    }
}
