//! Volano's CUDA back end, for compute capability 8.0 and later.
//!
//! A program is first lowered to a plan, which needs no GPU: the kernels to compile, the memory to
//! allocate, and the launches for a pass of any size. The kernels are in `kernels/`.

mod backend;
mod chip;
mod compiler;
mod courier;
mod device;
mod drafting;
#[expect(unsafe_code, reason = "it owns the driver's objects")]
mod driver;
mod encoder;
mod error;
mod graphs;
mod launch;
mod loaded;
mod lookup;
#[expect(unsafe_code, reason = "it owns NVRTC's objects")]
mod nvrtc;
mod ops;
mod pass;
mod plan;
mod resources;
mod sampler;
mod staging;
mod streamed;
mod tiles;
mod values;

pub use chip::Chip;
pub use device::{Cuda, compile, compile_tower};
pub use error::CudaError;
