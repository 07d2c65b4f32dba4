//! What can go wrong with a GPU, and the way out.

use cudarc::driver::DriverError;
use volano_program::BackendError;

/// A GPU could not be opened or used.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum CudaError {
    #[error("no NVIDIA GPU was found")]
    NoDevice,
    #[error("there is no GPU number {ordinal}: this machine has {count}, counted from 0")]
    NoSuchDevice { ordinal: usize, count: usize },
    #[error(
        "this machine has an NVIDIA GPU, but libcuda is missing: install NVIDIA's driver, or give \
         the container access to it (docker run --gpus all)"
    )]
    MissingDriver,
    #[error("NVIDIA's driver is too old: install one that supports CUDA 12 or later")]
    OldDriver,
    #[error(
        "this machine has an NVIDIA GPU, but NVRTC (libnvrtc.so.{cuda}) is missing: install \
         `{package}` with pip and add the folder that holds its library to LD_LIBRARY_PATH, or \
         install the CUDA {cuda} toolkit",
        package = nvrtc_package(*cuda)
    )]
    MissingCompiler { cuda: u32 },
    #[error(
        "NVRTC is from CUDA {compiler}, but the driver needs one from CUDA 12 to {driver}: install \
         `{package}` with pip and put the folder that holds its library first in LD_LIBRARY_PATH",
        package = nvrtc_package(*driver)
    )]
    WrongCompiler { compiler: u32, driver: u32 },
    #[error(
        "{name} has compute capability {major}.{minor}, and the CUDA back end needs 8.0 or later"
    )]
    OldDevice { name: String, major: u32, minor: u32 },
    #[error("NVRTC could not compile the {kernel} kernel:\n{log}")]
    Compile { kernel: &'static str, log: String },
    #[error("the CUDA driver failed: {0}")]
    Driver(#[from] DriverError),
}

fn nvrtc_package(cuda: u32) -> &'static str {
    if cuda == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" }
}

impl From<CudaError> for BackendError {
    fn from(error: CudaError) -> Self {
        Self::Device(Box::new(error))
    }
}
