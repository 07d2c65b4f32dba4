//! Volano's back end for Metal, Vulkan and DirectX 12, through wgpu.
