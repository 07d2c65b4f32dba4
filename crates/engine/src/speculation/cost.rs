//! What more tokens add to a step of decoding.

use volano_program::{Matrix, Op, Program};

/// A step costs the weights that it reads, and some arithmetic for each token.
pub(crate) struct StepCost {
    /// The share of one token's weights that are routed experts'.
    routed: f32,
    /// The share of those experts that a token chooses.
    density: f32,
    /// See [`volano_program::Backend::token_cost`].
    token: f32,
}

impl StepCost {
    pub fn new(program: &Program, token: f32) -> Self {
        let size = |matrix: &Matrix| (matrix.rows * matrix.columns) as f32;
        let (mut all, mut routed, mut chosen) = (0.0, 0.0, 0.0);
        for op in program.ops().iter().filter(|op| !matches!(op, Op::Embed(_))) {
            all += op.matrices().into_iter().map(size).sum::<f32>();
            if let Op::Experts(op) = op {
                let weights: f32 = op.routed.parts().iter().map(|part| size(&part.matrix)).sum();
                routed += weights;
                chosen += weights * op.routing.chosen as f32 / op.routing.experts as f32;
            }
        }
        let density = if routed > 0.0 { chosen / routed } else { 1.0 };
        Self { routed: chosen / (all - routed + chosen).max(1.0), density, token }
    }

    /// In steps of one token. Tokens are taken to choose their experts independently.
    pub fn of(&self, tokens: usize) -> f32 {
        let experts = (1.0 - (1.0 - self.density).powi(tokens as i32)) / self.density;
        1.0 + self.routed * (experts - 1.0) + self.token * (tokens as f32 - 1.0)
    }
}
