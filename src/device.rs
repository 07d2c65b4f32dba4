//! Picks the hardware.

use std::{num::NonZeroUsize, str::FromStr};

use volano_cpu::Cpu;
#[cfg(feature = "cuda")]
use volano_cuda::{Cuda, CudaError};
use volano_program::Device;

use crate::Error;

/// Where a model is to run. It parses from `auto`, `cpu`, `cuda` and `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first NVIDIA GPU, or the CPU if there is none. A GPU that is there and cannot be used is
    /// an error, since running many times slower would hide it.
    #[default]
    Auto,
    /// The host's cores.
    Cpu,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
}

impl DeviceChoice {
    pub(crate) fn open(self, threads: Option<NonZeroUsize>) -> Result<Box<dyn Device>, Error> {
        match self {
            Self::Cpu => Ok(Box::new(Cpu::new(threads))),
            Self::Auto => {
                #[cfg(feature = "cuda")]
                match Cuda::open(0) {
                    Err(CudaError::NoDevice) => {}
                    opened => return Ok(Box::new(opened?)),
                }
                Self::Cpu.open(threads)
            }
            #[cfg(feature = "cuda")]
            Self::Cuda(ordinal) => Ok(Box::new(Cuda::open(ordinal)?)),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) => Err(Error::LeftOut("cuda")),
        }
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => {
                let ordinal = name.strip_prefix("cuda:").and_then(|number| number.parse().ok());
                ordinal.map(Self::Cuda).ok_or_else(|| Error::UnknownDevice(name.to_owned()))
            }
        }
    }
}
