//! The device that is a GPU, through the CUDA driver.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{
    self, CUdevice_attribute, CUevent_flags, CUfunction_attribute, CUstreamCaptureMode,
};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaFunction, CudaGraph, CudaStream, DriverError, result,
};
use cudarc::nvrtc::Ptx;
use twinfer_model::Bytes;
use twinfer_model::backend::{AbortHandle, BackendError, Collective, Result};

use crate::arguments::Address;
use crate::device::{CudaDevice, KernelLaunch, Properties, StreamWork};
use crate::nccl::NcclRank;
use crate::sources::Module;

/// The major compute capability that brought `cp.async` and `mma.sync` on bfloat16, which the portable kernels use.
const AMPERE: i32 = 8;
/// The only major compute capability with `wgmma`.
const HOPPER: i32 = 9;

pub(crate) struct CudaGpu {
    graphs: Vec<CudaGraph>,
    /// NCCL does not let go of a communicator while a graph uses it, so this is dropped after them.
    nccl: Option<NcclRank>,
    /// The kernels of each loaded module, by name.
    functions: HashMap<Module, Vec<(&'static str, CudaFunction)>>,
    allocations: Vec<Address>,
    properties: Properties,
    /// What NVRTC compiles for, such as `sm_90a`.
    architecture: String,
    stream: Arc<CudaStream>,
    context: Arc<CudaContext>,
}

// SAFETY: a graph must not be used from two threads at once, and every use here goes through `&mut self`.
unsafe impl Send for CudaGpu {}

fn fault(error: DriverError) -> BackendError {
    BackendError::Device(format!("CUDA: {error}"))
}

fn unavailable(cause: String) -> BackendError {
    BackendError::Unavailable(format!(
        "the backend `cuda` needs an NVIDIA GPU, but {cause}; without one, use `cuda-emulated`"
    ))
}

fn driver_unavailable(error: DriverError) -> BackendError {
    unavailable(format!("the driver says {error}"))
}

fn query_properties(context: &CudaContext) -> std::result::Result<Properties, DriverError> {
    use CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as MAX_SHARED_BYTES,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as MULTIPROCESSORS,
    };
    let (major, _) = context.compute_capability()?;
    Ok(Properties {
        name: context.name()?,
        multiprocessors: context.attribute(MULTIPROCESSORS)? as usize,
        max_shared_bytes: context.attribute(MAX_SHARED_BYTES)? as usize,
        has_wgmma: major == HOPPER,
        memory: Some(Bytes(context.total_mem()? as u64)),
    })
}

/// NVRTC's name for the GPU's architecture, or an error if the GPU is too old.
fn query_architecture(context: &CudaContext) -> Result<String> {
    let (major, minor) = context.compute_capability().map_err(fault)?;
    if major < AMPERE {
        return Err(unavailable(format!(
            "of compute capability {AMPERE}.0 or later, and this one has {major}.{minor}"
        )));
    }
    let suffix = if major == HOPPER { "a" } else { "" };
    Ok(format!("sm_{major}{minor}{suffix}"))
}

impl CudaGpu {
    pub(crate) fn count() -> Result<usize> {
        // SAFETY: this only tries to load the library.
        if !unsafe { sys::is_culib_present() } {
            return Err(unavailable("its driver (libcuda) is not installed".into()));
        }
        let count = CudaContext::device_count().map_err(driver_unavailable)?;
        Ok(count as usize)
    }

    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(BackendError::Unavailable(format!(
                "the run needs at least {} GPUs, and CUDA shows {count}",
                ordinal + 1
            )));
        }
        let context = CudaContext::new(ordinal).map_err(driver_unavailable)?;
        let architecture = query_architecture(&context)?;
        let properties = query_properties(&context).map_err(fault)?;
        tracing::debug!(ordinal, architecture, "opened {}", properties.name);
        Ok(Self {
            graphs: Vec::new(),
            nccl: None,
            functions: HashMap::new(),
            allocations: Vec::new(),
            properties,
            architecture,
            stream: context.new_stream().map_err(fault)?,
            context,
        })
    }

    /// GPUs that NCCL connects.
    pub(crate) fn open_group(ordinals: Range<usize>) -> Result<Vec<Self>> {
        let mut gpus = ordinals.map(Self::open).collect::<Result<Vec<_>>>()?;
        let streams = gpus.iter().map(|gpu| gpu.stream.clone()).collect();
        for (gpu, rank) in gpus.iter_mut().zip(NcclRank::connect(streams)?) {
            gpu.nccl = Some(rank);
        }
        Ok(gpus)
    }

    /// Makes the context current, and loads the modules that `work` needs. CUDA forbids loading during a capture.
    fn prepare(&mut self, work: &[StreamWork]) -> Result<()> {
        self.context.bind_to_thread().map_err(fault)?;
        for module in work.iter().filter_map(StreamWork::module) {
            if !self.functions.contains_key(module) {
                self.load_module(module)?;
            }
        }
        Ok(())
    }

    fn load_module(&mut self, module: &Module) -> Result<()> {
        use CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as MAX_SHARED_BYTES;
        let cubin = Ptx::from_binary(module.cubin(&self.architecture)?);
        let loaded = self.context.load_module(cubin).map_err(fault)?;
        let mut functions = Vec::new();
        for name in module.kernels() {
            let function = loaded.load_function(name).map_err(fault)?;
            // Without this a block gets at most 48 KiB.
            function
                .set_attribute(MAX_SHARED_BYTES, module.shared_bytes as i32)
                .map_err(fault)?;
            functions.push((name, function));
        }
        self.functions.insert(module.clone(), functions);
        Ok(())
    }

    fn enqueue(&self, work: &[StreamWork]) -> Result<()> {
        for item in work {
            match item {
                StreamWork::Kernel(launch) => self.enqueue_kernel(launch)?,
                &StreamWork::AllReduce(mut numbers) => {
                    let nccl = self.nccl.as_ref().ok_or_else(BackendError::alone)?;
                    nccl.all_reduce(&mut numbers)?;
                }
            }
        }
        Ok(())
    }

    fn enqueue_kernel(&self, launch: &KernelLaunch) -> Result<()> {
        let (_, function) = self.functions[&launch.module]
            .iter()
            .find(|(name, _)| *name == launch.kernel)
            .expect("the module has the kernel");
        let mut arguments: Vec<_> = launch
            .arguments
            .iter()
            .map(|argument| argument.words.as_ptr().cast_mut().cast())
            .collect();
        let grid = launch.grid.map(|count| count as u32).into();
        let block = (launch.threads as u32, 1, 1);
        // SAFETY: the arguments have the kernel's layout, which the emulator checks for the same launches, and the
        // driver copies them before it returns.
        let launched = unsafe {
            result::launch_kernel(
                function.cu_function(),
                grid,
                block,
                launch.shared_bytes as u32,
                self.stream.cu_stream(),
                &mut arguments,
            )
        };
        launched.map_err(|error| {
            BackendError::Device(format!(
                "CUDA: the kernel {} of {}: {error}",
                launch.kernel, launch.module
            ))
        })
    }

    fn capture_graph(&mut self, work: &[StreamWork]) -> Result<CudaGraph> {
        self.prepare(work)?;
        self.stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            .map_err(fault)?;
        // The capture is ended even if a launch fails, or the stream would stay in it.
        let enqueued = self.enqueue(work);
        let ended = self
            .stream
            .end_capture(sys::CUgraphInstantiate_flags_enum(0));
        enqueued?;
        let Some(graph) = ended.map_err(fault)? else {
            return Err(BackendError::Device(
                "CUDA: the capture gave no graph".into(),
            ));
        };
        graph.upload().map_err(fault)?;
        self.stream.synchronize().map_err(fault)?;
        Ok(graph)
    }

    /// Replays `graph`, and returns an event that marks its end.
    fn replay_with_event(&self, graph: &CudaGraph) -> Result<CudaEvent> {
        graph.launch().map_err(fault)?;
        self.stream
            .record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
            .map_err(fault)
    }
}

