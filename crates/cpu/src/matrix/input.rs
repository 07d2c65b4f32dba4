//! Tokens in the forms and the order in which the matrix kernel reads them.

use std::{iter, ops::Range};

use bytemuck::Zeroable;
use half::bf16;
use volano_program::Norm;

use super::CHUNK;
use crate::{
    isa::Core,
    math::{ROUNDER, normalize},
    memory::Disjoint,
    pool::Pool,
};

/// Cuts tokens into panels: as many full ones as fit, then ever smaller powers of two.
pub(crate) fn panels<C: Core>(tokens: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    iter::from_fn(move || {
        let size = 1 << (tokens - end).min(C::SUMS / 2).checked_ilog2()?;
        end += size;
        Some(end - size..end)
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
    /// Of the rounded elements. The weights' offsets multiply it.
    pub sum: f32,
    /// The [`Core::dot_origin`] of the whole chunk, and of each half.
    pub origin: u32,
    pub half_origins: [u32; 2],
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
        let sum = c.sum_lanes(whole);
        let scale = if sum.is_finite() { largest * (1.0 / 127.0) } else { f32::NAN };
        let half_origins = [c.dot_origin(halves[0]), c.dot_origin(halves[1])];
        Self { codes, scale, sum: scale * sum, origin: c.dot_origin(whole), half_origins }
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
    /// The most bytes that a token of `width` elements takes.
    pub fn token_bytes(width: usize) -> usize {
        width.div_ceil(CHUNK) * (size_of::<Exact>() + size_of::<Rounded>() + size_of::<Quantized>())
    }

    /// Fills the requested forms from the tokens in `x`.
    pub fn prepare<C: Core>(
        &mut self,
        c: C,
        pool: &mut Pool,
        norm: Option<&Norm>,
        x: &[f32],
        width: usize,
    ) {
        let (tokens, chunks) = (x.len() / width, width.div_ceil(CHUNK));
        self.chunks_per_token = chunks;
        let exact = self.exact.room(tokens * chunks);
        let rounded = self.rounded.room(tokens * chunks);
        let quantized = self.quantized.room(tokens * chunks);
        pool.run(panels::<C>(tokens).count(), |tasks| {
            let mut normed = vec![[0.0; CHUNK]; chunks];
            for panel in panels::<C>(tokens).take(tasks.end).skip(tasks.start) {
                let range = panel.start * chunks..panel.end * chunks;
                // SAFETY: panels do not overlap, and each is one task.
                let (mut exact, mut rounded, mut quantized) = unsafe {
                    (
                        exact.as_ref().map(|all| all.part(range.clone())),
                        rounded.as_ref().map(|all| all.part(range.clone())),
                        quantized.as_ref().map(|all| all.part(range)),
                    )
                };
                for (index, token) in panel.clone().enumerate() {
                    c.run(
                        #[inline(always)]
                        || {
                            let out = &mut normed.as_flattened_mut()[..width];
                            normalize(c, norm, &x[token * width..][..width], out);
                            interleave(c, &normed, index, exact.as_deref_mut());
                            interleave(c, &normed, index, rounded.as_deref_mut());
                            interleave(c, &normed, index, quantized.as_deref_mut());
                        },
                    );
                }
            }
        });
    }

    pub(super) fn panel<I: Input>(&self, panel: &Range<usize>) -> &[I] {
        &I::all(self)[panel.start * self.chunks_per_token..panel.end * self.chunks_per_token]
    }
}

/// Writes `x` as token `index` of a panel.
#[inline(always)]
fn interleave<C: Core, I: Input>(c: C, x: &[[f32; CHUNK]], index: usize, panel: Option<&mut [I]>) {
    let Some(panel) = panel else { return };
    let tokens = panel.len() / x.len();
    for (chunk, x) in x.iter().enumerate() {
        panel[chunk * tokens + index] = I::new(c, x);
    }
}
