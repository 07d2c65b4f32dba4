//! The coarse ops that a model is made of. Whatever fuses into an op is one of its fields.

mod attention;
mod delta_net;
mod elementwise;
mod experts;
mod ngrams;
mod project;
mod scaling;
mod streams;
mod vision;

use std::fmt;

use crate::Matrix;
pub use attention::{Attention, Indexer, Keys, Rotary};
pub use delta_net::DeltaNet;
pub use elementwise::{Embed, Gate, Mix, Permute, Select, StandIn, Term};
pub use experts::{Experts, FeedForward, Routing};
pub use ngrams::{NgramHead, Ngrams};
pub use project::{Activation, Curve, Linear, Project, Weights};
pub use scaling::{Adjust, Normalize};
pub use streams::{Blend, Infuse, Spread};
pub use vision::{Locate, Pixels, Pool};

/// A vector for each token of a step, which ops read and write. It indexes [`crate::Program::widths`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub usize);

/// `weight * x / sqrt(mean(x²) + epsilon)`.
#[derive(Clone, Debug)]
pub struct Norm {
    /// One for each element.
    pub weight: Vec<f32>,
    /// Keeps the root away from zero.
    pub epsilon: f32,
}

/// One stage of a forward pass.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant is documented on its type")]
pub enum Op {
    Embed(Embed),
    Project(Project),
    Attention(Attention),
    DeltaNet(DeltaNet),
    Experts(Box<Experts>),
    Mix(Mix),
    Gate(Gate),
    Permute(Permute),
    Select(Select),
    StandIn(StandIn),
    Normalize(Normalize),
    Adjust(Adjust),
    Blend(Blend),
    Spread(Spread),
    Infuse(Infuse),
    Ngrams(Ngrams),
    Pixels(Pixels),
    Locate(Locate),
    Pool(Pool),
}

/// The rule that an op breaks.
pub(crate) type Problem = &'static str;

/// What the program needs to know of any op.
pub(crate) trait Shape {
    fn name(&self) -> &'static str;
    fn reads(&self) -> Vec<Value>;
    fn output(&self) -> Value;
    /// The width of its output, if its fields and the `widths` of its inputs agree.
    fn check(&self, widths: &[usize]) -> Result<usize, Problem>;
    /// What it fuses and how large it is, apart from its matrices. Empty notes are left out.
    fn notes(&self) -> Vec<String>;
    fn matrices(&self) -> Vec<&Matrix> {
        Vec::new()
    }
}

impl Op {
    pub(crate) fn shape(&self) -> &dyn Shape {
        match self {
            Self::Embed(op) => op,
            Self::Project(op) => op,
            Self::Attention(op) => op,
            Self::DeltaNet(op) => op,
            Self::Experts(op) => op.as_ref(),
            Self::Mix(op) => op,
            Self::Gate(op) => op,
            Self::Permute(op) => op,
            Self::Select(op) => op,
            Self::StandIn(op) => op,
            Self::Normalize(op) => op,
            Self::Adjust(op) => op,
            Self::Blend(op) => op,
            Self::Spread(op) => op,
            Self::Infuse(op) => op,
            Self::Ngrams(op) => op,
            Self::Pixels(op) => op,
            Self::Locate(op) => op,
            Self::Pool(op) => op,
        }
    }

    /// What messages call this op.
    pub fn name(&self) -> &'static str {
        self.shape().name()
    }

    /// The values that it needs, an output that it adds to included.
    pub fn reads(&self) -> Vec<Value> {
        self.shape().reads()
    }

    /// The value that it writes.
    pub fn output(&self) -> Value {
        self.shape().output()
    }

    /// Whether it adds to its output rather than replacing it.
    pub fn accumulates(&self) -> bool {
        match self {
            Self::Project(op) => op.accumulate,
            Self::Experts(op) => op.accumulate,
            Self::StandIn(op) => op.accumulate,
            Self::Spread(_) | Self::Infuse(_) | Self::Locate(_) => true,
            _ => false,
        }
    }

    /// Whether it keeps state for each slot, outside the pages.
    pub fn is_recurrent(&self) -> bool {
        matches!(self, Self::DeltaNet(_) | Self::Infuse(_) | Self::Ngrams(_))
    }

    /// Whether it is dense arithmetic on one token's values, which needs nothing from a step.
    pub(crate) fn is_per_token(&self) -> bool {
        use Op::{Adjust, Blend, Gate, Mix, Normalize, Permute, Project};
        matches!(
            self,
            Project(_) | Mix(_) | Gate(_) | Permute(_) | Normalize(_) | Adjust(_) | Blend(_)
        )
    }

    /// The op, if it is attention.
    pub fn attention(&self) -> Option<&Attention> {
        if let Self::Attention(op) = self { Some(op) } else { None }
    }

    /// The op, if it is a mixture of experts.
    pub fn experts(&self) -> Option<&Experts> {
        if let Self::Experts(op) = self { Some(op) } else { None }
    }

    /// Whether it only looks up a few rows of its matrix for each token.
    pub fn looks_up_rows(&self) -> bool {
        matches!(self, Self::Embed(_) | Self::Ngrams(_) | Self::Locate(_))
    }

    /// The matrices that it holds.
    pub fn matrices(&self) -> Vec<&Matrix> {
        self.shape().matrices()
    }
}

/// The op's name, then its shapes and what it fuses.
impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let matrices = self.matrices().into_iter().map(|matrix| format!("{matrix:?}"));
        let details: Vec<_> =
            matrices.chain(self.shape().notes()).filter(|note| !note.is_empty()).collect();
        write!(f, "{}: {}", self.name(), details.join(", "))
    }
}

fn note(present: bool, what: &str) -> String {
    if present { what.to_owned() } else { String::new() }
}

pub(crate) fn require(holds: bool, problem: Problem) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(problem) }
}

fn check_norm(norm: Option<&Norm>, width: usize) -> Result<(), Problem> {
    require(norm.is_none_or(|norm| norm.weight.len() == width), "a norm does not fit its input")
}
