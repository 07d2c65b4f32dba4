//! All of a program's repacked weights, in one allocation.

use std::{collections::HashMap, ops::Range, sync::Mutex};

use memmap2::MmapMut;
use volano_program::{BackendError, EncodedRows, LoadProgress, Matrix, Op, Program, WeightError};

use super::{Kernel, kernel, strip_rows};
use crate::{
    isa::Core,
    memory::reserve,
    pool::{Pool, lock},
};

/// Where each matrix that is multiplied goes. Tied ones go once.
pub(crate) struct Layout<C> {
    places: Vec<Place<C>>,
    by_identity: HashMap<usize, usize>,
    pub bytes: usize,
}

struct Place<C> {
    matrix: Matrix,
    kernel: Box<dyn Kernel<C>>,
    strip_bytes: usize,
    bytes: Range<usize>,
}

impl<C: Core> Layout<C> {
    pub fn new(c: C, program: &Program) -> Result<Self, BackendError> {
        let mut layout = Self { places: Vec::new(), by_identity: HashMap::new(), bytes: 0 };
        // An embedding reads its few rows from their source.
        for op in program.ops().iter().filter(|op| !matches!(op, Op::Embed(_))) {
            for matrix in op.matrices() {
                if layout.by_identity.contains_key(&matrix.identity()) {
                    continue;
                }
                let kernel =
                    kernel(c, matrix.encoding).ok_or_else(|| BackendError::Unsupported {
                        device: "cpu".to_owned(),
                        op: op.name(),
                        reason: format!("it has no kernel for {} weights", matrix.encoding),
                    })?;
                let strip_bytes = kernel.strip_bytes(matrix.columns);
                let size = matrix.rows.div_ceil(strip_rows::<C>()).saturating_mul(strip_bytes);
                let bytes = layout.bytes..layout.bytes.saturating_add(size);
                layout.bytes = bytes.end;
                layout.by_identity.insert(matrix.identity(), layout.places.len());
                layout.places.push(Place { matrix: matrix.clone(), kernel, strip_bytes, bytes });
            }
        }
        Ok(layout)
    }
}

pub(crate) struct Store<C> {
    layout: Layout<C>,
    memory: MmapMut,
}

/// One matrix of a [`Store`].
pub(crate) struct Packed<'a, C> {
    pub kernel: &'a dyn Kernel<C>,
    bytes: &'a [u8],
    strip_bytes: usize,
}

impl<C> Packed<'_, C> {
    pub fn strip(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.strip_bytes..][..self.strip_bytes]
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

    /// A matrix of the program that was loaded.
    pub fn get(&self, matrix: &Matrix) -> Packed<'_, C> {
        let place = &self.layout.places[self.layout.by_identity[&matrix.identity()]];
        let bytes = &self.memory[place.bytes.clone()];
        Packed { kernel: &*place.kernel, bytes, strip_bytes: place.strip_bytes }
    }
}

impl<C: Core> Place<C> {
    fn fill(&self, memory: &mut [u8], pool: &mut Pool) -> Result<(), WeightError> {
        let Self { matrix, kernel, .. } = self;
        let strips: Vec<_> = memory.chunks_mut(self.strip_bytes).map(Mutex::new).collect();
        let outcome = Mutex::new(Ok(()));
        pool.run(strips.len(), |tasks| {
            let mut encoded = EncodedRows::default();
            for index in tasks {
                let first = index * strip_rows::<C>();
                let count = strip_rows::<C>().min(matrix.rows - first);
                if let Err(error) = matrix.read(first..first + count, &mut encoded) {
                    *lock(&outcome) = Err(error);
                    return;
                }
                kernel.pack(&encoded, count, matrix.columns, &mut lock(&strips[index]));
            }
        });
        std::mem::replace(&mut lock(&outcome), Ok(()))
    }
}
