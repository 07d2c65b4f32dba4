//! Picks the hardware.

use std::{num::NonZeroUsize, str::FromStr};

use volano_cpu::Cpu;
#[cfg(feature = "cuda")]
use volano_cuda::{Cuda, CudaError};
use volano_program::Device;
#[cfg(feature = "wgpu")]
use volano_wgpu::{Wgpu, WgpuError};

use crate::Error;

/// Where a model is to run. It parses from `auto`, `cpu`, `cuda`, `cuda:N` and `wgpu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first NVIDIA GPU, or else a GPU that Metal or Vulkan drives, or else the CPU. A GPU that
    /// is there and cannot be used is an error, since running many times slower would hide it.
    #[default]
    Auto,
    /// The host's cores.
    Cpu,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
    /// A GPU through Metal or Vulkan: a discrete one if there is one, and at worst a software
    /// rasteriser.
    Wgpu,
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
                #[cfg(feature = "wgpu")]
                match Wgpu::open_hardware() {
                    Err(WgpuError::NoDevice) => {}
                    opened => return Ok(Box::new(opened?)),
                }
                Self::Cpu.open(threads)
            }
            #[cfg(feature = "cuda")]
            Self::Cuda(ordinal) => Ok(Box::new(Cuda::open(ordinal)?)),
            #[cfg(not(feature = "cuda"))]
            Self::Cuda(_) => Err(Error::LeftOut("cuda")),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => Ok(Box::new(Wgpu::open()?)),
            #[cfg(not(feature = "wgpu"))]
            Self::Wgpu => Err(Error::LeftOut("wgpu")),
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
            "wgpu" => Ok(Self::Wgpu),
            _ => {
                let ordinal = name.strip_prefix("cuda:").and_then(|number| number.parse().ok());
                ordinal.map(Self::Cuda).ok_or_else(|| Error::UnknownDevice(name.to_owned()))
            }
        }
    }
}
