//! An accepted request: all of it that outlives a pre-emption, and the events that it sends.

use std::{ops::Range, time::Instant};

use flume::Sender;
use volano_program::{Sequence, Token};

use crate::stream::Item;
use crate::{EngineError, Event, Finish, FinishReason, Request, RequestError, Stream};

/// What a request is checked against.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub context: usize,
    pub vocabulary: usize,
}

pub(crate) struct Job {
    /// Always ready to be admitted: its reply grows and its budget shrinks with each token.
    pub sequence: Sequence,
    /// The prompt's positions that have yet to be scored.
    pub unscored: Range<usize>,
    pub preemptions: usize,
    /// What it means when the budget runs out.
    limit: FinishReason,
    /// The prompt tokens that have been reported as read.
    prefilled: usize,
    /// `None` once the last event is sent.
    events: Option<Sender<Item>>,
    submitted_at: Instant,
    admitted_at: Option<Instant>,
    prefilled_at: Option<Instant>,
}

impl Job {
    pub fn new(request: Request, bounds: Bounds) -> Result<(Self, Stream), RequestError> {
        let Request { prompt, sampling, bans, end_tokens, alternatives, .. } = request;
        let (tokens, Bounds { context, vocabulary }) = (prompt.len(), bounds);
        if tokens == 0 {
            return Err(RequestError::EmptyPrompt);
        }
        let room =
            context.checked_sub(tokens).ok_or(RequestError::PromptTooLong { tokens, context })?;
        let (budget, limit) = match request.max_tokens {
            Some(asked) if asked <= room => (asked, FinishReason::MaxTokens),
            _ => (room, FinishReason::ContextFull),
        };
        let (reply, budget) = (Vec::new(), budget as u32);
        let sequence = Sequence { sampling, prompt, reply, bans, end_tokens, budget, alternatives };
        sequence.validate(vocabulary)?;

        let (sender, receiver) = flume::unbounded();
        let job = Self {
            sequence,
            unscored: 0..if request.prompt_logprobs { tokens - 1 } else { 0 },
            preemptions: 0,
            limit,
            prefilled: 0,
            events: Some(sender),
            submitted_at: Instant::now(),
            admitted_at: None,
            prefilled_at: None,
        };
        Ok((job, Stream::new(receiver)))
    }

    /// The tokens that the host knows: the prompt and the reply so far.
    pub fn known(&self) -> usize {
        self.sequence.prompt.len() + self.sequence.reply.len()
    }

    /// The most positions that it will ever compute. A reply's last token is not fed back.
    pub fn most_positions(&self) -> usize {
        self.known() + (self.sequence.budget as usize).saturating_sub(1)
    }

    /// Whether it has finished, failed or lost its listener.
    pub fn is_over(&self) -> bool {
        self.events.as_ref().is_none_or(Sender::is_disconnected)
    }

    pub fn admitted(&mut self) {
        self.admitted_at.get_or_insert_with(Instant::now);
    }

    pub fn scored(&mut self, tokens: Vec<Token>) {
        self.unscored.start += tokens.len();
        self.send(Ok(Event::PromptLogprobs(tokens)));
    }

    /// Notes that the model has read the given tokens before `position`.
    pub fn reached(&mut self, position: usize) {
        let total = self.sequence.prompt.len();
        let done = position.min(total);
        if done <= self.prefilled {
            return;
        }
        self.prefilled = done;
        self.send(Ok(Event::Prefill { done, total }));
        if done == total {
            self.prefilled_at = Some(Instant::now());
            if self.sequence.budget == 0 {
                self.finish(self.limit);
            }
        }
    }

    /// Adds a token to the reply, and ends it by the rule that sets the slot's done flag.
    pub fn sampled(&mut self, token: Token) {
        let is_end = self.sequence.end_tokens.contains(&token.id);
        self.sequence.reply.push(token.id);
        self.sequence.budget = self.sequence.budget.saturating_sub(1);
        self.send(Ok(Event::Token(token)));
        if is_end {
            self.finish(FinishReason::EndToken);
        } else if self.sequence.budget == 0 {
            self.finish(self.limit);
        }
    }

    pub fn fail(&mut self, error: EngineError) {
        self.send(Err(error));
        self.events = None;
    }

    fn finish(&mut self, reason: FinishReason) {
        let now = Instant::now();
        let (admitted, prefilled) =
            (self.admitted_at.unwrap_or(now), self.prefilled_at.unwrap_or(now));
        self.send(Ok(Event::Finished(Finish {
            reason,
            prompt_tokens: self.sequence.prompt.len(),
            generated_tokens: self.sequence.reply.len(),
            preemptions: self.preemptions,
            queue_time: admitted - self.submitted_at,
            prefill_time: prefilled - admitted,
            decode_time: now - prefilled,
        })));
        self.events = None;
    }

    fn send(&self, item: Item) {
        // A listener that has gone shows in `is_over`.
        let _ = self.events.as_ref().map(|events| events.send(item));
    }
}
