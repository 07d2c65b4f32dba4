//! Volano's back end for Metal and Vulkan, through wgpu.
//!
//! A program is lowered to a plan, which needs no GPU: buffers, and calls of the shaders in
//! `shaders/`. A load makes every pipeline and bind group, and a step then only records dispatches.

mod backend;
mod call;
mod chain;
mod device;
mod drafting;
mod encoder;
mod error;
mod gpu;
mod loading;
mod memory;
mod ops;
mod plan;
mod queue;
mod resources;
mod runner;
mod shader;
mod tiles;

pub use device::{Limits, Wgpu};
pub use error::WgpuError;
