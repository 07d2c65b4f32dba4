//! For each op: its kernels, their memory, and their launches.

mod attention;
mod embed;
mod geometry;
mod project;
mod select;

use volano_program::Op;

use crate::plan::{Lowered, Lowering};

/// The error says what about the op is beyond the kernels.
pub(crate) fn lower(op: &Op, lowering: &mut Lowering<'_>) -> Result<Box<dyn Lowered>, String> {
    Ok(match op {
        Op::Embed(op) => Box::new(embed::Lookup::new(op, lowering)?),
        Op::Project(op) => Box::new(project::Projection::new(op, lowering)?),
        Op::Attention(op) => Box::new(attention::Layer::new(op, lowering)?),
        Op::Select(op) => Box::new(select::Selection::new(op, lowering)),
    })
}
