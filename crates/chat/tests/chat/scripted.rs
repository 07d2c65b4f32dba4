//! A model that follows a script, behind the real engine.

use std::sync::{Arc, Mutex};

use volano_chat::{Chat, Codec, Reply, Request, RequestError};
use volano_checkpoint::Text;
use volano_engine::{Engine, Scheduler};
use volano_program::host::{HostBackend, Span};
use volano_program::{Capacity, PAGE_TOKENS, TokenId};
use volano_suite::{Decoder, Puppet};

/// The model's favourite token at each position of a sequence, where it has one.
type Favourites = Arc<Mutex<Vec<Option<TokenId>>>>;

pub struct Scripted {
    pub chat: Chat,
    favourites: Favourites,
}

impl Scripted {
    pub fn new(text: &Text, vocabulary: usize, context: usize) -> Self {
        Self::windowed(text, vocabulary, context, None)
    }

    /// With a window, the cache can resume only where the request said that it might have to.
    pub fn windowed(text: &Text, vocabulary: usize, context: usize, window: Option<usize>) -> Self {
        let program = Decoder { vocabulary, window, ..Decoder::default() }.program();
        let pages = 4 * context.div_ceil(PAGE_TOKENS);
        let capacity = Capacity {
            slots: 1,
            pages,
            window_pages: if window.is_some() { pages } else { 0 },
            snapshots: if window.is_some() { 16 } else { 0 },
            context,
            prompt_tokens: context,
            outputs: 1,
            queued_steps: 2,
            experts: None,
        };
        let favourites = Favourites::default();
        let wanted = favourites.clone();
        let script = Puppet(move |spans: &[Span<'_>]| {
            let next = spans[0].position + spans[0].tokens.len();
            let favourite = wanted.lock().unwrap().get(next).copied().flatten();
            let logit = |id| if Some(id) == favourite { 100.0 } else { 0.0 };
            Ok((0..vocabulary as TokenId).map(logit).collect())
        });
        let backend = Box::new(HostBackend::new(script, &program, &capacity));
        let engine = Engine::spawn(Scheduler::new(backend, &program, &capacity)).unwrap();
        Self { chat: Chat::new(Codec::new(text).unwrap(), engine), favourites }
    }

    /// Submits `request`, to which the model would like to reply with `script`.
    pub fn submit(&self, request: &Request, script: &[TokenId]) -> Result<Reply, RequestError> {
        let mut favourites = vec![None; self.chat.codec().encode(&request.prompt)?.len()];
        favourites.extend(script.iter().copied().map(Some));
        *self.favourites.lock().unwrap() = favourites;
        self.chat.submit(request)
    }
}
