//! Reads replies that come as tokens, with no engine behind them.

use volano_program::TokenId;

use super::{Stops, Transcript};
use crate::{Codec, Conversation, Event, FinishReason, Prompt, RequestError};

/// The text, reasoning and calls in a reply, and how it ended.
type Parsed = (Vec<Event>, FinishReason);

impl Codec {
    /// A function that reads the tokens of any reply to `conversation`, as a [`super::Reply`] would.
    /// A reply whose last token does not end a turn counts as cut short.
    pub fn reply_parser(
        &self,
        conversation: Conversation,
    ) -> Result<impl Fn(&[TokenId]) -> Parsed + use<>, RequestError> {
        let prompt = Prompt::Chat(conversation);
        let shape = self.prepare(&prompt, usize::MAX)?.shape;
        let starts_text = shape.starts_text(&prompt);
        let (tokenizer, ends) = (self.tokenizer().clone(), self.end_tokens().to_vec());
        Ok(move |tokens: &[TokenId]| {
            let (shape, stops) = (shape.clone(), Stops::new(&[]));
            let mut transcript =
                Transcript::new(tokenizer.clone(), shape, stops, ends.clone(), starts_text);
            let mut events: Vec<_> = tokens.iter().flat_map(|&id| transcript.push(id).0).collect();
            let is_whole = tokens.last().is_some_and(|last| ends.contains(last));
            let reason = if is_whole { FinishReason::EndOfTurn } else { FinishReason::MaxTokens };
            let (last, reason, _) = transcript.finish(reason);
            events.extend(last);
            (events, reason)
        })
    }
}
