//! What comes back for a request.

mod replay;
mod stops;
mod transcript;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use volano_engine::{self as engine, EngineError, Stream};
use volano_program::{Token, TokenId};

use crate::Message;
pub(crate) use stops::Stops;
pub(crate) use transcript::Transcript;

/// Something that happened to a request.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The model has read more of the prompt.
    Prefill {
        /// Tokens read. The first such event counts only those from the prefix cache.
        done: usize,
        /// Tokens in the prompt.
        total: usize,
    },
    /// The next tokens of the prompt, scored. The prompt's first token has no score.
    PromptLogprobs(Vec<Token>),
    /// The next token of the reply with its log probability, ahead of any text that it adds.
    Token(Token),
    /// More of the model's reasoning, never empty.
    Reasoning(String),
    /// More of the reply, never empty. It leaves out special tokens and stop strings.
    Text(String),
    /// The model has begun a tool call. No other text comes until the call is over.
    CallStart {
        /// How many calls came before it in this reply.
        index: usize,
        /// A fresh id: nine letters and digits, which every template takes.
        id: String,
        /// The whole name of the tool.
        name: String,
    },
    /// More of a call's arguments, never empty. Together the pieces are a JSON object.
    CallArguments {
        /// The call.
        index: usize,
        /// The next piece.
        json: String,
    },
    /// A call is complete. One that the reply's end cuts short never has this event.
    CallEnd {
        /// The call.
        index: usize,
    },
    /// The reply is over, and nothing follows.
    Finished(Finish),
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The model ended its turn.
    EndOfTurn,
    /// It ended its turn after complete tool calls, and awaits their results.
    ToolCalls,
    /// It wrote this stop string.
    Stop(String),
    /// It was cut short at the request's `max_tokens`.
    MaxTokens,
    /// It was cut short because the context has no room for more.
    ContextFull,
    /// The model broke off a tool call, which so has no [`Event::CallEnd`].
    BrokenCall,
}

/// How a reply ended, and what it took.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finish {
    /// Why it ended.
    pub reason: FinishReason,
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// Tokens in the reply, with those that ended it.
    pub generated_tokens: usize,
    /// Those of `prompt_tokens` that came from the prefix cache.
    pub cached_tokens: usize,
    /// Those of `generated_tokens` that were reasoning, with its tags.
    pub reasoning_tokens: usize,
    /// What speculation did for it.
    pub drafts: engine::Drafts,
    /// From submission to the reply's first token.
    pub first_token_time: Duration,
    /// From the reply's first token to its last.
    pub decode_time: Duration,
}

/// A request's events, which end with [`Event::Finished`] or an error. Dropping it cancels the
/// request. As an iterator, it blocks.
pub struct Reply {
    /// `None` once the last event is in `ready`.
    stream: Option<Stream>,
    transcript: Transcript,
    ready: VecDeque<Result<Event, EngineError>>,
    prompt: Arc<[TokenId]>,
    cached_tokens: usize,
    generated_tokens: usize,
    /// The engine times the replies that it ends. These time those that a stop string ends.
    submitted: Instant,
    first_token: Option<Instant>,
}

impl Reply {
    pub(crate) fn new(stream: Stream, transcript: Transcript, prompt: Arc<[TokenId]>) -> Self {
        Self {
            stream: Some(stream),
            transcript,
            ready: VecDeque::new(),
            prompt,
            cached_tokens: 0,
            generated_tokens: 0,
            submitted: Instant::now(),
            first_token: None,
        }
    }

    /// The tokens that the model reads.
    pub fn prompt(&self) -> &Arc<[TokenId]> {
        &self.prompt
    }

    /// How many those are.
    pub fn prompt_tokens(&self) -> usize {
        self.prompt.len()
    }

    /// Waits for the rest of the reply, and gives its text and how it ended.
    pub fn wait(self) -> Result<(String, Finish), EngineError> {
        self.wait_for_message().map(|(message, finish)| (message.content, finish))
    }

    /// Like [`Self::wait`], with the reasoning and calls too.
    pub fn wait_for_message(self) -> Result<(Message, Finish), EngineError> {
        let mut message = Message::assistant("");
        for event in self {
            match event? {
                Event::Finished(finish) => return Ok((message, finish)),
                event => message.absorb(&event),
            }
        }
        Err(EngineError::Stopped)
    }

