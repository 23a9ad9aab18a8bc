//! The device that is a GPU, through the CUDA driver.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{
    self, CUdevice_attribute, CUevent_flags, CUfunction_attribute, CUstreamCaptureMode,
};
use cudarc::driver::{CudaContext, CudaFunction, CudaGraph, CudaStream, DriverError, result};
use cudarc::nvrtc::Ptx;
use twinfer_model::Bytes;
use twinfer_model::backend::{BackendError, Breaker, Collective, Result};

use crate::Module;
use crate::arguments::Address;
use crate::device::{Device, Properties, Work};
use crate::nccl::Nccl;

pub(crate) struct Gpu {
    graphs: Vec<CudaGraph>,
    /// NCCL does not let go of a communicator while a graph uses it, so this is dropped after them.
    nccl: Option<Nccl>,
    functions: HashMap<Module, Vec<(&'static str, CudaFunction)>>,
    allocations: Vec<Address>,
    properties: Properties,
    architecture: String,
    stream: Arc<CudaStream>,
    context: Arc<CudaContext>,
}

// SAFETY: a graph must not be used from two threads at once, and every use here goes through `&mut self`.
unsafe impl Send for Gpu {}

fn fault(error: DriverError) -> BackendError {
    BackendError::Device(format!("CUDA: {error}"))
}

fn unavailable(cause: String) -> BackendError {
    BackendError::Unavailable(format!(
        "the backend `cuda` needs an NVIDIA GPU, but {cause}; without one, use `cuda-emulated`"
    ))
}

impl Gpu {
    pub(crate) fn count() -> Result<usize> {
        // SAFETY: it only tries to load the library.
        if !unsafe { sys::is_culib_present() } {
            return Err(unavailable("its driver (libcuda) is not installed".into()));
        }
        CudaContext::device_count()
            .map(|count| count as usize)
            .map_err(|error| unavailable(format!("the driver says {error}")))
    }

    pub(crate) fn group(ordinals: Range<usize>) -> Result<Vec<Self>> {
        let mut gpus = ordinals.map(Self::open).collect::<Result<Vec<_>>>()?;
        let ends = Nccl::connect(gpus.iter().map(|gpu| gpu.stream.clone()).collect())?;
        gpus.iter_mut()
            .zip(ends)
            .for_each(|(gpu, nccl)| gpu.nccl = Some(nccl));
        Ok(gpus)
    }

    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(BackendError::Unavailable(format!(
                "the run needs at least {} GPUs, and CUDA shows {count}",
                ordinal + 1
            )));
        }
        let context = CudaContext::new(ordinal)
            .map_err(|error| unavailable(format!("the driver says {error}")))?;
        let (major, minor) = context.compute_capability().map_err(fault)?;
        if major < 8 {
            return Err(unavailable(format!(
                "of compute capability 8.0 or later, and this one has {major}.{minor}"
            )));
        }
        let attribute = |which| {
            context
                .attribute(which)
                .map(|value| value as usize)
                .map_err(fault)
        };
        let properties = Properties {
            name: context.name().map_err(fault)?,
            multiprocessors: attribute(
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )?,
            shared_bytes: attribute(
                CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            has_wgmma: major == 9,
            memory: Some(Bytes(context.total_mem().map_err(fault)? as u64)),
        };
        let (stream, architecture) = (
            context.new_stream().map_err(fault)?,
            format!("sm_{major}{minor}{}", if major == 9 { "a" } else { "" }),
        );
        Ok(Self {
            graphs: Vec::new(),
            nccl: None,
            functions: HashMap::new(),
            allocations: Vec::new(),
            properties,
            architecture,
            stream,
            context,
        })
    }

