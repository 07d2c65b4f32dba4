//! All of a program's repacked weights, in one allocation.

use std::{collections::HashMap, ops::Range, sync::Mutex};

use memmap2::MmapMut;
use volano_program::{
    BackendError, EncodedRows, Linear, LoadProgress, Matrix, Op, Program, WeightError,
};

use super::{Kernel, strip_rows};
use crate::{
    experts::feed_forwards,
    isa::Core,
    memory::reserve,
    pool::{Pool, lock},
    stream::Stream,
};

/// Where each matrix that is multiplied goes. Tied ones go once.
pub(crate) struct Layout<C: Core> {
    places: Vec<Place<C>>,
    /// By a matrix's identity and the number of its experts.
    indices: HashMap<(usize, usize), usize>,
    pub bytes: usize,
}

struct Place<C: Core> {
    matrix: Matrix,
    kernel: Kernel<C>,
    /// Those of one expert, which has strips of its own. A dense matrix is one expert.
    rows: usize,
    strip_bytes: usize,
    bytes: Range<usize>,
}

impl<C: Core> Layout<C> {
    pub fn new(c: C, program: &Program) -> Self {
        let mut layout = Self { places: Vec::new(), indices: HashMap::new(), bytes: 0 };
        for op in program.ops() {
            match op {
                // A table's few rows are read from their source.
                Op::Embed(_) | Op::Ngrams(_) | Op::Locate(_) => {}
                Op::Experts(op) => {
                    for (weights, experts) in feed_forwards(op) {
                        weights
                            .parts()
                            .iter()
                            .for_each(|part| layout.add(c, &part.matrix, experts));
                    }
                }
                _ => op.matrices().into_iter().for_each(|matrix| layout.add(c, matrix, 1)),
            }
        }
        layout
    }

    fn add(&mut self, c: C, matrix: &Matrix, experts: usize) {
        self.indices.entry((matrix.identity(), experts)).or_insert_with(|| {
            let kernel = Kernel::new(c, matrix.encoding, matrix.columns);
            let (rows, strip_bytes) = (matrix.rows / experts, kernel.strip_bytes());
            let size = (experts * rows.div_ceil(strip_rows::<C>())).saturating_mul(strip_bytes);
            let bytes = self.bytes..self.bytes.saturating_add(size);
            self.bytes = bytes.end;
            self.places.push(Place { matrix: matrix.clone(), kernel, rows, strip_bytes, bytes });
            self.places.len() - 1
        });
    }
}

pub(crate) struct Store<C: Core> {
    layout: Layout<C>,
    memory: MmapMut,
}

/// One [`Linear`] of a [`Store`].
pub(crate) struct Packed<'a, C: Core> {
    place: &'a Place<C>,
    bytes: &'a [u8],
    pub bias: Option<&'a [f32]>,
}

impl<C: Core> Packed<'_, C> {
    pub fn kernel(&self) -> &Kernel<C> {
        &self.place.kernel
    }

    /// Those of one expert.
    pub fn strips(&self) -> usize {
        self.place.strips()
    }

    /// The rows of the matrix that a strip holds. Strips are counted through all experts.
    pub fn rows(&self, strip: usize) -> Range<usize> {
        self.place.rows(strip)
    }

    /// Where a strip starts, or would if there were that many.
    pub fn address(&self, strip: usize) -> *const u8 {
        self.bytes.as_ptr().wrapping_add(strip * self.place.strip_bytes)
    }

    /// A strip, after which its thread reads from `next`.
    pub fn strip(&self, strip: usize, next: *const u8) -> Stream<'_> {
        let size = self.place.strip_bytes;
        Stream { bytes: &self.bytes[strip * size..][..size], next }
    }
}

impl<C: Core> Store<C> {
    pub fn load(
        layout: Layout<C>,
        pool: &mut Pool,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self, BackendError> {
        let mut memory = reserve(layout.bytes)?;
        for place in &layout.places {
            place.fill(&mut memory[place.bytes.clone()], pool)?;
            progress(LoadProgress::Weights {
                done: place.bytes.end as u64,
                total: layout.bytes as u64,
            });
        }
        Ok(Self { layout, memory })
    }

    /// Weights of the program that was loaded.
    pub fn get<'a>(&'a self, linear: &'a Linear, experts: usize) -> Packed<'a, C> {
        let place = &self.layout.places[self.layout.indices[&(linear.matrix.identity(), experts)]];
        Packed { place, bytes: &self.memory[place.bytes.clone()], bias: linear.bias.as_deref() }
    }
}

impl<C: Core> Place<C> {
    fn strips(&self) -> usize {
        self.rows.div_ceil(strip_rows::<C>())
    }

    fn rows(&self, strip: usize) -> Range<usize> {
        let (expert, strip) = (strip / self.strips(), strip % self.strips());
        let first = expert * self.rows + strip * strip_rows::<C>();
        first..(first + strip_rows::<C>()).min((expert + 1) * self.rows)
    }

    fn fill(&self, memory: &mut [u8], pool: &mut Pool) -> Result<(), WeightError> {
        let Self { matrix, kernel, .. } = self;
        let strips: Vec<_> = memory.chunks_mut(self.strip_bytes).map(Mutex::new).collect();
        let outcome = Mutex::new(Ok(()));
        pool.run(strips.len(), |tasks| {
            let mut encoded = EncodedRows::default();
            for index in tasks {
                if let Err(error) = matrix.read(self.rows(index), &mut encoded) {
                    *lock(&outcome) = Err(error);
                    return;
                }
                kernel.pack(&encoded, self.rows(index).len(), &mut lock(&strips[index]));
            }
        });
        std::mem::replace(&mut lock(&outcome), Ok(()))
    }
}
