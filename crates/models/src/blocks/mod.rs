//! The blocks that families are made of. Each is a method of the decoder, and fills one `Branch`.

mod attention;
mod delta_net;
mod draft_head;
mod experts;
mod mlp;
mod ngrams;
mod streams;

pub(crate) use attention::{AttentionOptions, IndexerOptions};
pub(crate) use experts::ExpertOptions;
pub(crate) use mlp::MlpOptions;
pub(crate) use streams::Streams;
