//! Everything that can go wrong, by the stage at which it does.

use std::{io, sync::Arc};

use volano_chat::{ImageError, RequestError, TokenizerError};
use volano_checkpoint::CheckpointError;
#[cfg(feature = "cuda")]
use volano_cuda::CudaError;
use volano_engine::{EngineError, PlanError};
use volano_models::ModelError;
use volano_program::{BackendError, TokenId};

use crate::Speculation;

/// Why a model could not be loaded, or a request answered. Each message is complete by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A device's name did not parse.
    #[error("there is no device called {0:?}; choose auto, cpu, cuda, cuda:N or wgpu")]
    UnknownDevice(String),
    /// The name of a source of drafts did not parse.
    #[error("there is no source of drafts called {0:?}; choose auto, off, ngram, mtp or draft")]
    UnknownSpeculation(String),
    /// Drafts were to come from a model that was not named.
    #[error("drafts are to come from a smaller model, but none is named; give one with --draft")]
    NoDraftModel,
    /// A draft model was named beside another source.
    #[error("a draft model is named, but speculation is set to {0}; set it to draft or auto")]
    UnusedDraftModel(Speculation),
    /// The draft model has another tokenizer.
    #[error("the draft model spells token {0} differently; take one with the same tokenizer")]
    DraftVocabulary(TokenId),
    /// Drafts were to come from a head that the checkpoint lacks.
    #[error("the model has no multi-token-prediction head that Volano knows; speculate with ngram")]
    NoDraftHead,
    /// Or from one that is damaged.
    #[error("the model's multi-token-prediction head cannot be used: {0}")]
    UnusableDraftHead(Arc<ModelError>),
    /// The device's back end was left out of this build.
    #[error(
        "this build of Volano lacks the `{0}` feature; choose another device, or build with it"
    )]
    LeftOut(&'static str),
    /// The GPU cannot be used.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Cuda(#[from] CudaError),
    /// Nor can one that Metal or Vulkan drives.
    #[cfg(feature = "wgpu")]
    #[error(transparent)]
    Wgpu(#[from] volano_wgpu::WgpuError),
    /// The model's files are missing or damaged, or could not be downloaded.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// The files do not make a model that Volano can run.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// The model's tokenizer cannot be used.
    #[error(transparent)]
    Tokenizer(#[from] TokenizerError),
    /// An image file cannot be read, or [`crate::Builder::image_tokens`] cannot be honoured.
    #[error("an image cannot be used: {0}")]
    Image(#[from] ImageError),
    /// The model or the settings do not fit in memory.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// The device could not load the model.
    #[error(transparent)]
    Load(#[from] BackendError),
    /// The system refused a thread.
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    /// A request was refused before any work was done on it.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// A request failed on the way.
    #[error(transparent)]
    Engine(#[from] EngineError),
    /// A source of drafts was chosen for a benchmark.
    #[error("a benchmark's random tokens cannot be drafted; leave speculation at auto or off")]
    SpeculativeBenchmark,
    /// A benchmark of images met a model that sees none.
    #[error(
        "the model has no vision tower to time{}",
        .0.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default()
    )]
    NoTowerToTime(Option<Arc<ModelError>>),
    /// A benchmark's picture is not one that the tower takes as it is.
    #[error(
        "the tower cannot take {width}x{height} pixels as they are; give sides that are multiples \
         of {side}, for 1 to {most} squares of that size"
    )]
    #[expect(missing_docs, reason = "the message says it")]
    BenchmarkImage { width: usize, height: usize, side: usize, most: usize },
    /// A benchmark's sequences cannot all run at once.
    #[error("the benchmark needs a {what} of {needed}, but the settings allow {planned}")]
    Workload {
        /// The size that is short.
        what: &'static str,
        /// What the benchmark needs.
        needed: usize,
        /// What the plan has.
        planned: usize,
    },
}
