//! Picks the hardware.

use std::{num::NonZeroUsize, str::FromStr};

use volano_cpu::Cpu;
use volano_program::Device;

use crate::Error;

/// Where a model is to run. It parses from `auto` and `cpu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The best device present.
    #[default]
    Auto,
    /// The host's cores.
    Cpu,
}

impl DeviceChoice {
    pub(crate) fn open(self, threads: Option<NonZeroUsize>) -> Result<Box<dyn Device>, Error> {
        Ok(Box::new(Cpu::new(threads)))
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            _ => Err(Error::UnknownDevice(name.to_owned())),
        }
    }
}
