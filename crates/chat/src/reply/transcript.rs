//! Turns a reply's tokens into its text.

use std::sync::Arc;

use volano_program::TokenId;

use super::Stops;
use crate::Codec;

/// Gives out text in whole characters, up to the first stop string.
pub(crate) struct Transcript {
    codec: Arc<Codec>,
    stops: Stops,
    end_tokens: Vec<TokenId>,
    /// Whether no text comes before the next token.
    starts_text: bool,
    /// The start of a character whose other bytes are still to come.
    partial: Vec<u8>,
}

impl Transcript {
    pub fn new(
        codec: Arc<Codec>,
        stops: Stops,
        end_tokens: Vec<TokenId>,
        starts_text: bool,
    ) -> Self {
        Self { codec, stops, end_tokens, starts_text, partial: Vec::new() }
    }

    /// The text that `id` frees, and the stop string that ends the reply there, if one does.
    pub fn push(&mut self, id: TokenId) -> (String, Option<String>) {
        let tokenizer = self.codec.tokenizer();
        if tokenizer.is_special(id) || self.end_tokens.contains(&id) {
            // It adds no text, but a stop string may still name it.
            let Some(stop) = self.stops.find(&tokenizer.bytes(id)) else {
                return (String::new(), None);
            };
            let (text, earlier) = self.finish();
            return (text, earlier.or(Some(stop)));
        }
        let mut bytes = std::mem::take(&mut self.partial);
        bytes.extend(tokenizer.bytes_at(id, std::mem::take(&mut self.starts_text)));
        let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
            self.partial = bytes.split_off(bytes.len() - tail.len());
        }
        self.stops.push(&String::from_utf8_lossy(&bytes))
    }

    /// Like [`Self::push`], for the end of the reply. A character cut short is invalid by now.
    pub fn finish(&mut self) -> (String, Option<String>) {
        let (text, stop) = self.stops.push(&String::from_utf8_lossy(&self.partial));
        (text + &self.stops.release(), stop)
    }
}
