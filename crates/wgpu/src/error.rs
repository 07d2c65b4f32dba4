//! What can go wrong with a GPU.

use volano_program::BackendError;

/// A GPU cannot be used through wgpu.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum WgpuError {
    #[error("no Metal or Vulkan device was found; on Linux, install the GPU's Vulkan driver")]
    NoDevice,
    #[error("{device} cannot be used: {reason}")]
    Unsuitable { device: String, reason: String },
    #[error(
        "{device} allows buffers of {limit} bytes, but {what} would take {bytes}; lower the \
         context, the cache or the tokens of an image"
    )]
    BufferTooLarge { device: String, what: &'static str, bytes: u64, limit: u64 },
    #[error("{device} has run out of memory; close other programs, or lower the memory budget")]
    OutOfMemory { device: String },
    #[error("{device} was lost, which usually means that its driver reset it: {reason}")]
    Lost { device: String, reason: String },
    #[error("{device} failed: {reason}")]
    Failed { device: String, reason: String },
}

impl From<WgpuError> for BackendError {
    fn from(error: WgpuError) -> Self {
        Self::Device(Box::new(error))
    }
}
