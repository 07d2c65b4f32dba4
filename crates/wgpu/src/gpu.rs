//! An open device, with the pipelines that all its loads share.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use pollster::block_on;
use volano_program::BackendError;
use wgpu::{BufferUsages, ErrorFilter, Features, ShaderStages};

use crate::{Limits, WgpuError, shader::Shader};

/// What the widest shader needs. Every Metal and desktop Vulkan device has as much.
const WORKGROUP_BYTES: u32 = 32 << 10;
const STORAGE_BUFFERS: u32 = 9;
const IMMEDIATE_BYTES: u32 = 128;

#[derive(Debug)]
pub(crate) struct Gpu {
    pub name: String,
    pub adapter: wgpu::Adapter,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: Limits,
    /// The first thing that went wrong outside a call that could report it.
    failure: Arc<OnceLock<WgpuError>>,
    pipelines: Mutex<HashMap<Shader, Arc<OnceLock<Pipeline>>>>,
}

#[derive(Clone, Debug)]
pub(crate) struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroupLayout,
}

impl Gpu {
    pub fn open(adapter: wgpu::Adapter, most: Limits) -> Result<Self, WgpuError> {
        let (info, offered) = (adapter.get_info(), adapter.limits());
        let name = format!("wgpu ({}, {:?})", info.name, info.backend);
        let buffer_bytes = offered.max_buffer_size.min(offered.max_storage_buffer_binding_size);
        let limits = Limits {
            buffer_bytes: buffer_bytes.min(most.buffer_bytes),
            subgroups: most.subgroups
                && adapter.features().contains(Features::SUBGROUP)
                && info.subgroup_min_size >= 4,
        };
        let mut required_features = Features::IMMEDIATES;
        required_features.set(Features::SUBGROUP, limits.subgroups);
        // Asking for no more than Apple's GPUs have makes wgpu hold every device to that.
        let required_limits = wgpu::Limits {
            max_compute_workgroup_storage_size: WORKGROUP_BYTES,
            max_storage_buffers_per_shader_stage: STORAGE_BUFFERS,
            max_immediate_size: IMMEDIATE_BYTES,
            max_buffer_size: limits.buffer_bytes,
            max_storage_buffer_binding_size: limits.buffer_bytes,
            ..wgpu::Limits::downlevel_defaults()
        };
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            required_features,
            required_limits,
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (device, queue) = block_on(request).map_err(|error| WgpuError::Unsuitable {
            device: name.clone(),
            reason: error.to_string(),
        })?;

        let failure = Arc::<OnceLock<_>>::default();
        let (first, own_name) = (failure.clone(), name.clone());
        device.on_uncaptured_error(Arc::new(move |error| {
            let device = own_name.clone();
            _ = first.set(match error {
                wgpu::Error::OutOfMemory { .. } => WgpuError::OutOfMemory { device },
                error => WgpuError::Failed { device, reason: error.to_string() },
            });
        }));
        let (first, own_name) = (failure.clone(), name.clone());
        device.set_device_lost_callback(move |_, reason| {
            _ = first.set(WgpuError::Lost { device: own_name.clone(), reason });
        });
        Ok(Self { name, adapter, device, queue, limits, failure, pipelines: Mutex::default() })
    }

    /// Whether its memory is the host's.
    pub fn is_unified(&self) -> bool {
        self.adapter.get_info().device_type != wgpu::DeviceType::DiscreteGpu
    }

    /// An error if anything has gone wrong so far.
    pub fn check(&self) -> Result<(), WgpuError> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// What went wrong first, which may have been before the `reason` at hand.
    pub fn failed(&self, reason: impl ToString) -> WgpuError {
        let own = || WgpuError::Failed { device: self.name.clone(), reason: reason.to_string() };
        self.failure.get_or_init(own).clone()
    }

    /// A submission that failed has no index.
    pub fn wait(&self, submission: Option<wgpu::SubmissionIndex>) -> Result<(), WgpuError> {
        let until = wgpu::PollType::Wait { submission_index: submission, timeout: None };
        self.device.poll(until).map_err(|error| self.failed(error))?;
        self.check()
    }

    pub fn check_size(&self, what: &'static str, bytes: u64) -> Result<(), WgpuError> {
        let limit = self.limits.buffer_bytes;
        let error = || WgpuError::BufferTooLarge { device: self.name.clone(), what, bytes, limit };
        if bytes > limit { Err(error()) } else { Ok(()) }
    }

    /// Zeroed storage. If there is no room, the device can still be used.
    pub fn allocate(&self, what: &'static str, bytes: u64) -> Result<wgpu::Buffer, BackendError> {
        self.check_size(what, bytes)?;
        let scope = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        // A binding must hold an element of its array, even if none is ever read.
        let buffer = self.buffer(what, bytes.max(64), usage);
        match block_on(scope.pop()) {
            Some(_) => Err(BackendError::OutOfMemory { device: self.name.clone(), bytes }),
            None => Ok(buffer),
        }
    }

    pub fn buffer(&self, what: &str, size: u64, usage: BufferUsages) -> wgpu::Buffer {
        let label = Some(what);
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label,
            size,
            usage,
            mapped_at_creation: false,
        })
    }

    pub fn pipeline(&self, shader: &Shader) -> Pipeline {
        let mut pipelines = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        let entry = pipelines.entry(shader.clone()).or_default().clone();
        drop(pipelines);
        entry.get_or_init(|| self.compile(shader)).clone()
    }

    #[expect(unsafe_code, reason = "it leaves out the checks on every index and loop")]
    fn compile(&self, shader: &Shader) -> Pipeline {
        let label = Some(shader.name);
        let source = wgpu::ShaderSource::Wgsl(shader.source(self.limits.subgroups).into());
        let descriptor = wgpu::ShaderModuleDescriptor { label, source };
        let checks = wgpu::ShaderRuntimeChecks::unchecked();
        // SAFETY: the shaders are this crate's own. Their loops and indices are bounded by a checked
        // program and a validated step, and they clamp or check each token that the device makes.
        let module = unsafe { self.device.create_shader_module_trusted(descriptor, checks) };
        let entry = |(binding, &(_, is_written)): (u32, &(_, bool))| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !is_written },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries = &(0..).zip(&shader.bindings).map(entry).collect::<Vec<_>>();
        let bindings = self
            .device
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries });
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&bindings)],
            immediate_size: 4 * shader.numbers.len() as u32,
        });
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Pipeline { pipeline, bindings }
    }
}
