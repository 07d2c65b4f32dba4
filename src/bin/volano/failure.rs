//! What makes the command fail, and the flags that help.

use std::{io, path::PathBuf};

use rustyline::error::ReadlineError;
use volano::{Error, ImageError, Refusal, RequestError, server::ServeError};

use crate::note;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Volano(#[from] Error),
    #[error("the prompt is empty; give one after the model's name, or pipe one in")]
    EmptyPrompt,
    #[error("the piped prompt is longer than the limit of {0} MiB")]
    InputTooLong(usize),
    #[error("the piped prompt is not UTF-8 text; convert it first, with iconv for example")]
    InputNotText,
    #[error("cannot use {path}: {cause}")]
    Image { path: PathBuf, cause: ImageError },
    #[error("cannot read standard input: {0}")]
    Input(io::Error),
    #[error("cannot write to standard output: {0}")]
    Output(#[from] io::Error),
    #[error("cannot use the terminal: {0}")]
    Terminal(#[from] ReadlineError),
    #[error("cannot listen on {host}, port {port}: {cause}; choose another --host or --port")]
    Listen { host: String, port: u16, cause: io::Error },
    #[error(transparent)]
    Serve(#[from] ServeError),
}

impl Failure {
    pub fn is_prompt_too_long(&self) -> bool {
        let Self::Volano(Error::Request(error)) = self else { return false };
        matches!(error.refusal(), Refusal::ContextOverflow { .. })
    }

    pub fn is_about_an_image(&self) -> bool {
        matches!(self, Self::Volano(Error::Request(RequestError::Image { .. })))
    }

    pub fn report(&self) {
        let hint = match self {
            #[cfg(feature = "cuda")]
            Self::Volano(Error::Cuda(_)) => "; to run without a GPU, pass --device cpu",
            #[cfg(feature = "wgpu")]
            Self::Volano(Error::Wgpu(_)) => "; to run without a GPU, pass --device cpu",
            _ if self.is_prompt_too_long() => {
                "; shorten it, or raise --context if the model and the memory allow"
            }
            _ => "",
        };
        note(format_args!("error: {self}{hint}"));
    }
}
