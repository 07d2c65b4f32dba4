//! The server as its clients see it: over a loopback socket, with a model that follows a script.

mod access;
mod chat;
mod client;
mod completions;
mod images;
mod lifecycle;
mod messages;
mod responses;
mod scripted;