impl CudaDevice for CudaGpu {
    fn properties(&self) -> Properties {
        self.properties.clone()
    }

    fn alloc(&mut self, bytes: usize, fill: u8) -> Result<Address> {
        self.context.bind_to_thread().map_err(fault)?;
        let exhausted = |error: DriverError| BackendError::OutOfMemory {
            size: Bytes(bytes as u64),
            cause: error.to_string(),
        };
        // SAFETY: the memory is filled before anything reads it.
        let start = unsafe { result::malloc_sync(bytes) }.map_err(exhausted)?;
        self.allocations.push(Address(start));
        // SAFETY: the memory has just been allocated with this size.
        unsafe { result::memset_d8_async(start, fill, bytes, self.stream.cu_stream()) }
            .map_err(fault)?;
        Ok(Address(start))
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.context.bind_to_thread().map_err(fault)?;
        // SAFETY: the range lies within an allocation. The driver stages pageable memory before it returns.
        unsafe { result::memcpy_htod_async(to.0, bytes, self.stream.cu_stream()) }.map_err(fault)
    }

    fn read(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.context.bind_to_thread().map_err(fault)?;
        // SAFETY: the range lies within an allocation, and the stream is waited for before `bytes` is given back.
        let copied = unsafe { result::memcpy_dtoh_async(bytes, from.0, self.stream.cu_stream()) };
        let synchronized = self.stream.synchronize();
        copied.and(synchronized).map_err(fault)?;
        // An aborted collective ends without an error, and leaves anything in its output.
        if let Some(nccl) = &self.nccl {
            nccl.ensure_not_aborted()?;
        }
        Ok(())
    }

    fn launch(&mut self, work: &[StreamWork]) -> Result<()> {
        self.prepare(work)?;
        self.enqueue(work)
    }

    fn capture(&mut self, work: Vec<StreamWork>) -> Result<usize> {
        let graph = self.capture_graph(&work)?;
        self.graphs.push(graph);
        Ok(self.graphs.len() - 1)
    }

    fn replay(&mut self, graph: usize) -> Result<()> {
        self.graphs[graph].launch().map_err(fault)
    }

    /// The work runs as a graph, so that the host's launches do not count. A first replay keeps the device busy while
    /// the timed one is launched.
    fn time(&mut self, work: &[StreamWork]) -> Result<Duration> {
        let graph = self.capture_graph(work)?;
        let start = self.replay_with_event(&graph)?;
        let end = self.replay_with_event(&graph)?;
        let millis = start.elapsed_ms(&end).map_err(fault)?;
        Ok(Duration::from_secs_f32(millis / 1e3))
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        let (free, _total) = self.context.mem_get_info().ok()?;
        Some(Bytes(free as u64))
    }

    fn abort_handle(&self) -> Option<AbortHandle> {
        self.nccl.as_ref().map(NcclRank::breaker)
    }
}

impl Drop for CudaGpu {
    fn drop(&mut self) {
        if self.stream.synchronize().is_err() {
            return;
        }
        for start in &self.allocations {
            // SAFETY: no kernel is running, and nothing refers to the memory any more.
            let _ = unsafe { result::free_sync(start.0) };
        }
    }
}
