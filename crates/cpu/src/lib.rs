//! Volano's CPU back end.
//!
//! Tiling, threading and weight formats are written once, over a small core of vector operations
//! for each instruction set. Prefill and decode run the same arithmetic, so a token's bits depend
//! on the instruction set alone: not on the batch, the chunking or the number of threads.

#![expect(unsafe_code, reason = "intrinsics, and threads that share an output")]

mod attention;
mod convolution;
mod delta_net;
mod elementwise;
mod experts;
mod footprint;
mod forward;
mod heap;
mod isa;
mod math;
mod matrix;
mod memory;
mod pool;
mod project;
mod residual;
mod routing;
mod sample;
mod stream;
mod streamed;
mod tables;

use std::{num::NonZeroUsize, process, thread};

use sysinfo::{Pid, Process, ProcessesToUpdate, System};
use volano_program::{
    Backend, BackendError, Capacity, Device, Encoder, Footprint, Program, Progress, Tower,
    host::{self, HostBackend, HostEncoder},
};

use forward::Loaded;
pub use heap::return_freed_memory;
use isa::Core;

/// An instruction set that the kernels can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isa {
    /// AVX-512 with VNNI.
    Avx512,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// NEON with dot products.
    Neon,
    /// Plain Rust.
    Portable,
}

impl Isa {
    /// Every one, fastest first.
    pub const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    fn detect(self) -> Option<AnyCore> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => isa::Avx512::detect().map(AnyCore::Avx512),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => isa::Avx2::detect().map(AnyCore::Avx2),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => isa::Neon::detect().map(AnyCore::Neon),
            Self::Portable => Some(AnyCore::Portable(isa::Portable)),
            _ => None,
        }
    }
}

/// One of the [`Core`]s of this architecture.
#[derive(Clone, Copy)]
enum AnyCore {
    #[cfg(target_arch = "x86_64")]
    Avx512(isa::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(isa::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(isa::Neon),
    Portable(isa::Portable),
}

/// Evaluates `$body` with `$c` as the [`Core`] that an [`AnyCore`] holds.
macro_rules! with_core {
    ($any:expr, $c:ident => $body:expr) => {
        match $any {
            #[cfg(target_arch = "x86_64")]
            AnyCore::Avx512($c) => $body,
            #[cfg(target_arch = "x86_64")]
            AnyCore::Avx2($c) => $body,
            #[cfg(target_arch = "aarch64")]
            AnyCore::Neon($c) => $body,
            AnyCore::Portable($c) => $body,
        }
    };
}

/// This machine's processor.
pub struct Cpu {
    core: AnyCore,
    threads: NonZeroUsize,
}

impl Cpu {
    /// Uses the fastest instruction set present. By default there is a thread for each physical
    /// core, within the process's affinity and its container's quota.
    pub fn new(threads: Option<NonZeroUsize>) -> Self {
        let fastest = Isa::ALL.into_iter().find_map(|isa| Self::with_isa(isa, threads));
        fastest.expect("every processor runs the portable kernels")
    }

    /// Like [`Self::new`] with a chosen instruction set, or `None` if the processor lacks it.
    pub fn with_isa(isa: Isa, threads: Option<NonZeroUsize>) -> Option<Self> {
        let threads = threads.unwrap_or_else(|| {
            let allowed = thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
            NonZeroUsize::new(num_cpus::get_physical()).map_or(allowed, |cores| cores.min(allowed))
        });
        Some(Self { core: isa.detect()?, threads })
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        let plural = if self.threads.get() == 1 { "" } else { "s" };
        format!("cpu ({}, {} thread{plural})", with_core!(self.core, c => c.name()), self.threads)
    }

    fn is_host(&self) -> bool {
        true
    }

    fn free_memory(&self) -> Result<u64, BackendError> {
        let mut system = System::new().map_err(|error| {
            BackendError::Device(format!("cannot tell how much memory is free: {error}").into())
        })?;
        system.refresh_memory();
        let this = Pid::from_u32(process::id());
        let _ = system.refresh_processes(ProcessesToUpdate::Some(&[this]), false);
        // A cgroup's own count of free memory leaves out the file cache, which a load may evict.
        let group = system.process(this).and_then(Process::cgroup_limits);
        let allowed = group.map(|group| group.total_memory.saturating_sub(group.rss));
        Ok(system.available_memory().min(allowed.unwrap_or(u64::MAX)))
    }

    fn preferred_capacity(&self) -> Capacity {
        Capacity {
            slots: 16,
            pages: 2048,
            window_pages: 2048,
            snapshots: 8,
            context: 1 << 17,
            prompt_tokens: 512,
            outputs: 64,
            queued_steps: 2,
            experts: None,
        }
    }

    fn footprint(&self, program: &Program, capacity: &Capacity) -> Result<Footprint, BackendError> {
        with_core!(self.core, c => Ok(host::footprint(program, capacity, |program, capacity| {
            footprint::of(c, self.threads.get(), program, capacity)
        })))
    }

    fn load(
        &self,
        program: &Program,
        capacity: &Capacity,
        progress: Progress<'_>,
    ) -> Result<Box<dyn Backend>, BackendError> {
        with_core!(self.core, c => {
            let load = |program: &_, capacity: &_| {
                Loaded::new(c, self.threads, program, capacity, progress)
            };
            Ok(Box::new(HostBackend::load(program, capacity, load)?))
        })
    }

    fn tower_footprint(&self, tower: &Tower) -> Result<u64, BackendError> {
        let capacity = tower.capacity();
        let footprint = self.footprint(tower.program(), &capacity)?;
        Ok(footprint.weights + footprint.scratch + footprint.page * capacity.pages as u64)
    }

    fn load_tower(
        &self,
        tower: &Tower,
        progress: Progress<'_>,
    ) -> Result<Box<dyn Encoder>, BackendError> {
        with_core!(self.core, c => {
            let (program, capacity) = (tower.program(), tower.capacity());
            let loaded = Loaded::new(c, self.threads, program, &capacity, progress)?;
            Ok(Box::new(HostEncoder::new(loaded, tower)))
        })
    }
}
