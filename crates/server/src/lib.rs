//! Volano's HTTP server.
//!
//! A [`Server`] speaks the OpenAI and Anthropic APIs for one [`volano_chat::Chat`]. Each dialect
//! only translates: its body to [`volano_chat::Request`]s, and their events to its own replies.

mod access;
mod body;
mod connection;
mod dialects;
mod exchange;
mod failure;
mod field;
mod intake;
mod metrics;
mod page;
mod routes;
mod server;
mod sources;
mod sse;
mod tokens;

pub use access::Access;
pub use server::{ServeError, Server, Settings};
pub use sources::ImageSources;
