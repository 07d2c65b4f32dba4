//! Hands requests to the engine.

use std::sync::Arc;

use volano_engine::Engine;

use crate::reply::{Stops, Transcript};
use crate::{Codec, Prompt, Reply, Request, RequestError};

/// A running model that reads and writes text. Clones share it.
#[derive(Clone)]
pub struct Chat {
    codec: Arc<Codec>,
    engine: Engine,
}

impl Chat {
    /// Joins the two halves of one model.
    pub fn new(codec: Codec, engine: Engine) -> Self {
        Self { codec: Arc::new(codec), engine }
    }

    /// Tokenizes a request on this thread, queues it, and returns without waiting for the model.
    pub fn submit(&self, request: &Request) -> Result<Reply, RequestError> {
        let stops = Stops::new(&request.stop)?;
        let prompt = self.codec.encode(&request.prompt)?;
        let mut end_tokens = self.codec.end_tokens().to_vec();
        // A tokenizer may list tokens that the model has no row for, and so never samples.
        end_tokens.retain(|&id| !request.ignore_eos && (id as usize) < self.engine.vocabulary());
        let starts_text = matches!(request.prompt, Prompt::Chat(_));
        let transcript =
            Transcript::new(self.codec.clone(), stops, end_tokens.clone(), starts_text);
        let prompt_tokens = prompt.len();
        let stream = self.engine.submit(volano_engine::Request {
            prompt,
            sampling: request.sampling.over(self.codec.sampling()),
            end_tokens,
            max_tokens: request.max_tokens,
            alternatives: request.top_logprobs,
            prompt_logprobs: request.prompt_logprobs,
            ..Default::default()
        })?;
        Ok(Reply::new(stream, transcript, prompt_tokens))
    }

    /// How many tokens [`Self::submit`] would give the model for `prompt`.
    pub fn count_tokens(&self, prompt: &Prompt) -> Result<usize, RequestError> {
        Ok(self.codec.encode(prompt)?.len())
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
