//! The reply that Chat Completions and Completions share: a list of choices, whole or in chunks.

use std::{mem::take, num::NonZeroUsize};

use serde_json::{Value, json};
use volano_chat::{Chat, Event, FinishReason, Message, Prompt, Request, Tokenizer};
use volano_program::{Token, TokenId};

use super::{Ending, fresh_id, unix_time};
use crate::exchange::{Dialect, Order, Tokens};
use crate::{Server, failure::Failure, field::Field, sse::Sse};

/// The most prompts times samples in one request.
const MAX_CHOICES: usize = 256;

pub type Batch<S> = (Request, Vec<(Prompt, S)>);

/// What one of the two APIs puts in a choice. A value of the type writes one choice.
pub trait Style: Clone + Send + 'static {
    const ID_PREFIX: &str;
    const WHOLE: &str;
    const CHUNK: &str;
    /// Whether `prompt_token_ids` goes in each choice, and not beside them.
    const PROMPT_IDS_IN_CHOICE: bool;

    /// The settings, and each prompt with the style of its choices.
    fn read(body: &Field<'_>, server: &Server) -> Result<Batch<Self>, Failure>;

    /// Learns what the prompt became, before anything is written.
    fn note_prompt(&mut self, _: &[TokenId]) {}

    /// The choice in a stream's first chunk.
    fn opening(&self) -> Value;

    /// The choice in a chunk for `event`, if that has one. The last event does.
    fn delta(&self, event: &Event) -> Option<Value>;

    fn whole(&self, message: &Message) -> Value;

    /// The `logprobs` of the next tokens, or null if they were not asked for.
    fn logprobs(&mut self, tokens: &[Token], tokenizer: &Tokenizer) -> Value;
}

pub struct Choices<S> {
    chat: Chat,
    id: String,
    created: u64,
    model: String,
    choices: Vec<Choice<S>>,
    samples: usize,
    prompt_tokens: usize,
    generated_tokens: usize,
    usage_at_end: bool,
    usage_throughout: bool,
}

struct Choice<S> {
    style: S,
    message: Message,
    ending: Ending,
    /// Known as soon as the reply has left the queue.
    cached_tokens: Option<usize>,
    /// Scored and sampled tokens that have not been reported yet.
    tokens: Vec<Token>,
    /// With `return_token_ids`, the sampled ones among them.
    token_ids: Option<Vec<TokenId>>,
    /// With `return_token_ids`, until they are reported.
    prompt_ids: Option<Tokens>,
}

impl<S: Style> Dialect for Choices<S> {
    fn read(body: &Field<'_>, model: &str, server: &Server) -> Result<(Order, Self), Failure> {
        let chat = server.chat()?;
        let samples = body.get("n").optional()?.map_or(1, NonZeroUsize::get);
        let returns_ids: bool = body.get("return_token_ids").or_default()?;
        let (settings, batch) = S::read(body, server)?;
        check_count(batch.len().saturating_mul(samples), chat)?;
        let (mut prompts, mut choices) = (Vec::new(), Vec::new());
        for (prompt, style) in batch {
            choices.extend((0..samples).map(|_| Choice {
                style: style.clone(),
                message: Message::default(),
                ending: Ending::default(),
                cached_tokens: None,
                tokens: Vec::new(),
                token_ids: returns_ids.then(Vec::new),
                prompt_ids: None,
            }));
            prompts.push(prompt);
        }
        let options = body.get("stream_options");
        let reply = Self {
            chat: chat.clone(),
            id: fresh_id(S::ID_PREFIX),
            created: unix_time(),
            model: model.to_owned(),
            choices,
            samples,
            prompt_tokens: 0,
            generated_tokens: 0,
            usage_at_end: options.get("include_usage").or_default()?,
            usage_throughout: options.get("continuous_usage_stats").or_default()?,
        };
        Ok((Order { settings, prompts, samples }, reply))
    }

    fn open(&mut self, prompts: &[Tokens], out: &mut Sse) {
        self.prompt_tokens = prompts.iter().map(|prompt| prompt.len()).sum();
        for (index, choice) in self.choices.iter_mut().enumerate() {
            let prompt = &prompts[index / self.samples];
            choice.style.note_prompt(prompt);
            choice.prompt_ids = choice.token_ids.is_some().then(|| prompt.clone());
        }
        for index in 0..self.choices.len() {
            out.data(|| self.chunk(index, self.choices[index].style.opening()));
        }
    }