    /// Like [`Self::wait_for_message`], without blocking a thread.
    pub async fn message_async(mut self) -> Result<(Message, Finish), EngineError> {
        let mut message = Message::assistant("");
        while let Some(event) = self.next_async().await {
            match event? {
                Event::Finished(finish) => return Ok((message, finish)),
                event => message.absorb(&event),
            }
        }
        Err(EngineError::Stopped)
    }

    /// Awaits the next event, on any runtime. If the future is dropped, no event is lost.
    pub async fn next_async(&mut self) -> Option<Result<Event, EngineError>> {
        if self.ready.is_empty() {
            let event = self.stream.as_mut()?.next_async().await?;
            self.absorb(event);
        }
        self.ready.pop_front()
    }

    /// Its events as a `Stream` of the `futures` crates, on any runtime.
    pub fn into_stream(
        self,
    ) -> impl futures_util::Stream<Item = Result<Event, EngineError>> + Send + Unpin {
        let next = |mut reply: Self| async move { Some((reply.next_async().await?, reply)) };
        Box::pin(futures_util::stream::unfold(self, next))
    }

    /// The next event if one comes within `timeout`. `None` also follows the last event.
    pub fn next_within(&mut self, timeout: Duration) -> Option<Result<Event, EngineError>> {
        self.next_by(|stream| stream.next_within(timeout))
    }

    fn next_by(
        &mut self,
        receive: impl FnOnce(&mut Stream) -> Option<Result<engine::Event, EngineError>>,
    ) -> Option<Result<Event, EngineError>> {
        if self.ready.is_empty() {
            let event = receive(self.stream.as_mut()?)?;
            self.absorb(event);
        }
        self.ready.pop_front()
    }

    /// Queues at least one event for each of the engine's.
    fn absorb(&mut self, event: Result<engine::Event, EngineError>) {
        match event {
            Ok(engine::Event::Started { cached_tokens }) => {
                self.cached_tokens = cached_tokens;
                self.emit(Event::Prefill { done: cached_tokens, total: self.prompt.len() });
            }
            Ok(engine::Event::Prefill { done, total }) => self.emit(Event::Prefill { done, total }),
            Ok(engine::Event::PromptLogprobs(tokens)) => self.emit(Event::PromptLogprobs(tokens)),
            Ok(engine::Event::Token(token)) => self.add(token),
            Ok(engine::Event::Finished(finish)) => {
                let reason = match finish.reason {
                    engine::FinishReason::EndToken => FinishReason::EndOfTurn,
                    engine::FinishReason::MaxTokens => FinishReason::MaxTokens,
                    engine::FinishReason::ContextFull => FinishReason::ContextFull,
                };
                self.end(reason, finish.queue_time + finish.prefill_time, finish.decode_time);
            }
            Err(error) => self.ready.push_back(Err(error)),
        }
    }

    fn add(&mut self, token: Token) {
        let first_token = *self.first_token.get_or_insert_with(Instant::now);
        self.generated_tokens += 1;
        let (events, stopped) = self.transcript.push(token.id);
        self.emit(Event::Token(token));
        self.ready.extend(events.into_iter().map(Ok));
        if let Some(reason) = stopped {
            self.end(reason, first_token - self.submitted, first_token.elapsed());
        }
    }

    fn end(&mut self, reason: FinishReason, first_token_time: Duration, decode_time: Duration) {
        let drafts = self.stream.take().map(|stream| stream.drafts()).unwrap_or_default();
        let (events, reason, reasoning_tokens) = self.transcript.finish(reason);
        self.ready.extend(events.into_iter().map(Ok));
        self.emit(Event::Finished(Finish {
            reason,
            prompt_tokens: self.prompt.len(),
            generated_tokens: self.generated_tokens,
            cached_tokens: self.cached_tokens,
            reasoning_tokens,
            drafts,
            first_token_time,
            decode_time,
        }));
    }

    fn emit(&mut self, event: Event) {
        self.ready.push_back(Ok(event));
    }
}

impl Iterator for Reply {
    type Item = Result<Event, EngineError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_by(Stream::next)
    }
}
