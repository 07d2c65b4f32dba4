//! OpenAI's Completions: text or token ids, continued without a template.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use volano_chat::{Chat, Event, Message, Prompt, Request, Tokenizer};
use volano_program::{Token, TokenId};

use super::choices::{Batch, Style, check_count, spelling};
use super::options;
use crate::{Server, failure::Failure, field::Field, tokens};

/// As the API defines it.
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Clone)]
pub struct TextStyle {
    /// The prompt if it is echoed, and otherwise empty.
    echo: Arc<str>,
    logprobs: bool,
    scores_prompt: bool,
    /// An echoed prompt's first token, which has no score, until it is reported.
    unscored: Option<TokenId>,
    /// The bytes and the characters of the text that the reported tokens cover.
    covered: (usize, usize),
}

impl Style for TextStyle {
    const ID_PREFIX: &str = "cmpl-";
    const WHOLE: &str = "text_completion";
    const CHUNK: &str = "text_completion";
    const PROMPT_IDS_IN_CHOICE: bool = true;

    fn read(body: &Field<'_>, server: &Server) -> Result<Batch<Self>, Failure> {
        let chat = server.chat()?;
        body.forbid(&["suffix"], "")?;
        let best_of = body.get("best_of");
        if best_of.optional::<usize>()? > body.get("n").optional()?.or(Some(1)) {
            return Err(best_of.invalid("is not supported; ask for `n` choices with `logprobs`"));
        }
        let echoes: bool = body.get("echo").or_default()?;
        let logprobs: Option<usize> = body.get("logprobs").optional()?;
        let mut settings = Request {
            top_logprobs: logprobs.unwrap_or(0),
            prompt_logprobs: echoes && logprobs.is_some(),
            ..options::request(body, &body.get("response_format"))?
        };
        if !body.get("max_tokens").is_given() {
            settings.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        }
        let read = |prompt| {
            let echo = match &prompt {
                Prompt::Raw(text) if echoes => text.as_str().into(),
                // A longer one is about to be refused.
                Prompt::Tokens(ids) if echoes && ids.len() <= chat.engine().context() => {
                    tokens::decode(ids, chat)?.into()
                }
                _ => Arc::default(),
            };
            let (logprobs, scores_prompt) = (logprobs.is_some(), settings.prompt_logprobs);
            Ok((prompt, Self { echo, logprobs, scores_prompt, unscored: None, covered: (0, 0) }))
        };
        let batch = prompts(&body.get("prompt"), chat)?.into_iter().map(read);
        let batch = batch.collect::<Result<_, Failure>>()?;
        Ok((settings, batch))
    }

    fn note_prompt(&mut self, prompt: &[TokenId]) {
        self.unscored = prompt.first().copied().filter(|_| self.scores_prompt);
    }

    fn opening(&self) -> Value {
        json!({"text": &*self.echo})
    }

    fn delta(&self, event: &Event) -> Option<Value> {
        match event {
            Event::Text(text) => Some(json!({"text": text})),
            Event::Finished(_) => Some(json!({"text": ""})),
            _ => None,
        }
    }

    fn whole(&self, message: &Message) -> Value {
        json!({"text": format!("{}{}", self.echo, message.content)})
    }

    fn logprobs(&mut self, tokens: &[Token], tokenizer: &Tokenizer) -> Value {
        if !self.logprobs {
            return Value::Null;
        }
        let spelt = |id| spelling(&tokenizer.bytes(id));
        let first = self.unscored.take().map(|id| (id, None));
        let (mut texts, mut offsets, mut scores, mut tops) = (vec![], vec![], vec![], vec![]);
        for (id, token) in first.into_iter().chain(tokens.iter().map(|t| (t.id, Some(t)))) {
            texts.push(spelt(id));
            offsets.push(self.advance(id, tokenizer));
            scores.push(token.map(|token| token.logprob));
            tops.push(token.map(|token| {
                let mut top = Map::new();
                // Of tokens that are spelt alike, the likeliest stays.
                for &(id, logprob) in token.alternatives.iter().chain([&(id, token.logprob)]) {
                    top.entry(spelt(id)).or_insert(logprob.into());
                }
                top
            }));
        }
        json!({
            "tokens": texts, "text_offset": offsets, "token_logprobs": scores, "top_logprobs": tops,
        })
    }
}

impl TextStyle {
    /// Moves past a token, and returns the character of the choice's text at which it starts.
    fn advance(&mut self, id: TokenId, tokenizer: &Tokenizer) -> usize {
        let (bytes, characters) = self.covered;
        let echoed = self.echo.as_bytes().get(bytes..).unwrap_or_default();
        let token = tokenizer.bytes(id);
        // The text lacks what the tokenizer added, such as BOS or a space before the first word.
        let shown = match &token[..] {
            whole if echoed.starts_with(whole) => whole,
            _ if tokenizer.is_special(id) => &[],
            [b' ', word @ ..] if !echoed.is_empty() => word,
            whole => whole,
        };
        let starts = shown.iter().filter(|byte| !matches!(byte, 0x80..0xc0)).count();
        self.covered = (bytes + shown.len(), characters + starts);
        characters
    }
}

/// One prompt or a list of them, each a string or a list of token ids.
fn prompts(field: &Field<'_>, chat: &Chat) -> Result<Vec<Prompt>, Failure> {
    let prompt = |field: &Field<'_>| match field.as_text() {
        Some(text) => Ok(Prompt::Raw(text.to_owned())),
        None => field.required().map(Prompt::Tokens),
    };
    match field.value()?.as_array() {
        Some(batch) if batch.first().is_some_and(|first| !first.is_number()) => {
            check_count(batch.len(), chat)?;
            field.items()?.map(|item| prompt(&item)).collect()
        }
        _ => Ok(vec![prompt(field)?]),
    }
}
