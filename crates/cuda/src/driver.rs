//! Owners of the driver's objects. cudarc's safe layer has neither dependent launch nor cubins
//! with large shared memory, and tracks each buffer with events that a step cannot afford.

use std::ffi::{CString, c_void};
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::AtomicU32;
use std::{marker::PhantomData, ptr::null_mut, sync::Arc, time::Duration};

use bytemuck::Pod;
use cudarc::driver::{CudaContext, DriverError, result, sys};

use crate::CudaError;

/// The major CUDA version that the driver supports, or `None` without a driver.
pub(crate) fn cuda_version() -> Option<u32> {
    let mut version = 0;
    // SAFETY: loading the driver runs only its own initialisers, and it writes one live integer.
    let found = unsafe {
        sys::is_culib_present() && sys::cuDriverGetVersion(&mut version).result().is_ok()
    };
    found.then_some(version as u32 / 1000)
}

/// A driver object, which is destroyed on drop and keeps its context alive until then.
struct Owned<T: Copy> {
    raw: T,
    context: Arc<CudaContext>,
    destroy: unsafe fn(T) -> Result<(), DriverError>,
}

// SAFETY: the driver's handles may be used from any thread that has bound their context.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: the driver locks them itself. Capture, which it does not guard, takes `&mut`.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `destroy` is the destructor for `raw`, which is not used again.
        _ = self.context.bind_to_thread().and_then(|()| unsafe { (self.destroy)(self.raw) });
    }
}

/// Device memory.
pub(crate) struct Buffer(Owned<u64>);

/// Host memory that kernels can read and write.
pub(crate) struct Pinned<T> {
    memory: Owned<*mut c_void>,
    length: usize,
    element: PhantomData<T>,
}

/// Its own part of a [`Pinned`] allocation.
pub(crate) struct PinnedPart {
    whole: Arc<Pinned<u8>>,
    range: Range<usize>,
}

/// A kernel that is ready to launch.
pub(crate) struct Function {
    raw: Owned<sys::CUfunction>,
    _module: Owned<sys::CUmodule>,
}

/// A point in a stream.
pub(crate) struct Event(Owned<sys::CUevent>);

/// Launches that were captured, to be replayed with one call.
pub(crate) struct Graph(Owned<sys::CUgraphExec>);

/// The size of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
    /// Whether the kernel may start before the one before it ends.
    pub starts_early: bool,
}

/// A queue of work, and the maker of the objects that the work uses.
pub(crate) struct Stream(Owned<sys::CUstream>);

impl Stream {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, CudaError> {
        context.bind_to_thread()?;
        let raw = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        Ok(Self(Owned { raw, context: context.clone(), destroy: result::stream::destroy }))
    }

    fn bound(&self) -> Result<sys::CUstream, DriverError> {
        self.0.context.bind_to_thread().map(|()| self.0.raw)
    }

    fn own<T: Copy>(&self, raw: T, destroy: unsafe fn(T) -> Result<(), DriverError>) -> Owned<T> {
        Owned { raw, context: self.0.context.clone(), destroy }
    }

    /// Zeroed memory.
    pub fn allocate(&self, bytes: usize) -> Result<Buffer, CudaError> {
        let stream = self.bound()?;
        // SAFETY: the memory is cleared within its size before anything reads it.
        unsafe {
            let buffer = Buffer(self.own(result::malloc_sync(bytes.max(1))?, result::free_sync));
            result::memset_d8_async(buffer.address(), 0, bytes, stream)?;
            Ok(buffer)
        }
    }

    pub fn pin<T: Pod>(&self, length: usize) -> Result<Pinned<T>, CudaError> {
        self.bound()?;
        let bytes = (length * size_of::<T>()).max(1);
        // SAFETY: the allocation has `bytes`, is aligned to a page, and zeros are a valid `Pod`.
        let raw = unsafe {
            let raw = result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
            raw.cast::<u8>().write_bytes(0, bytes);
            raw
        };
        Ok(Pinned { memory: self.own(raw, result::free_host), length, element: PhantomData })
    }

    /// One allocation, in parts of these `sizes`.
    pub fn pin_parts(&self, sizes: &[usize]) -> Result<Vec<PinnedPart>, CudaError> {
        let (whole, mut end) = (Arc::new(self.pin(sizes.iter().sum())?), 0);
        let part = |size: &usize| {
            end += size;
            PinnedPart { whole: whole.clone(), range: end - size..end }
        };
        Ok(sizes.iter().map(part).collect())
    }

    /// Loads the kernel `name`, and lets a block of it have up to `shared_limit` bytes in all.
    pub fn function(
        &self,
        cubin: &[u8],
        name: &str,
        shared_limit: usize,
    ) -> Result<Function, CudaError> {
        use sys::CUfunction_attribute as Attribute;
        self.bound()?;
        let name = CString::new(name).expect("a kernel's name has no NUL");
        // SAFETY: `cubin` is a whole image from NVRTC, and the module outlives its function.
        unsafe {
            let module =
                self.own(result::module::load_data(cubin.as_ptr().cast())?, result::module::unload);
            let raw = result::module::get_function(module.raw, name)?;
            let fixed = result::function::get_function_attribute(
                raw,
                Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
            )?;
            let set =
                |attribute, value| result::function::set_function_attribute(raw, attribute, value);
            set(
                Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                shared_limit as i32 - fixed,
            )?;
            // Kernels can share a processor only if they split its memory in the same way.
            set(Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            Ok(Function { raw: self.own(raw, |_| Ok(())), _module: module })
        }
    }

    pub fn event(&self, timed: bool) -> Result<Event, CudaError> {
        use sys::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
        self.bound()?;
        let raw =
            result::event::create(if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING })?;
        Ok(Event(self.own(raw, result::event::destroy)))
    }