    /// Loads the modules, which may not happen during a capture.
    fn prepare(&mut self, work: &[Work]) -> Result<()> {
        self.context.bind_to_thread().map_err(fault)?;
        for module in work.iter().filter_map(Work::module) {
            if self.functions.contains_key(module) {
                continue;
            }
            let loaded = self
                .context
                .load_module(Ptx::from_binary(module.cubin(&self.architecture)?))
                .map_err(fault)?;
            let function = |name: &'static str| {
                let function = loaded.load_function(name)?;
                function.set_attribute(
                    CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    module.shared_bytes as i32,
                )?;
                Ok((name, function))
            };
            self.functions.insert(
                module.clone(),
                module
                    .kernels()
                    .map(function)
                    .collect::<std::result::Result<_, _>>()
                    .map_err(fault)?,
            );
        }
        Ok(())
    }

    fn enqueue(&self, work: &Work) -> Result<()> {
        let launch = match work {
            Work::Kernel(launch) => launch,
            &Work::Sum(mut sum) => {
                return self
                    .nccl
                    .as_ref()
                    .ok_or_else(BackendError::alone)?
                    .all_reduce(&mut sum);
            }
        };
        let (_, function) = self.functions[&launch.module]
            .iter()
            .find(|(name, _)| *name == launch.kernel)
            .expect("the module has the kernel");
        let mut arguments: Vec<_> = launch
            .arguments
            .iter()
            .map(|argument| argument.words.as_ptr().cast_mut().cast())
            .collect();
        let (grid, block) = (
            launch.grid.map(|count| count as u32).into(),
            (launch.threads as u32, 1, 1),
        );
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

    fn record(&mut self, work: &[Work]) -> Result<CudaGraph> {
        self.prepare(work)?;
        self.stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            .map_err(fault)?;
        let enqueued = work.iter().try_for_each(|each| self.enqueue(each));
        let ended = self
            .stream
            .end_capture(sys::CUgraphInstantiate_flags_enum(0))
            .map_err(fault);
        let graph = enqueued
            .and(ended)?
            .ok_or_else(|| BackendError::Device("CUDA: the capture gave no graph".into()))?;
        graph
            .upload()
            .and_then(|()| self.stream.synchronize())
            .map_err(fault)?;
        Ok(graph)
    }
}

impl Device for Gpu {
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
        // SAFETY: it has just been allocated with this size.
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
        // SAFETY: the range lies within an allocation, and the copy has ended when this returns.
        unsafe { result::memcpy_dtoh_async(bytes, from.0, self.stream.cu_stream()) }
            .and(self.stream.synchronize())
            .map_err(fault)?;
        // An aborted collective ends without an error, and leaves anything in its output.
        self.nccl.as_ref().map_or(Ok(()), Nccl::check)
    }

    fn launch(&mut self, work: &[Work]) -> Result<()> {
        self.prepare(work)?;
        work.iter().try_for_each(|each| self.enqueue(each))
    }

    fn capture(&mut self, work: Vec<Work>) -> Result<usize> {
        let graph = self.record(&work)?;
        self.graphs.push(graph);
        Ok(self.graphs.len() - 1)
    }

    fn replay(&mut self, graph: usize) -> Result<()> {
        self.graphs[graph].launch().map_err(fault)
    }

    /// As a graph, so that the host's launches do not count. A first replay keeps the device busy meanwhile.
    fn time(&mut self, work: &[Work]) -> Result<Duration> {
        let graph = self.record(work)?;
        let replay = || {
            graph.launch().and_then(|()| {
                self.stream
                    .record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
            })
        };
        let millis = replay()
            .and_then(|start| start.elapsed_ms(&replay()?))
            .map_err(fault)?;
        Ok(Duration::from_secs_f32(millis / 1e3))
    }

    fn breaker(&self) -> Option<Breaker> {
        self.nccl.as_ref().map(Nccl::breaker)
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        self.context
            .mem_get_info()
            .ok()
            .map(|(free, _)| Bytes(free as u64))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.stream.synchronize().is_ok() {
            // SAFETY: no kernel is running, and nothing refers to the memory any more.
            self.allocations
                .iter()
                .for_each(|start| _ = unsafe { result::free_sync(start.0) });
        }
    }
}
