//! The coarse ops that a model is made of. Whatever fuses into an op is one of its fields.

use std::{fmt, sync::Arc};

use crate::Matrix;

/// A vector for each token of a step, which ops read and write. It indexes [`crate::Program::widths`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// One stage of a forward pass.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant is documented on its type")]
pub enum Op {
    Embed(Embed),
    Project(Project),
    Attention(Attention),
    Select(Select),
}

/// Looks up each token's row of a table, unless the step brings an [`crate::Embedding`] for it.
#[derive(Clone, Debug)]
pub struct Embed {
    /// One row a token id.
    pub table: Matrix,
    /// Receives the rows.
    pub output: Value,
}

/// Multiplies a value by weights.
#[derive(Clone, Debug)]
pub struct Project {
    /// The value to multiply.
    pub input: Value,
    /// Applied to the input first.
    pub norm: Option<Norm>,
    /// What to multiply by.
    pub weights: Weights,
    /// Receives the product.
    pub output: Value,
    /// Whether the product is added to the output rather than replacing it.
    pub accumulate: bool,
}

/// The weights of a [`Project`]. Its parts may differ in encoding.
#[derive(Clone, Debug)]
pub enum Weights {
    /// The parts' outputs, one after another.
    Stacked(Vec<Linear>),
    /// `activation(gate) * up`.
    Gated {
        /// Goes through the activation.
        gate: Linear,
        /// Multiplies the result.
        up: Linear,
        /// The nonlinearity.
        activation: Activation,
    },
}

/// `matrix * x + bias`.
#[derive(Clone, Debug)]
pub struct Linear {
    /// The weights.
    pub matrix: Matrix,
    /// One for each row.
    pub bias: Option<Vec<f32>>,
}

/// A nonlinearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
}

/// `weight * x / sqrt(mean(x²) + epsilon)`.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One for each element.
    pub weight: Vec<f32>,
    /// Keeps the root away from zero.
    pub epsilon: f32,
}

/// Causal attention over a cache of keys and values that is this op's own.
#[derive(Clone, Debug)]
pub struct Attention {
    /// All query heads, then all key heads, then all value heads.
    pub input: Value,
    /// Receives one vector for each query head.
    pub output: Value,
    /// Query heads. Consecutive ones share a key and value head.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Elements of a head.
    pub head_width: usize,
    /// Applied to each query head before it is rotated.
    pub query_norm: Option<Norm>,
    /// Applied to each key head before it is rotated.
    pub key_norm: Option<Norm>,
    /// Encodes positions in queries and keys.
    pub rotary: Rotary,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    /// How many positions a token sees, its own included. `None` is all of them.
    pub window: Option<usize>,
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

/// Keeps the tokens whose logits the step wants. Later ops see only those.
#[derive(Clone, Debug)]
pub struct Select {
    /// Has a vector for every token.
    pub input: Value,
    /// Receives the wanted ones.
    pub output: Value,
}

impl Weights {
    /// Every part, in order.
    pub fn parts(&self) -> Vec<&Linear> {
        match self {
            Self::Stacked(parts) => parts.iter().collect(),
            Self::Gated { gate, up, .. } => vec![gate, up],
        }
    }

    /// Elements of the product.
    pub fn width(&self) -> usize {
        match self {
            Self::Stacked(parts) => parts.iter().map(|part| part.matrix.rows).sum(),
            Self::Gated { up, .. } => up.matrix.rows,
        }
    }
}

impl From<Matrix> for Linear {
    fn from(matrix: Matrix) -> Self {
        Self { matrix, bias: None }
    }
}

impl Op {
    /// What messages call this op.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::Project(_) => "project",
            Self::Attention(_) => "attention",
            Self::Select(_) => "select",
        }
    }

    /// The values that it needs, an output that it adds to included.
    pub fn reads(&self) -> Vec<Value> {
        match self {
            Self::Embed(_) => vec![],
            Self::Project(op) if op.accumulate => vec![op.input, op.output],
            Self::Project(Project { input, .. })
            | Self::Attention(Attention { input, .. })
            | Self::Select(Select { input, .. }) => vec![*input],
        }
    }

    /// The value that it writes.
    pub fn output(&self) -> Value {
        match self {
            Self::Embed(Embed { output, .. })
            | Self::Project(Project { output, .. })
            | Self::Attention(Attention { output, .. })
            | Self::Select(Select { output, .. }) => *output,
        }
    }

    /// The matrices that it holds.
    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Embed(op) => vec![&op.table],
            Self::Project(op) => op.weights.parts().into_iter().map(|part| &part.matrix).collect(),
            Self::Attention(_) | Self::Select(_) => vec![],
        }
    }
}

/// The op's name, then its shapes and what it fuses.
impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut details: Vec<String> = self.matrices().iter().map(|m| format!("{m:?}")).collect();
        let mut note = |present: bool, what: &str| details.extend(present.then(|| what.to_owned()));
        match self {
            Self::Project(op) => {
                note(op.norm.is_some(), "norm");
                note(op.weights.parts().iter().any(|part| part.bias.is_some()), "bias");
                note(matches!(op.weights, Weights::Gated { .. }), "gated activation");
                note(op.accumulate, "residual add");
            }
            Self::Attention(op) => {
                note(
                    true,
                    &format!("{} heads over {}, width {}", op.heads, op.kv_heads, op.head_width),
                );
                note(op.query_norm.is_some(), "query norm");
                note(op.key_norm.is_some(), "key norm");
                note(!op.rotary.frequencies.is_empty(), "rotary");
                note(op.window.is_some(), &format!("window {}", op.window.unwrap_or(0)));
            }
            Self::Embed(_) => {}
            Self::Select(_) => note(true, "tokens that need logits"),
        }
        write!(f, "{}: {}", self.name(), details.join(", "))
    }
}
