//! `volano serve`: its flags, and the process around the server.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    sync::atomic::{AtomicBool, Ordering},
    thread::available_parallelism,
    time::Duration,
};

use clap::builder::NonEmptyStringValueParser;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use tokio::{net::TcpListener, runtime, time::sleep};
use volano::server::{Access, ImageSources, Server, Settings};
use volano::{Builder, Error, ImageError};

use crate::{Failure, loading::Loading};

/// These only move bytes. More would take cores from a model on the CPU.
const WORKERS: usize = 2;
/// Threads that prepare requests, beyond one a core, so that a quick one seldom waits for slow ones.
const SPARE_THREADS: usize = 16;
/// How long a signal may go unnoticed.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    loading: Loading,
    /// The address to listen on. 0.0.0.0 lets other machines in
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on. 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// What to call the model [default: MODEL]. May be repeated
    #[arg(long)]
    name: Vec<String>,
    /// Requests that may wait while the batch is full. More are answered with 429 [default: 1024]
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    /// Require this key on every route but /health and the chat page
    #[arg(long, value_name = "KEY", env = "VOLANO_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new(), help_heading = ACCESS)]
    api_key: Option<String>,
    /// Accept requests for this host name, or for any with '*'. May be repeated
    #[arg(long, value_name = "NAME", help_heading = ACCESS)]
    allow_host: Vec<String>,
    /// Accept requests from web pages of this origin, or of any with '*'. May be repeated
    #[arg(long, value_name = "URL", help_heading = ACCESS)]
    allow_origin: Vec<String>,
    /// Fetch images from this host, or from any public one with '*'. May be repeated
    #[arg(long, value_name = "NAME[:PORT]", help_heading = ACCESS)]
    image_host: Vec<String>,
    /// Open the images that file: URLs name under this folder. May be repeated
    #[arg(long, value_name = "FOLDER", help_heading = ACCESS)]
    #[arg(value_parser = |folder: &str| Path::new(folder).canonicalize())]
    image_folder: Vec<PathBuf>,
}

const ACCESS: &str = "Access";

impl Serve {
    pub fn execute(self) -> Result<(), Failure> {
        let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
        // A log that nobody reads any more is no reason to stop serving.
        log.log_internal_errors(false).init();
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(WORKERS)
            .max_blocking_threads(available_parallelism().map_or(1, usize::from) + SPARE_THREADS)
            .enable_all()
            .build()
            .map_err(Error::Thread)?;
        let outcome = runtime.block_on(self.serve());
        runtime.shutdown_background();
        outcome
    }

    async fn serve(self) -> Result<(), Failure> {
        let shutdown = asked_to_stop().map_err(Error::Thread)?;
        // First, so that nobody waits for a load to learn that the port is taken.
        let refused = |cause| Failure::Listen { host: self.host.clone(), port: self.port, cause };
        let listener = TcpListener::bind((&*self.host, self.port)).await.map_err(refused)?;
        let address = listener.local_addr().map_err(refused)?;
        tracing::info!("listening on http://{address}");
        if !address.ip().is_loopback() && self.api_key.is_none() {
            tracing::warn!("anyone who can reach this address can use the model; see --api-key");
        }

        let builder = self.loading.builder().queue(self.queue);
        let server = Server::new(self.settings());
        tokio::select! {
            served = server.run(listener, shutdown) => Ok(served?),
            Err(failure) = load(builder, &server) => Err(failure),
        }
    }

    fn settings(self) -> Settings {
        let mut names = self.name.into_iter();
        let defaults = Settings::new(names.next().unwrap_or(self.loading.model));
        let hosts = self.allow_host.into_iter().chain([self.host]).collect();
        let access = Access { api_key: self.api_key, hosts, origins: self.allow_origin };
        let (hosts, folders) = (self.image_host, self.image_folder);
        let images = ImageSources { hosts, folders, ..ImageSources::default() };
        Settings { aliases: names.collect(), access, images, ..defaults }
    }
}

async fn load(builder: Builder, server: &Server) -> Result<(), Failure> {
    let loaded = tokio::task::spawn_blocking(|| builder.load()).await;
    let model = loaded.unwrap_or_else(|crash| std::panic::resume_unwind(crash.into_panic()))?;
    // Not before, since it would slow the load.
    volano_cpu::return_freed_memory();
    let context = model.plan().capacity.context;
    tracing::info!("ready on {}, with a context of {context} tokens", model.device());
    if let Err(cause @ ImageError::Unavailable(_)) = model.codec().check_vision() {
        tracing::warn!("{cause}");
    }
    server.provide(model);
    Ok(())
}

/// Resolves at the first signal. A second one ends the process.
fn asked_to_stop() -> io::Result<impl Future<Output = ()>> {
    let asked = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_shutdown(signal, 128 + signal, asked.clone())?;
        flag::register(signal, asked.clone())?;
    }
    Ok(async move {
        while !asked.load(Ordering::Relaxed) {
            sleep(SIGNAL_PERIOD).await;
        }
        tracing::info!("stopping once running requests are answered; signal again to stop now");
    })
}
