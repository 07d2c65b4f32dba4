//! The definition of [`Experts`].

use super::{Vectors, log_sum_exp, normalized, project::product, sigmoid};
use crate::{Activation, Experts, FeedForward, Routing, WeightError};

/// The chosen experts with their weights, the highest score first. A score that is not finite
/// makes every weight NaN.
pub fn route(routing: &Routing, scores: &[f32]) -> Vec<(usize, f32)> {
    let scores = &scores[..routing.experts];
    let mut chosen: Vec<usize> = (0..routing.experts).collect();
    chosen.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
    chosen.truncate(routing.chosen);
    let among_chosen =
        || log_sum_exp(&chosen.iter().map(|&expert| scores[expert]).collect::<Vec<_>>());
    let total = log_sum_exp(scores)
        .and_then(|all| if routing.renormalize { among_chosen() } else { Some(all) });
    let scale = |expert: usize| routing.scales.as_ref().map_or(1.0, |scales| scales[expert]);
    chosen
        .iter()
        .map(|&expert| (expert, (scores[expert] - total.unwrap_or(f32::NAN)).exp() * scale(expert)))
        .collect()
}

pub(super) fn mixture(
    op: &Experts,
    input: &Vectors,
    scores: &Vectors,
) -> Result<Vectors, WeightError> {
    let input: Vectors = input.iter().map(|x| normalized(op.norm.as_ref(), x)).collect();
    let routes: Vec<_> = scores.iter().map(|scores| route(&op.routing, scores)).collect();
    let mut by_rank = vec![vec![Vec::new(); op.routing.chosen]; input.len()];
    for expert in 0..op.routing.experts {
        let ranks = routes.iter().map(|route| route.iter().position(|choice| choice.0 == expert));
        let users: Vec<(usize, usize)> =
            ranks.enumerate().filter_map(|(token, rank)| Some((token, rank?))).collect();
        let seen = users.iter().map(|&(token, _)| input[token].clone()).collect();
        for (&(token, rank), y) in
            users.iter().zip(feed_forward(&op.routed, op.activation, expert, &seen)?)
        {
            by_rank[token][rank] = y;
        }
    }
    let shared = op
        .shared
        .as_ref()
        .map(|shared| feed_forward(shared, op.activation, 0, &input))
        .transpose()?;

    let sums = (0..input.len()).map(|token| {
        let routed = routes[token].iter().map(|choice| choice.1).zip(&by_rank[token]);
        let shared = shared
            .as_ref()
            .map(|shared| (sigmoid(scores[token][op.routing.experts]), &shared[token]));
        routed.chain(shared).fold(vec![0.0; input[token].len()], |sum, (weight, y)| {
            sum.iter().zip(y).map(|(sum, y)| sum + weight * y).collect()
        })
    });
    Ok(sums.collect())
}

fn feed_forward(
    weights: &FeedForward,
    activation: Activation,
    expert: usize,
    input: &Vectors,
) -> Result<Vectors, WeightError> {
    let rows = |count: usize| expert * count..(expert + 1) * count;
    let gates = product(&weights.gate, rows(weights.inner_width()), input)?;
    let ups = product(&weights.up, rows(weights.inner_width()), input)?;
    let inner = gates.iter().zip(&ups).map(|(gate, up)| super::gated(activation, gate, up));
    product(&weights.down, rows(weights.up.matrix.columns), &inner.collect())
}