    /// Queues a copy. Unless `data` is pinned it may be dropped at once, because the driver stages it.
    pub fn upload<T: Pod>(&self, address: u64, data: &[T]) -> Result<(), CudaError> {
        // SAFETY: the driver reads only `data`, and refuses a range outside its allocations.
        Ok(unsafe { result::memcpy_htod_async(address, data, self.bound()?) }?)
    }

    /// Queues a copy within the device.
    pub fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<(), CudaError> {
        // SAFETY: the driver refuses a range outside its allocations.
        Ok(unsafe { result::memcpy_dtod_async(to, from, bytes, self.bound()?) }?)
    }

    /// Waits for the queued work, and copies.
    pub fn download<T: Pod>(&self, address: u64, data: &mut [T]) -> Result<(), CudaError> {
        // SAFETY: the driver writes only `data`, and has finished once the stream has.
        unsafe { result::memcpy_dtoh_async(data, address, self.bound()?) }?;
        self.synchronize()
    }

    pub fn synchronize(&self) -> Result<(), CudaError> {
        // SAFETY: the stream is alive.
        Ok(unsafe { result::stream::synchronize(self.bound()?) }?)
    }

    pub fn record(&self, event: &Event) -> Result<(), CudaError> {
        // SAFETY: both are alive.
        Ok(unsafe { result::event::record(event.0.raw, self.bound()?) }?)
    }

    /// Queues a kernel. `parameters` are laid out as a C struct of them would be.
    pub fn launch(
        &self,
        function: &Function,
        grid: Grid,
        parameters: &[u8],
    ) -> Result<(), CudaError> {
        let mut size = parameters.len();
        let [end, buffer_follows, size_follows] =
            [0, 1, 2].map(std::ptr::without_provenance_mut::<c_void>);
        let mut extra = [
            buffer_follows,
            parameters.as_ptr().cast_mut().cast(),
            size_follows,
            (&raw mut size).cast(),
            end,
        ];
        let mut early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks[0] as u32,
            gridDimY: grid.blocks[1] as u32,
            gridDimZ: grid.blocks[2] as u32,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: self.bound()?,
            attrs: &mut early,
            numAttrs: grid.starts_early.into(),
        };
        // SAFETY: the driver copies the parameters before it returns. The only host memory that a
        // kernel can reach is `Pinned`, whose owner leaves it alone while the kernel is queued.
        Ok(unsafe {
            sys::cuLaunchKernelEx(&config, function.raw.raw, null_mut(), extra.as_mut_ptr())
        }
        .result()?)
    }

    /// Records what `launches` queues, without running it.
    pub fn capture(
        &mut self,
        launches: impl FnOnce(&Self) -> Result<(), CudaError>,
    ) -> Result<Graph, CudaError> {
        let stream = self.bound()?;
        // SAFETY: the capture that starts here ends here, even if a launch fails.
        unsafe {
            result::stream::begin_capture(
                stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
            )?;
            let launched = launches(self);
            let captured = result::stream::end_capture(stream)
                .map(|raw| self.own(raw, result::graph::destroy));
            let (captured, mut raw) =
                (launched.and(captured.map_err(CudaError::from))?, null_mut());
            sys::cuGraphInstantiateWithFlags(&mut raw, captured.raw, 0).result()?;
            Ok(Graph(self.own(raw, result::graph::exec_destroy)))
        }
    }

    pub fn replay(&self, graph: &Graph) -> Result<(), CudaError> {
        // SAFETY: as for `launch`.
        Ok(unsafe { result::graph::launch(graph.0.raw, self.bound()?) }?)
    }
}

impl Buffer {
    pub fn address(&self) -> u64 {
        self.0.raw
    }
}

impl<T: Pod> Pinned<T> {
    /// The host and the device share one address space.
    pub fn address(&self) -> u64 {
        self.memory.raw.addr() as u64
    }

    /// For use while no queued kernel names it.
    pub fn contents(&mut self) -> &mut [T] {
        // SAFETY: the allocation holds `length` initialised elements, and `self` is borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.memory.raw.cast(), self.length) }
    }
}

impl Pinned<u32> {
    /// Its first words, which running kernels may share, and the rest, which those words guard.
    pub fn split<const SHARED: usize>(&mut self) -> (&[AtomicU32; SHARED], &mut [u32]) {
        let (first, rest) = (self.memory.raw.cast::<u32>(), self.length.strict_sub(SHARED));
        // SAFETY: both lie within the allocation and apart, and an atomic is laid out as its integer.
        unsafe { (&*first.cast(), std::slice::from_raw_parts_mut(first.add(SHARED), rest)) }
    }
}

impl PinnedPart {
    fn start(&self) -> *mut u8 {
        self.whole.memory.raw.cast::<u8>().wrapping_add(self.range.start)
    }
}

impl Deref for PinnedPart {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is initialised, lies within the allocation and overlaps no other part.
        unsafe { std::slice::from_raw_parts(self.start(), self.range.len()) }
    }
}

impl DerefMut for PinnedPart {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is borrowed. Kernels only read it.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.range.len()) }
    }
}

impl Event {
    pub fn wait(&self) -> Result<(), CudaError> {
        self.0.context.bind_to_thread()?;
        // SAFETY: the event is alive.
        Ok(unsafe { result::event::synchronize(self.0.raw) }?)
    }

    /// Waits for this event, and measures from `start`. Both must be timed.
    pub fn since(&self, start: &Self) -> Result<Duration, CudaError> {
        self.wait()?;
        // SAFETY: both events are alive.
        let milliseconds = unsafe { result::event::elapsed(start.0.raw, self.0.raw) }?;
        Ok(Duration::from_secs_f32(milliseconds / 1e3))
    }
}
