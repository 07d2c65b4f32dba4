//! Connections, and how long the server waits for a client that has gone quiet.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::{Router, serve::Listener};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

/// The longest head of a request, and about the most that is buffered for a slow reader.
const BUFFER_BYTES: usize = 64 << 10;

/// Accepts connections until `shutdown`, and then waits for their requests to be answered.
pub async fn serve(
    mut listener: TcpListener,
    router: Router,
    patience: Duration,
    shutdown: impl Future<Output = ()>,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(BUFFER_BYTES);
    let (closing, mut shutdown) = (watch::Sender::new(()), pin!(shutdown));
    loop {
        // Unlike tokio's own, this `accept` waits out errors such as too many open files.
        let (socket, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            () = &mut shutdown => break,
        };
        // Each token is a small write that must not wait for the next. Only a socket that is
        // already closed refuses the option.
        let _ = socket.set_nodelay(true);
        let client = TokioIo::new(Client { socket, patience, stall: None });
        let connection = http.serve_connection(client, TowerToHyperService::new(router.clone()));
        let mut closing = closing.subscribe();
        tokio::spawn(async move {
            let mut connection = pin!(connection);
            tokio::select! {
                _ = &mut connection => return,
                _ = closing.changed() => connection.as_mut().graceful_shutdown(),
            }
            // A connection that breaks is its client's business.
            let _ = connection.await;
        });
    }
    drop(listener);
    closing.send_replace(());
    closing.closed().await;
}

/// A socket whose writes fail once it has taken nothing for `patience`. A client that stops reading
/// would otherwise keep its reply in memory, and the server from stopping, for ever.
struct Client {
    socket: TcpStream,
    patience: Duration,
    stall: Option<Pin<Box<Sleep>>>,
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Client {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Polled<()> {
        Pin::new(&mut self.get_mut().socket).poll_read(cx, into)
    }
}

impl AsyncWrite for Client {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Polled<usize> {
        let Self { socket, patience, stall } = self.get_mut();
        if let Poll::Ready(written) = Pin::new(socket).poll_write_vectored(cx, pieces) {
            *stall = None;
            return Poll::Ready(written);
        }
        ready!(stall.get_or_insert_with(|| Box::pin(sleep(*patience))).as_mut().poll(cx));
        tracing::warn!("dropped a client that has read nothing for {patience:?}");
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.get_mut().socket).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.get_mut().socket).poll_shutdown(cx)
    }
}
