//! Takes a checkpoint's tensors by module name, and notices any that are left over.
//!
//! Names start below the text model, as in `layers.0.mlp.up_proj`.

use std::collections::HashSet;

use volano_checkpoint::{Checkpoint, ROTARY_DIVISORS};
use volano_program::{Linear, Matrix, Norm};

use crate::{ModelError, Result, linear::Stored};

/// Where multimodal checkpoints keep the text model and its head. Others use `model.` and `lm_head`.
const NESTED: [[&str; 2]; 2] = [
    ["model.language_model.", "lm_head.weight"],
    ["language_model.model.", "language_model.lm_head.weight"],
];

/// Modules beside the text model: for images, for sound, and for predicting further tokens.
const OTHER_MODULES: [&str; 7] = [
    "visual",
    "vision_tower",
    "multi_modal_projector",
    "embed_vision",
    "audio_tower",
    "embed_audio",
    "mtp",
];

pub(crate) struct Modules<'a> {
    checkpoint: &'a Checkpoint,
    root: &'static str,
    head: &'static str,
    pub epsilon: f32,
    /// Added to the weights of a [`Self::norm`].
    pub norm_offset: f32,
    taken: HashSet<String>,
    skipped: Vec<String>,
    parameters: usize,
}

impl<'a> Modules<'a> {
    pub fn new(checkpoint: &'a Checkpoint, epsilon: f32) -> Self {
        let nested =
            NESTED.iter().find(|[root, _]| checkpoint.contains(&format!("{root}norm.weight")));
        let &[root, head] = nested.unwrap_or(&["model.", "lm_head.weight"]);
        let (taken, skipped) = Default::default();
        Self { checkpoint, root, head, epsilon, norm_offset: 0.0, taken, skipped, parameters: 0 }
    }

    /// The modules of the checkpoint's head for further tokens, if it has one.
    pub fn of_draft_head(&self) -> Option<Self> {
        let mut roots = ["mtp.", "model.mtp.", "language_model.mtp."].into_iter();
        let root = roots.find(|root| self.checkpoint.contains(&format!("{root}fc.weight")))?;
        let (taken, skipped) = Default::default();
        Some(Self { root, taken, skipped, parameters: 0, ..*self })
    }

    /// How a tensor is stored, if it is.
    pub fn shape(&self, name: &str) -> Option<&'a [usize]> {
        self.checkpoint.shape(&self.full_name(name))
    }

    /// Whether a module has a weight.
    pub fn has(&self, module: &str) -> bool {
        self.shape(&format!("{module}.weight")).is_some()
    }

    /// `shape` ends in rows and columns, and may start with a number of experts.
    pub fn linear(&mut self, module: &str, shape: &[usize], bias: bool) -> Result<Stored> {
        let mut stored = self.matrix(&format!("{module}.weight"), shape)?;
        if bias {
            let outputs = &shape[..shape.len() - 1];
            stored.linear.bias = Some(self.values(&format!("{module}.bias"), outputs)?);
        }
        Ok(stored)
    }

    pub fn matrix(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        self.stored(self.full_name(name), shape)
    }

    pub fn values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let name = self.full_name(name);
        self.take(&name, shape);
        Ok(self.checkpoint.values(&name, shape)?)
    }

    pub fn norm(&mut self, module: &str, width: usize) -> Result<Norm> {
        let mut weight = self.values(&format!("{module}.weight"), &[width])?;
        weight.iter_mut().for_each(|weight| *weight += self.norm_offset);
        Ok(Norm { weight, epsilon: self.epsilon })
    }

    /// A factor that is no parameter, and that is one if the checkpoint lacks it.
    pub fn factor(&mut self, name: &str) -> Result<f32> {
        let name = self.full_name(name);
        self.taken.insert(name.clone());
        Ok(if self.checkpoint.contains(&name) {
            self.checkpoint.values(&name, &[1])?[0]
        } else {
            1.0
        })
    }

    /// A GGUF file's own rotary scaling, with one divisor for each frequency.
    pub fn rotary_divisors(&mut self, count: usize) -> Result<Vec<f32>> {
        self.taken.insert(ROTARY_DIVISORS.to_owned());
        Ok(self.checkpoint.values(ROTARY_DIVISORS, &[count])?)
    }

    /// Allows a module that checkpoints may store, and that transformers does not use either.
    pub fn skip(&mut self, module: &str) {
        self.skipped.push(self.full_name(&format!("{module}.")));
    }

    /// The embedding table and the output head. As in transformers, a `tied` checkpoint may store
    /// either or both, and two that differ stay apart.
    pub fn table_and_head(&mut self, shape: [usize; 2], tied: bool) -> Result<(Matrix, Stored)> {
        let checkpoint = self.checkpoint;
        let (table, head) = (self.full_name("embed_tokens.weight"), self.head.to_owned());
        let [used_table, used_head] =
            match (checkpoint.contains(&table), checkpoint.contains(&head)) {
                (_, false) if tied => [&table, &table],
                (false, true) if tied => [&head, &head],
                _ if tied && checkpoint.are_copies(&table, &head)? => [&table, &table],
                _ => [&table, &head],
            };
        let stored = self.stored(used_table.clone(), &shape)?;
        let output = match used_table == used_head {
            true => stored.clone(),
            false => self.stored(used_head.clone(), &shape)?,
        };
        self.taken.extend([table, head]);
        Ok((stored.in_order()?.matrix, output))
    }

    /// Counts the parameters. A tensor that nothing took means that the model computes something
    /// that the program lacks.
    pub fn finish(self) -> Result<usize> {
        match self.checkpoint.tensor_names().find(|name| !self.knows(name)) {
            Some(tensor) => Err(ModelError::UnusedTensor {
                path: self.checkpoint.path().to_owned(),
                tensor: tensor.to_owned(),
            }),
            None => Ok(self.parameters),
        }
    }

    fn knows(&self, name: &str) -> bool {
        let outermost = name.split('.').find(|part| !["model", "language_model"].contains(part));
        self.taken.contains(name)
            || outermost.is_some_and(|module| OTHER_MODULES.contains(&module))
            || self.skipped.iter().any(|module| name.starts_with(module))
            // Old checkpoints store the rotary frequencies, which follow from the config.
            || name.ends_with(".inv_freq")
    }

    fn stored(&mut self, name: String, shape: &[usize]) -> Result<Stored> {
        self.take(&name, shape);
        let linear = Linear::from(self.checkpoint.stacked(&name, shape)?);
        Ok(Stored { linear, order: self.checkpoint.column_order(&name), name })
    }

    fn take(&mut self, name: &str, shape: &[usize]) {
        let elements = shape.iter().fold(1, |product, size| size.saturating_mul(product));
        self.parameters = self.parameters.saturating_add(elements);
        self.taken.insert(name.to_owned());
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.root)
    }
}
