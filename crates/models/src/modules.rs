//! Takes a checkpoint's tensors by module name, and notices any that are left over.
//!
//! Names start below the text model, its draft head or its tower, as in `layers.0.mlp.up_proj`.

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
    root: &'a str,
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
        let has = |root| {
            ["norm", "embed_tokens"]
                .iter()
                .any(|own| checkpoint.contains(&format!("{root}{own}.weight")))
        };
        let nested = NESTED.iter().find(|[root, _]| has(root));
        let &[root, head] = nested.unwrap_or(&["model.", "lm_head.weight"]);
        let (taken, skipped) = Default::default();
        Self { checkpoint, root, head, epsilon, norm_offset: 0.0, taken, skipped, parameters: 0 }
    }

    /// The modules that hold a tensor called `marker`, wherever the checkpoint has put them.
    pub fn around(checkpoint: &'a Checkpoint, marker: &str, usual: &'a str, epsilon: f32) -> Self {
        Self {
            root: root_of(checkpoint, marker).unwrap_or(usual),
            ..Self::new(checkpoint, epsilon)
        }
    }

    /// The modules of the checkpoint's head for further tokens, if it has one.
    pub fn of_draft_head(&self) -> Option<Self> {
        let root = root_of(self.checkpoint, "pre_fc_norm_hidden.weight")?;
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

    pub fn weightless_norm(&self, width: usize) -> Norm {
        Norm { weight: vec![1.0; width], epsilon: self.epsilon }
    }

    /// The taps of each channel of a convolution over positions.
    pub fn convolution(&mut self, module: &str, channels: usize, taps: usize) -> Result<Vec<f32>> {
        let name = format!("{module}.weight");
        // GGUF and MLX move the axis of length one, which leaves the order as it is.
        let shape: &[usize] = match self.shape(&name) {
            Some([_, _]) => &[channels, taps],
            Some([_, _, 1]) => &[channels, taps, 1],
            _ => &[channels, 1, taps],
        };
        self.values(&name, shape)
    }

    /// Reads a vector of any length, and leaves it to be taken.
    pub fn peek(&self, name: &str) -> Result<Vec<f32>> {
        let length = self.shape(name).and_then(<[_]>::first).map_or(1, |&length| length);
        Ok(self.checkpoint.vector(&self.full_name(name), length)?)
    }

    /// One number, which is no parameter.
    pub fn scalar(&mut self, name: &str) -> Result<f32> {
        let shape: &[usize] = if self.shape(name) == Some(&[]) { &[] } else { &[1] };
        self.taken.insert(self.full_name(name));
        Ok(self.checkpoint.values(&self.full_name(name), shape)?[0])
    }

    /// A [`Self::scalar`] that is one if the checkpoint lacks it.
    pub fn factor(&mut self, name: &str) -> Result<f32> {
        if self.shape(name).is_some() { self.scalar(name) } else { Ok(1.0) }
    }

    /// Whole numbers, which are no parameters, if the checkpoint has them.
    pub fn integers(&mut self, name: &str, length: usize) -> Result<Option<Vec<i64>>> {
        let name = self.full_name(name);
        self.taken.insert(name.clone());
        let is_stored = self.checkpoint.contains(&name);
        Ok(is_stored.then(|| self.checkpoint.integers(&name, length)).transpose()?)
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
        self.refuse_unused(|name| {
            let outermost =
                name.split('.').find(|part| !["model", "language_model"].contains(part));
            outermost.is_none_or(|module| !OTHER_MODULES.contains(&module))
        })?;
        Ok(self.parameters)
    }

    /// The same check for one part of a checkpoint, such as its tower.
    pub fn finish_own(self) -> Result<()> {
        self.refuse_unused(|name| name.starts_with(self.root))
    }

    fn refuse_unused(&self, is_own: impl Fn(&str) -> bool) -> Result<()> {
        let knows = |name: &str| {
            self.taken.contains(name)
                || self.skipped.iter().any(|module| name.starts_with(module))
                // Old checkpoints store these, which follow from the config.
                || [".inv_freq", ".position_ids"].iter().any(|end| name.ends_with(end))
        };
        match self.checkpoint.tensor_names().find(|name| is_own(name) && !knows(name)) {
            Some(tensor) => Err(ModelError::UnusedTensor {
                path: self.checkpoint.path().to_owned(),
                tensor: tensor.to_owned(),
            }),
            None => Ok(()),
        }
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

fn root_of<'a>(checkpoint: &'a Checkpoint, marker: &str) -> Option<&'a str> {
    let mut roots = checkpoint.tensor_names().filter_map(|name| name.strip_suffix(marker));
    roots.find(|root| root.is_empty() || root.ends_with('.'))
}
