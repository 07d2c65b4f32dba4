//! One request from its body to the end of its reply, in any dialect, streamed or whole.
//!
//! The connection owns the [`Exchange`], which owns the replies. So a client that leaves drops
//! them, and that cancels their work.

use std::{convert::Infallible, sync::Arc};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};
use tracing::Span;
use volano_chat::{Chat, Conversation, Event, Finish, Prompt, Reply, Request};
use volano_engine::EngineError;
use volano_program::TokenId;

use crate::{Server, body, failure::Failure, field::Field, sse::Sse};

/// Events that are ready together go out in one write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;

pub type Tokens = Arc<[TokenId]>;

/// An API. A value of the type writes the reply to one request.
pub trait Dialect: Sized + Send + 'static {
    /// Reads a request's body. `model` is the name to answer under.
    fn read(body: &Field<'_>, model: &str, server: &Server) -> Result<(Order, Self), Failure>;

    /// Whether a client that streams looks for this refusal in the stream, not in the status.
    fn streams_refusal(_: &Failure) -> bool {
        false
    }

    /// Starts the reply, before the model has read the order's prompts. A refusal has none.
    fn open(&mut self, prompts: &[Tokens], out: &mut Sse);

    /// Takes the next event of one of the order's replies.
    fn event(&mut self, choice: usize, event: Event, out: &mut Sse);

    /// Shows that a silent stream is alive, in a form that this dialect's clients count.
    fn heartbeat(&mut self, out: &mut Sse);

    /// Ends a stream whose replies have all finished.
    fn close(&mut self, out: &mut Sse);

    /// Ends a stream that cannot go on.
    fn fail(&mut self, failure: &Failure, out: &mut Sse);

    /// The reply for a client that does not stream.
    fn whole(self) -> Value;
}

/// The work that a body asks for: `samples` replies to each prompt, numbered in that order.
pub struct Order {
    /// All of each request but its prompt.
    pub settings: Request,
    pub prompts: Vec<Prompt>,
    pub samples: usize,
}

impl Order {
    pub fn single(conversation: Conversation, settings: Request) -> Self {
        Self { settings, prompts: vec![Prompt::Chat(conversation)], samples: 1 }
    }

    /// Returns the replies and the prompts' tokens. If one request is refused, none runs.
    fn submit(self, chat: &Chat) -> Result<(Vec<Reply>, Vec<Tokens>), Failure> {
        let (mut request, mut replies) = (self.settings, Vec::new());
        for prompt in self.prompts {
            request.prompt = prompt;
            replies.extend(chat.submit_samples(&request, self.samples)?);
        }
        let prompts = replies.iter().step_by(self.samples).map(Reply::prompt).cloned().collect();
        Ok((replies, prompts))
    }
}

pub async fn generate<D: Dialect>(server: Server, body: Body) -> Result<Response, Failure> {
    let mut exchange = with_body(server, body, Exchange::<D>::start).await?;
    if exchange.out.is_streamed() {
        let headers = [
            (header::CONTENT_TYPE.as_str(), "text/event-stream"),
            (header::CACHE_CONTROL.as_str(), "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        let writes = stream::unfold(exchange, async |mut exchange| {
            Some((Ok::<_, Infallible>(exchange.next_write().await?), exchange))
        });
        return Ok((headers, Body::from_stream(writes)).into_response());
    }
    while exchange.events.is_some() {
        let event = exchange.next_event().await;
        exchange.absorb(event)?;
    }
    off_the_workers(move || Ok(body::respond(&exchange.dialect.whole()))).await
}

/// Reads a body and does `work` on it. Parsing, templates, tokenizing and compiling grammars can
/// take seconds, so they hold up neither the streams nor the engine.
pub async fn with_body<T: Send + 'static>(
    server: Server,
    body: Body,
    work: impl FnOnce(&Server, &Field<'_>) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let (bytes, share) = server.intake().receive(body).await?;
    off_the_workers(move || {
        // The work goes on if its client leaves, so the share has to stay with it.
        let _share = share;
        work(&server, &Field::root(&body::parse(bytes)?))
    })
    .await
}

async fn off_the_workers<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let span = Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await.map_err(|_| Failure::Panicked)?
}

/// An event, and which of the order's replies it is from.
type Numbered = (usize, Result<Event, EngineError>);

struct Exchange<D> {
    server: Server,
    span: Span,
    dialect: D,
    /// `None` once the reply has ended.
    events: Option<SelectAll<BoxStream<'static, Numbered>>>,
    out: Sse,
}

impl<D: Dialect> Exchange<D> {
    fn start(server: &Server, body: &Field<'_>) -> Result<Self, Failure> {
        let chat = server.chat()?;
        let model = server.settings().name_for(body.get("model").or_default()?);
        let out = Sse::new(body.get("stream").or_default()?);
        let (order, dialect) = D::read(body, model, server)?;
        let (server, span) = (server.clone(), Span::current());
        let mut exchange = Self { server, span, dialect, events: None, out };
        match order.submit(chat) {
            Ok((replies, prompts)) => {
                exchange.dialect.open(&prompts, &mut exchange.out);
                exchange.events = Some(replies.into_iter().enumerate().map(numbered).collect());
            }
            Err(refusal) if exchange.out.is_streamed() && D::streams_refusal(&refusal) => {
                exchange.dialect.open(&[], &mut exchange.out);
                exchange.fail(&refusal);
            }
            Err(refusal) => return Err(refusal),
        }
        Ok(exchange)
    }

    /// The stream's next bytes, or `None` at its end.
    async fn next_write(&mut self) -> Option<Vec<u8>> {
        let due = Instant::now() + self.server.settings().heartbeat;
        while self.events.is_some() && self.out.unsent() < WRITE_BYTES {
            let event = match self.out.unsent() {
                0 => timeout_at(due, self.next_event()).await.ok(),
                _ => self.next_event().now_or_never(),
            };
            match event.map(|event| self.absorb(event)) {
                Some(Ok(())) => {}
                Some(Err(failure)) => self.fail(&failure),
                None if self.out.unsent() == 0 => self.dialect.heartbeat(&mut self.out),
                None => break,
            }
        }
        Some(self.out.take()).filter(|bytes| !bytes.is_empty())
    }

    async fn next_event(&mut self) -> Option<Numbered> {
        self.events.as_mut()?.next().await
    }

    fn absorb(&mut self, event: Option<Numbered>) -> Result<(), Failure> {
        let Some((choice, event)) = event else {
            self.events = None;
            self.dialect.close(&mut self.out);
            return Ok(());
        };
        let event = event?;
        if let Event::Finished(finish) = &event {
            self.server.metrics().record(finish);
            self.span.in_scope(|| log(finish));
        }
        self.dialect.event(choice, event, &mut self.out);
        Ok(())
    }

    fn fail(&mut self, failure: &Failure) {
        self.span.in_scope(|| failure.log());
        self.events = None;
        self.dialect.fail(failure, &mut self.out);
    }
}

fn numbered((choice, reply): (usize, Reply)) -> BoxStream<'static, Numbered> {
    reply.into_stream().map(move |event| (choice, event)).boxed()
}

fn log(finish: &Finish) {
    tracing::info!(
        prompt = finish.prompt_tokens,
        cached = finish.cached_tokens,
        generated = finish.generated_tokens,
        first_token_ms = finish.first_token_time.as_millis() as u64,
        decode_ms = finish.decode_time.as_millis() as u64,
        "answered",
    );
}
