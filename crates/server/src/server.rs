//! The server's life: loading, serving, and the two ways to stop.

use std::{future::pending, io, sync::Arc, time::Duration};

use socket2::SockRef;
use tokio::{net::TcpListener, sync::SetOnce, time::sleep};
use volano_chat::Chat;
use volano_engine::{EngineError, Health, RequestError};

use crate::{
    Access, ImageSources, connection, failure::Failure, intake::Intake, metrics::Metrics, routes,
};

/// How long clients are told that the engine has failed, before the server stops.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// Connections that may wait to be accepted. With the usual 128, some clients of a burst would have
/// to try again a second later.
const BACKLOG: i32 = 4096;

/// How a [`Server`] presents itself.
#[derive(Clone, Debug)]
pub struct Settings {
    /// What the model is called. A request may ask for any name, and gets this model.
    pub name: String,
    /// More names to list it under.
    pub aliases: Vec<String>,
    /// Who may use it.
    pub access: Access,
    /// What it may fetch or open for a request.
    pub images: ImageSources,
    /// The longest silence on a stream.
    pub heartbeat: Duration,
    /// How long a client may keep the server waiting: for a request's head, for more of its body,
    /// or to read more of a reply.
    pub patience: Duration,
}

impl Settings {
    /// The defaults for a model called `name`.
    pub fn new(name: impl Into<String>) -> Self {
        let (aliases, access, images) = Default::default();
        // Longer than the minute for which proxies keep an idle connection, so that they close it.
        let (heartbeat, patience) = (Duration::from_secs(10), Duration::from_secs(75));
        Self { name: name.into(), aliases, access, images, heartbeat, patience }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        [&self.name].into_iter().chain(&self.aliases)
    }

    /// A reply never claims a name that the model was not given.
    pub(crate) fn name_for(&self, asked: &str) -> &str {
        self.names().find(|name| *name == asked).unwrap_or(&self.name)
    }
}

/// Why a server stopped without being asked to.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum ServeError {
    #[error("cannot accept connections: {0}")]
    Listen(#[from] io::Error),
    #[error(transparent)]
    Engine(#[from] EngineError),
}

/// Serves one model, and answers 503 until it has been given one. Clones share it.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    settings: Settings,
    chat: SetOnce<Chat>,
    metrics: Metrics,
    intake: Intake,
}

impl Server {
    /// A server whose model is still loading.
    pub fn new(settings: Settings) -> Self {
        let (metrics, intake) = (Metrics::new(&settings.name), Intake::new(settings.patience));
        Self(Arc::new(Shared { settings, chat: SetOnce::new(), metrics, intake }))
    }

    /// Gives the server its model, before or while it runs. It keeps the first that it is given.
    pub fn provide(&self, model: impl Into<Chat>) {
        let _ = self.0.chat.set(model.into());
    }

    /// Serves on a tokio runtime. After `shutdown` it takes no new connections, and returns once
    /// the requests that it has are answered.
    pub async fn run(
        &self,
        listener: TcpListener,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> Result<(), ServeError> {
        SockRef::from(&listener).listen(BACKLOG)?;
        let router = routes::router(self, listener.local_addr()?.ip());
        tokio::select! {
            () = connection::serve(listener, router, self.0.settings.patience, shutdown) => {}
            () = self.engine_has_failed() => {}
        }
        self.engine_failure().map_or(Ok(()), |failure| Err(failure.into()))
    }

    async fn engine_has_failed(&self) {
        self.0.chat.wait().await.engine().stopped().await;
        match self.engine_failure() {
            Some(_) => sleep(LAST_WORDS).await,
            None => pending().await,
        }
    }

    fn engine_failure(&self) -> Option<EngineError> {
        let Health::Failed(failure) = self.0.chat.get()?.engine().health() else { return None };
        Some(failure)
    }

    /// The model, if it is able to generate.
    pub(crate) fn chat(&self) -> Result<&Chat, Failure> {
        let chat = self.0.chat.get().ok_or(Failure::Loading)?;
        match chat.engine().health() {
            Health::Serving => Ok(chat),
            Health::Draining => Err(Failure::Down(RequestError::Draining.to_string())),
            Health::Failed(cause) => Err(Failure::Down(cause.to_string())),
        }
    }

    /// The text of `/metrics`.
    pub(crate) fn scrape(&self) -> String {
        let engine = self.0.chat.get().map(|chat| chat.engine().statistics());
        self.0.metrics.encode(engine.unwrap_or_default())
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub(crate) fn intake(&self) -> &Intake {
        &self.0.intake
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }
}
