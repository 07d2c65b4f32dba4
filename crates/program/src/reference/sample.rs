//! The definition of the sampler. It sorts; back ends need not.

use crate::{Noise, Sampling, TokenId};

/// The logarithm of the softmax's denominator, or `None` if a logit is not finite.
pub fn log_sum_exp(logits: &[f32]) -> Option<f32> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from(logit - largest).exp()).sum();
    logits.iter().all(|logit| logit.is_finite()).then(|| largest + sum.ln() as f32)
}

/// Applies the temperature and the cut-offs to `scores`, and draws a token from what is left.
pub fn draw(scores: &[f32], sampling: &Sampling, noise: Noise) -> Option<TokenId> {
    let mut kept: Vec<(TokenId, f32)> =
        (0..).zip(scores.iter().copied()).filter(|(_, score)| score.is_finite()).collect();
    kept.sort_by(|a, b| b.1.total_cmp(&a.1));
    let &(likeliest, largest) = kept.first()?;
    if sampling.is_greedy() {
        return Some(likeliest);
    }
    let tempered = |score: f32| (score - largest) / sampling.temperature;
    let mass = |score: f32| f64::from(tempered(score)).exp();

    if let Some(&(_, cut)) =
        (sampling.top_k as usize).checked_sub(1).and_then(|last| kept.get(last))
    {
        kept.retain(|&(_, score)| score >= cut);
    }
    if sampling.top_p < 1.0 {
        let mut wanted =
            f64::from(sampling.top_p) * kept.iter().map(|&(_, score)| mass(score)).sum::<f64>();
        let last = kept.iter().find(|&&(_, score)| {
            wanted -= mass(score);
            wanted <= 0.0
        });
        if let Some(&(_, cut)) = last {
            kept.retain(|&(_, score)| score >= cut);
        }
    }
    kept.retain(|&(_, score)| mass(score) >= f64::from(sampling.min_p));

    let noisy =
        kept.iter().map(|&(id, score)| (id, tempered(score) + Noise::gumbel(noise.bits(id))));
    noisy.max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0))).map(|(id, _)| id)
}
