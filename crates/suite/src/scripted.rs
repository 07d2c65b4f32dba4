//! A model whose logits a test supplies, for testing what is built on the engine.

use volano_program::host::{Kernels, Span};
use volano_program::{BackendError, Noise, Sampling, TokenId, reference};

/// The reference sampler, behind a function that gives the logits of the spans' outputs in turn.
pub struct Puppet<F>(pub F);

impl<F> Kernels for Puppet<F>
where
    F: FnMut(&[Span<'_>]) -> Result<Vec<f32>, BackendError> + Send,
{
    fn forward(&mut self, spans: &[Span<'_>], logits: &mut Vec<f32>) -> Result<(), BackendError> {
        *logits = self.0(spans)?;
        Ok(())
    }

    fn copy_state(&mut self, _: usize, _: usize) {}

    fn log_sum_exp(&mut self, logits: &[f32]) -> Option<f32> {
        reference::log_sum_exp(logits)
    }

    fn draw(&mut self, scores: &mut [f32], sampling: &Sampling, noise: Noise) -> Option<TokenId> {
        reference::draw(scores, sampling, noise)
    }
}

/// How a byte-level vocabulary spells each of the 256 bytes, so that each can be its own id.
pub fn byte_tokens() -> Vec<String> {
    let mut stand_ins = '\u{100}'..;
    let spell = |byte| match byte {
        0x21..=0x7e | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
        _ => stand_ins.next(),
    };
    (0..=u8::MAX).filter_map(spell).map(String::from).collect()
}
