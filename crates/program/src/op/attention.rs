//! Attention over a paged cache.

use std::sync::Arc;

use super::{Norm, Problem, Shape, Value, check_norm, note, require};

/// Causal attention.
#[derive(Clone, Debug)]
pub struct Attention {
    /// All query heads; then all key heads and all value heads, as far as [`Self::keys`] says that
    /// there are any; then, if it is gated, a gate for each element of the output.
    pub input: Value,
    /// Receives one vector for each query head.
    pub output: Value,
    /// Query heads. Consecutive ones share a key and value head.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements of a head.
    pub head_width: usize,
    /// Where keys and values come from.
    pub keys: Keys,
    /// Applied to each query head before it is rotated.
    pub query_norm: Option<Norm>,
    /// Applied to each key head before it is rotated.
    pub key_norm: Option<Norm>,
    /// Applied to each value head.
    pub value_norm: Option<Norm>,
    /// Encodes positions in queries and keys.
    pub rotary: Rotary,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    /// How many positions a token sees, its own included. `None` is all of them. With a window the
    /// cache is in [`crate::Row::window_pages`].
    pub window: Option<usize>,
    /// For each query head, a score that joins the softmax and brings no value.
    pub sinks: Option<Vec<f32>>,
    /// Whether each output is multiplied by the sigmoid of its gate.
    pub gated: bool,
}

/// The source of an attention's keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    /// Its input has both, and it caches them.
    Own,
    /// Its input has one set of heads. Before their norm and rotation, the keys are the values.
    AlsoValues,
    /// It reads the cache of the earlier op with this index, which has the same shape and window.
    SharedWith(usize),
}

/// With `n` frequencies, turns elements `i` and `n + i` of a head by `position * frequencies[i]`,
/// and leaves those past `2 * n` alone.
#[derive(Clone, Debug)]
pub struct Rotary {
    /// Radians a position.
    pub frequencies: Arc<[f32]>,
    /// Multiplies the turned elements.
    pub magnitude: f32,
}

impl Attention {
    /// Attention over all positions, with the usual scale and nothing but its rotation fused.
    pub fn new(
        input: Value,
        output: Value,
        heads: usize,
        kv_heads: usize,
        head_width: usize,
        rotary: Rotary,
    ) -> Self {
        Self {
            input,
            output,
            heads,
            kv_heads,
            head_width,
            keys: Keys::Own,
            query_norm: None,
            key_norm: None,
            value_norm: None,
            rotary,
            scale: (head_width as f32).sqrt().recip(),
            window: None,
            sinks: None,
            gated: false,
        }
    }

    /// How many heads of the input come before the keys, the values and the gates.
    pub fn heads_before(&self) -> [usize; 3] {
        let after = |sets: usize| self.heads.saturating_add(self.kv_heads.saturating_mul(sets));
        match self.keys {
            Keys::Own => [0, 1, 2].map(after),
            Keys::AlsoValues => [0, 0, 1].map(after),
            Keys::SharedWith(_) => [0, 0, 0].map(after),
        }
    }

    /// Whether it keeps keys and values of its own.
    pub fn has_cache(&self) -> bool {
        !matches!(self.keys, Keys::SharedWith(_))
    }
}

impl Shape for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn reads(&self) -> Vec<Value> {
        vec![self.input]
    }

    fn output(&self) -> Value {
        self.output
    }

    fn check(&self, widths: &[usize]) -> Result<usize, Problem> {
        require(self.heads > 0 && self.head_width > 0, "it has no heads")?;
        require(
            self.heads.is_multiple_of(self.kv_heads),
            "its heads do not share key heads evenly",
        )?;
        let heads = self.heads_before()[2].saturating_add(if self.gated { self.heads } else { 0 });
        require(
            widths[self.input.0] == heads.saturating_mul(self.head_width),
            "its heads do not fit its input",
        )?;
        require(
            2 * self.rotary.frequencies.len() <= self.head_width,
            "it rotates more than a head",
        )?;
        require(self.window != Some(0), "its window is empty")?;
        require(
            self.sinks.as_ref().is_none_or(|sinks| sinks.len() == self.heads),
            "its sinks do not fit its heads",
        )?;
        for norm in [&self.query_norm, &self.key_norm, &self.value_norm] {
            check_norm(norm.as_ref(), self.head_width)?;
        }
        Ok(self.heads * self.head_width)
    }

    fn notes(&self) -> Vec<String> {
        vec![
            format!("{} heads over {}, width {}", self.heads, self.kv_heads, self.head_width),
            note(self.keys == Keys::AlsoValues, "keys as values"),
            note(!self.has_cache(), "shared cache"),
            note(self.query_norm.is_some(), "query norm"),
            note(self.key_norm.is_some(), "key norm"),
            note(self.value_norm.is_some(), "value norm"),
            note(!self.rotary.frequencies.is_empty(), "rotary"),
            self.window.map(|window| format!("window {window}")).unwrap_or_default(),
            note(self.sinks.is_some(), "sinks"),
            note(self.gated, "output gate"),
        ]
    }
}
