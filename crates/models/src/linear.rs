//! A linear layer as a checkpoint stores it, and the parts that are cut from it.

use std::{ops::Range, sync::Arc};

use volano_checkpoint::CheckpointError;
use volano_checkpoint::view::{self, Runs};
use volano_program::{Linear, Matrix};

use crate::{ModelError, Result};

#[derive(Clone)]
pub(crate) struct Stored {
    /// The tensor that it comes from, for messages.
    pub name: String,
    pub linear: Linear,
    /// For each column, the element of the input that it multiplies, if they are out of order.
    pub order: Option<Arc<[u32]>>,
}

impl Stored {
    /// One without a bias, whose columns are in order.
    pub fn new(name: &str, matrix: Matrix) -> Self {
        Self { name: name.to_owned(), linear: matrix.into(), order: None }
    }

    pub fn rows(&self) -> usize {
        self.linear.matrix.rows
    }

    /// Reads all the weights, which suits only small layers.
    pub fn decode(self) -> Result<Vec<f32>> {
        let matrix = self.in_order()?.matrix;
        Ok(matrix.decode(0..matrix.rows).map_err(CheckpointError::from)?)
    }

    /// For a tensor of `count` matrices that each have a row for each input.
    pub fn transposed(self, count: usize) -> Result<Self> {
        let matrix = view::transpose_each(&self.linear.matrix, count);
        Ok(Self::new(&self.name, matrix.ok_or_else(|| ModelError::Transposed(self.name.clone()))?))
    }

    /// The rows that lie `within` each `period`.
    pub fn select(&self, within: Range<usize>, period: usize) -> Self {
        let runs = Runs { within, period };
        let Linear { matrix, bias } = &self.linear;
        let bias = bias.as_ref().map(|bias| runs.of_vector(bias));
        Self { linear: Linear { matrix: runs.of_matrix(matrix), bias }, ..self.clone() }
    }

    /// Separates layers whose rows take turns, in runs of these `lengths`.
    pub fn split<const N: usize>(&self, lengths: [usize; N]) -> [Self; N] {
        let (period, mut end) = (lengths.iter().sum(), 0);
        lengths.map(|length| {
            end += length;
            self.select(end - length..end, period)
        })
    }

    /// One layer with the rows of all `parts`, of which there is at least one.
    pub fn join(parts: &[Self]) -> Result<Self> {
        let (name, order) = (parts[0].name.clone(), common_order(parts)?);
        let matrices: Vec<_> = parts.iter().map(|part| part.linear.matrix.clone()).collect();
        let matrix =
            view::concatenate(&matrices).ok_or_else(|| ModelError::MixedExperts(name.clone()))?;
        let biases: Option<Vec<_>> = parts.iter().map(|part| part.linear.bias.clone()).collect();
        Ok(Self { name, linear: Linear { matrix, bias: biases.map(|all| all.concat()) }, order })
    }

    /// For a place where the input cannot be reordered.
    pub fn in_order(self) -> Result<Linear> {
        self.order.map_or(Ok(self.linear), |_| Err(ModelError::ColumnOrder(self.name)))
    }
}

/// The order of columns in layers that read one input.
pub(crate) fn common_order(parts: &[Stored]) -> Result<Option<Arc<[u32]>>> {
    let order = parts.first().and_then(|part| part.order.clone());
    match parts.iter().find(|part| part.order != order) {
        Some(other) => Err(ModelError::ColumnOrder(other.name.clone())),
        None => Ok(order),
    }
}