    fn event(&mut self, index: usize, event: Event, out: &mut Sse) {
        let choice = &mut self.choices[index];
        choice.ending.absorb(&event);
        match event {
            Event::Prefill { done, .. } => _ = choice.cached_tokens.get_or_insert(done),
            Event::PromptLogprobs(tokens) => choice.tokens.extend(tokens),
            Event::Token(token) => {
                self.generated_tokens += 1;
                choice.token_ids.iter_mut().for_each(|ids| ids.push(token.id));
                choice.tokens.push(token);
            }
            _ if !out.is_streamed() => choice.message.absorb(&event),
            _ => {
                if let Some(delta) = choice.style.delta(&event) {
                    out.data(|| self.chunk(index, delta));
                }
            }
        }
    }

    fn heartbeat(&mut self, out: &mut Sse) {
        out.raw(&[": keep-alive\n\n"]);
    }

    fn close(&mut self, out: &mut Sse) {
        if self.usage_at_end {
            out.data(|| self.envelope(S::CHUNK, Vec::new(), true));
        }
        out.raw(&["data: [DONE]\n\n"]);
    }

    fn fail(&mut self, failure: &Failure, out: &mut Sse) {
        out.data(|| failure.openai());
    }

    fn whole(mut self) -> Value {
        let choices = (0..self.choices.len()).map(|index| {
            let Choice { style, message, .. } = &self.choices[index];
            self.complete(index, style.whole(message))
        });
        let choices = choices.collect();
        self.envelope(S::WHOLE, choices, true)
    }
}

/// More than the engine ever takes at once is a mistake, since trying again would not help.
pub fn check_count(choices: usize, chat: &Chat) -> Result<(), Failure> {
    let limit = MAX_CHOICES.min(chat.engine().most_requests());
    let problem = || format!("{choices} choices were asked for, but the limit is {limit}");
    if choices <= limit { Ok(()) } else { Err(Failure::BadRequest(problem())) }
}

impl<S: Style> Choices<S> {
    fn chunk(&mut self, index: usize, delta: Value) -> Value {
        let choice = self.complete(index, delta);
        self.envelope(S::CHUNK, vec![choice], self.usage_throughout)
    }

    /// Adds all that has not been reported of a choice to the style's `fields`.
    fn complete(&mut self, index: usize, mut fields: Value) -> Value {
        let choice = &mut self.choices[index];
        let tokenizer = self.chat.codec().tokenizer();
        fields["index"] = index.into();
        fields["logprobs"] = choice.style.logprobs(&take(&mut choice.tokens), tokenizer);
        fields["finish_reason"] = json!(choice.ending.reason().map(|reason| match reason {
            _ if choice.ending.is_cut_short() => "length",
            FinishReason::ToolCalls => "tool_calls",
            _ => "stop",
        }));
        if let Some(ids) = &mut choice.token_ids {
            fields["token_ids"] = take(ids).into();
        }
        if let Some(ids) = choice.prompt_ids.take_if(|_| S::PROMPT_IDS_IN_CHOICE) {
            fields["prompt_token_ids"] = ids[..].into();
        }
        fields
    }

    fn envelope(&mut self, object: &str, choices: Vec<Value>, with_usage: bool) -> Value {
        let mut reply =
            json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        reply["choices"] = choices.into();
        if let Some(ids) = self.choices[0].prompt_ids.take() {
            reply["prompt_token_ids"] = ids[..].into();
        }
        if with_usage {
            reply["usage"] = self.usage();
        }
        reply
    }

    fn usage(&self) -> Value {
        let endings = self.choices.iter().map(|choice| &choice.ending);
        // A prompt counts once, however many samples it has.
        let firsts = self.choices.iter().step_by(self.samples);
        let cached: usize = firsts.filter_map(|choice| choice.cached_tokens).sum();
        let reasoning: usize = endings.map(|ending| ending.count(|f| f.reasoning_tokens)).sum();
        json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        })
    }
}

/// How a token is shown. One that is only part of a character is spelt out as OpenAI does.
pub fn spelling(bytes: &[u8]) -> String {
    let escaped = || bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", escaped()), str::to_owned)
}
