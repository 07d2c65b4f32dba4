//! Takes a checkpoint's tensors by module name, and notices any that are left over.

use std::collections::HashSet;

use volano_checkpoint::{Checkpoint, CheckpointError};
use volano_program::{Linear, Matrix, Norm};

use crate::ModelError;

pub(crate) struct Modules<'a> {
    checkpoint: &'a Checkpoint,
    epsilon: f32,
    taken: HashSet<String>,
}

impl<'a> Modules<'a> {
    pub fn new(checkpoint: &'a Checkpoint, epsilon: f32) -> Self {
        Self { checkpoint, epsilon, taken: HashSet::new() }
    }

    pub fn linear(
        &mut self,
        module: &str,
        [rows, columns]: [usize; 2],
        bias: bool,
    ) -> Result<Linear, CheckpointError> {
        let matrix =
            self.checkpoint.matrix(&self.take(format!("{module}.weight")), rows, columns)?;
        let bias = bias.then(|| self.vector(format!("{module}.bias"), rows)).transpose()?;
        Ok(Linear { matrix, bias })
    }

    pub fn norm(&mut self, module: &str, width: usize) -> Result<Norm, CheckpointError> {
        Ok(Norm { weight: self.vector(format!("{module}.weight"), width)?, epsilon: self.epsilon })
    }

    /// A vector that the checkpoint need not have.
    pub fn optional(
        &mut self,
        name: &str,
        len: usize,
    ) -> Result<Option<Vec<f32>>, CheckpointError> {
        self.checkpoint.contains(name).then(|| self.vector(name.to_owned(), len)).transpose()
    }

    /// The embedding table and the output head. As in transformers, a `tied` checkpoint may store
    /// either or both, and two that differ stay apart.
    pub fn table_and_head(
        &mut self,
        [rows, columns]: [usize; 2],
        tied: bool,
    ) -> Result<[Matrix; 2], CheckpointError> {
        let checkpoint = self.checkpoint;
        let table = self.take("model.embed_tokens.weight".to_owned());
        let head = self.take("lm_head.weight".to_owned());
        let [table, head] = match (checkpoint.contains(&table), checkpoint.contains(&head)) {
            (_, false) if tied => [&table, &table],
            (false, true) if tied => [&head, &head],
            _ if tied && checkpoint.are_copies(&table, &head)? => [&table, &table],
            _ => [&table, &head],
        };
        Ok([checkpoint.matrix(table, rows, columns)?, checkpoint.matrix(head, rows, columns)?])
    }

    /// A tensor that nothing took means that the model computes something that the program lacks.
    pub fn finish(self) -> Result<(), ModelError> {
        // Old checkpoints store the rotary frequencies, which follow from the config.
        let is_known = |name: &str| self.taken.contains(name) || name.ends_with(".inv_freq");
        match self.checkpoint.tensor_names().find(|name| !is_known(name)) {
            Some(tensor) => Err(ModelError::UnusedTensor {
                path: self.checkpoint.path().to_owned(),
                tensor: tensor.to_owned(),
            }),
            None => Ok(()),
        }
    }

    fn vector(&mut self, name: String, length: usize) -> Result<Vec<f32>, CheckpointError> {
        self.checkpoint.vector(&self.take(name), length)
    }

    fn take(&mut self, name: String) -> String {
        self.taken.insert(name.clone());
        name
    }
}
