//! Picks the source of drafts.

use std::str::FromStr;

use volano_program::{Drafter, Program};

use crate::Error;

/// Where drafts come from. They change how soon a reply comes, and never what it is. It parses
/// from `auto`, `off` and `ngram`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// The best source that the model has.
    #[default]
    Auto,
    /// Nowhere: each step gives one token.
    Off,
    /// From what followed the same tokens earlier in the prompt or the reply.
    Ngram,
}

impl Speculation {
    pub(crate) fn apply(self, program: Program) -> Program {
        match self {
            Self::Off => program,
            Self::Auto | Self::Ngram => program.with_drafter(Drafter::Lookup),
        }
    }
}

impl FromStr for Speculation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            "ngram" => Ok(Self::Ngram),
            _ => Err(Error::UnknownSpeculation(name.to_owned())),
        }
    }
}
