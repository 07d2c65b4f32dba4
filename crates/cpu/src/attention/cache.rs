//! The paged cache of keys and values, in f16.
//!
//! A *sheet* is one head's share of one page. Its keys come first, one element of all positions
//! after another, and then its values, one position after another. That way lanes are outputs in
//! both of attention's products.

use half::{f16, slice::HalfFloatSliceExt};
use volano_program::{Attention, Op, PAGE_TOKENS, PageId, Program};

use crate::isa::MAX_LANES;

/// Where one op's sheets lie in the cache, in elements.
#[derive(Clone, Copy)]
pub(crate) struct Sheets {
    page: usize,
    first: usize,
    key_width: usize,
    /// The head's width, rounded up to whole vectors.
    pub value_width: usize,
}

impl Sheets {
    /// The sheets of each attention op in turn, and the elements of a page.
    pub fn plan(program: &Program) -> (Vec<Self>, usize) {
        let (mut all, mut page) = (Vec::new(), 0);
        for op in program.ops() {
            if let Op::Attention(Attention { kv_heads, head_width, .. }) = *op {
                let value_width = head_width.next_multiple_of(MAX_LANES);
                let sheets = Self { page: 0, first: page, key_width: head_width, value_width };
                page += kv_heads * sheets.size();
                all.push(sheets);
            }
        }
        // At a stride of a large power of two, a head's sheets would all compete for the same
        // sets of the processor's cache.
        if let Some(sheets) = all.first().filter(|sheets| page >= 32 * sheets.size()) {
            page += sheets.size() * usize::from(page.is_multiple_of(2 * sheets.size()));
        }
        (all.into_iter().map(|sheets| Self { page, ..sheets }).collect(), page)
    }

    fn size(&self) -> usize {
        (self.key_width + self.value_width) * PAGE_TOKENS
    }

    pub fn locate(&self, page: PageId, head: usize) -> std::ops::Range<usize> {
        let start = page.0 as usize * self.page + self.first + head * self.size();
        start..start + self.size()
    }

    /// A sheet's keys and its values.
    pub fn split<'a>(&self, sheet: &'a [f16]) -> (&'a [f16], &'a [f16]) {
        sheet.split_at(self.key_width * PAGE_TOKENS)
    }

    /// Stores a key and a value at one `place` of a sheet.
    pub fn write(&self, sheet: &mut [f16], place: usize, key: &[f32], value: &[f32]) {
        let (keys, values) = sheet.split_at_mut(self.key_width * PAGE_TOKENS);
        let row = &mut values[place * self.value_width..][..self.key_width];
        // The value's row serves to narrow the key first.
        row.convert_from_f32_slice(key);
        for (elements, &element) in keys.chunks_exact_mut(PAGE_TOKENS).zip(&*row) {
            // An infinite key could score minus infinity, and so go unnoticed.
            elements[place] = if element.is_finite() { element } else { f16::NAN };
        }
        row.convert_from_f32_slice(value);
    }
}
