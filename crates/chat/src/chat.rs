//! Hands requests to the engine.

use std::cell::Cell;
use std::iter::repeat_n;
use std::sync::{Arc, OnceLock};

use volano_engine::{Constraint, Engine};
use volano_program::TokenId;

use crate::budget::Budget;
use crate::codec::Prepared;
use crate::grammar::{Compiler, Rules};
use crate::reply::{Stops, Transcript};
use crate::shape::Shape;
use crate::{Codec, Prompt, Reply, Request, RequestError, ResponseFormat};

type Grammar = Box<dyn Constraint>;

/// A running model that reads and writes text. Clones share it.
#[derive(Clone)]
pub struct Chat {
    codec: Arc<Codec>,
    engine: Engine,
    /// Built for the first request that has a grammar.
    compiler: Arc<OnceLock<Result<Compiler, String>>>,
}

impl Chat {
    /// Joins the two halves of one model.
    pub fn new(codec: Codec, engine: Engine) -> Self {
        Self { codec: Arc::new(codec), engine, compiler: Arc::default() }
    }

    /// Tokenizes a request, checks its images and compiles its grammar on this thread, queues it,
    /// and returns without waiting for the model.
    pub fn submit(&self, request: &Request) -> Result<Reply, RequestError> {
        Ok(self.submit_samples(request, 1)?.remove(0))
    }

    /// Like [`Self::submit`], for `count` replies that share the work on the prompt and the
    /// grammar. If the request has a seed, each takes the next. If one is refused, none runs.
    pub fn submit_samples(
        &self,
        request: &Request,
        count: usize,
    ) -> Result<Vec<Reply>, RequestError> {
        let tokenizer = self.codec.tokenizer();
        request.check_stops()?;
        let (prepared, constraint) = self.prepare(request)?;
        let Prepared { tokens: mut prompt, images, shape } =
            prepared.within(self.engine.context())?;
        let end_tokens =
            if request.ignore_eos && !shape.constrained { Vec::new() } else { self.end_tokens() };
        let prompt_ids = Arc::<[TokenId]>::from(&*prompt);
        let order = volano_engine::Request {
            constraint,
            bans: shape.bans(tokenizer),
            boundaries: shape.message_ends(tokenizer, self.codec.end_tokens(), &prompt),
            fork: shape.first_reasoning(tokenizer, &prompt),
            images: match &self.codec.vision {
                Ok(vision) if !images.is_empty() => vision.hand_over(images, &mut prompt)?,
                _ => Vec::new(),
            },
            prompt,
            sampling: request.sampling.over(self.codec.sampling()),
            end_tokens: end_tokens.clone(),
            max_tokens: request.max_tokens,
            alternatives: request.top_logprobs,
            prompt_logprobs: request.prompt_logprobs,
        };
        let starts_text = shape.starts_text(&request.prompt);
        let samples = repeat_n((order, shape, end_tokens), count).zip(0..);
        let replies = samples.map(|((mut order, shape, end_tokens), sample)| {
            order.sampling.seed = order.sampling.seed.wrapping_add(sample);
            let stops = Stops::new(&request.stop);
            let transcript =
                Transcript::new(tokenizer.clone(), shape, stops, end_tokens, starts_text);
            Ok(Reply::new(self.engine.submit(order)?, transcript, prompt_ids.clone()))
        });
        replies.collect()
    }

    /// The grammar that [`Self::submit`] would give the engine for `request`, if it needs one.
    pub fn grammar(&self, request: &Request) -> Result<Option<Grammar>, RequestError> {
        Ok(self.prepare(request)?.1)
    }

    fn prepare(&self, request: &Request) -> Result<(Prepared, Option<Grammar>), RequestError> {
        let mut prepared = self.codec.prepare(&request.prompt, self.engine.context())?;
        let Prepared { tokens: prompt, shape, .. } = &mut prepared;
        let has_format = request.format != ResponseFormat::Text;
        // A grammar starts with the reply, and would not know of the text before it.
        if matches!(&request.prompt, Prompt::Chat(chat) if chat.continues)
            && (has_format || shape.must_call)
        {
            return Err(RequestError::ContinuedFormat);
        }
        shape.constrained |= has_format;
        let grammar =
            shape.constrained.then(|| self.compile(shape, &request.format)).transpose()?;
        // Any constraint makes each step wait for its mask, so a budget that cannot bind is left out.
        let room = self.engine.context().saturating_sub(prompt.len());
        let room = request.max_tokens.unwrap_or(room).min(room).saturating_sub(1);
        let budget = request.reasoning_budget.filter(|&tokens| tokens < room);
        match budget.and_then(|tokens| Budget::new(tokens, shape.reasoning, self.codec.tokenizer()))
        {
            Some(mut budget) => {
                budget.grammar = grammar;
                Ok((prepared, Some(Box::new(budget))))
            }
            None => Ok((prepared, grammar)),
        }
    }

    fn compile(&self, shape: &Shape, format: &ResponseFormat) -> Result<Grammar, RequestError> {
        let tokenizer = self.codec.tokenizer();
        let build = || Compiler::new(tokenizer, self.engine.vocabulary(), &self.end_tokens());
        let compiler = self.compiler.get_or_init(build).as_ref().map_err(|cause| {
            RequestError::Grammar { field: "a grammar".to_owned(), cause: cause.clone() }
        })?;
        Rules { tokenizer, compiler, shape, format, work: Cell::new(0) }.constraint()
    }

    /// A tokenizer may list tokens that the model has no row for, and so never samples.
    fn end_tokens(&self) -> Vec<TokenId> {
        let ids = self.codec.end_tokens().iter().copied();
        ids.filter(|&id| (id as usize) < self.engine.vocabulary()).collect()
    }

    /// The model's tokenizer, template and defaults.
    pub fn codec(&self) -> &Codec {
        &self.codec
    }

    /// The engine underneath, which takes token ids.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }
}
