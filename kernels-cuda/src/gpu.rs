//! The device that is a GPU, through the CUDA driver.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags, CUlaunchAttributeID, CUstreamCaptureMode};
use cudarc::driver::{CudaEvent, CudaGraph, CudaStream, DriverError, result};
use twinfer_model::Bytes;
use twinfer_model::backend::{AbortHandle, BackendError, BufferAddress, Result};

use crate::arguments::{Address, Argument};
use crate::context::{Functions, GpuContext, fault};
use crate::device::{CudaDevice, KernelLaunch, Properties, StreamWork};
use crate::group::{Collectives, Rank, RankStream, Stream};
use crate::nccl::NcclCommunicator;
use crate::overrides::KernelSources;
use crate::parallel::compile_each;
use crate::sources::Module;
use crate::tensor_map::TensorMap;

pub(crate) struct CudaGpu {
    graphs: Vec<(CudaGraph, Collectives)>,
    /// NCCL does not let go of a communicator while a graph uses it, so this is dropped after them.
    queue: RankStream<Arc<CudaStream>, NcclCommunicator>,
    sources: KernelSources,
    functions: HashMap<Module, Functions>,
    allocations: Vec<Address>,
    context: Arc<GpuContext>,
}

// SAFETY: a graph must not be used from two threads at once, and every use here goes through `&mut self`.
unsafe impl Send for CudaGpu {}

impl Stream for Arc<CudaStream> {
    fn wait_until_idle(&self) -> Result<()> {
        self.synchronize().map_err(fault)
    }
}

fn collectives_in(work: &[StreamWork]) -> Collectives {
    if work.iter().all(|item| item.kernel().is_some()) {
        Collectives::Absent
    } else {
        Collectives::Present
    }
}

/// Lets a kernel start before the one ahead of it on the stream has ended. In a capture it makes a programmatic edge.
fn programmatic_dependent_launch() -> sys::CUlaunchAttribute {
    let mut value = sys::CUlaunchAttributeValue { pad: [0; _] };
    value.programmaticStreamSerializationAllowed = 1;
    sys::CUlaunchAttribute {
        id: CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; _],
        value,
    }
}

impl CudaGpu {
    pub(crate) fn open(ordinal: usize) -> Result<Self> {
        let context = GpuContext::get(ordinal)?;
        let stream = context.cuda.new_stream().map_err(fault)?;
        Ok(Self {
            graphs: Vec::new(),
            queue: RankStream { rank: None, stream },
            sources: KernelSources::default(),
            functions: HashMap::new(),
            allocations: Vec::new(),
            context,
        })
    }

    /// GPUs that NCCL connects.
    pub(crate) fn open_group(ordinals: Range<usize>) -> Result<Vec<Self>> {
        let mut gpus = ordinals.map(Self::open).collect::<Result<Vec<_>>>()?;
        let streams: Vec<_> = gpus.iter().map(|gpu| gpu.stream().clone()).collect();
        let ranks = Rank::connect(NcclCommunicator::start_group(&streams)?)?;
        tracing::info!("connected {} GPUs through NCCL", ranks.len());
        for (gpu, rank) in gpus.iter_mut().zip(ranks) {
            gpu.queue.rank = Some(rank);
        }
        Ok(gpus)
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.queue.stream
    }

    fn make_current(&self) -> Result<()> {
        self.context.cuda.bind_to_thread().map_err(fault)
    }

    fn enqueue(&self, work: &[StreamWork]) -> Result<()> {
        for item in work {
            match item {
                StreamWork::Kernel(launch) => self.enqueue_kernel(launch)?,
                StreamWork::AllReduce(numbers) => {
                    let rank = self.queue.rank.as_ref().ok_or_else(BackendError::alone)?;
                    rank.call(|nccl| nccl.start_all_reduce(numbers))?;
                }
            }
        }
        Ok(())
    }

    fn enqueue_kernel(&self, launch: &KernelLaunch) -> Result<()> {
        let function = self.functions[&launch.module][launch.kernel].cu_function();
        let mut arguments: Vec<_> = launch
            .arguments
            .iter()
            .map(|argument| argument.words.as_ptr().cast_mut().cast())
            .collect();
        let mut attributes = Vec::new();
        if launch.overlaps_previous {
            attributes.push(programmatic_dependent_launch());
        }
        let [x, y, z] = launch.grid.map(|count| count as u32);
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.stream().cu_stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: the arguments have the kernel's layout, which the emulator checks for the same launches, and the
        // driver copies them and the attributes before it returns.
        let launched =
            unsafe { sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), null_mut()) };
        launched.result().map_err(|error| {
            BackendError::Device(format!(
                "CUDA: the kernel {} of {}: {error}",
                launch.kernel, launch.module
            ))
        })
    }

    /// CUDA forbids loading during a capture. NCCL may connect to its peers in one, so the ranks meet for it.
    fn capture_graph(&mut self, work: &[StreamWork]) -> Result<CudaGraph> {
        self.load_modules(work)?;
        let capture = || {
            self.queue
                .enqueue(collectives_in(work), || self.record(work))
        };
        self.queue.when_idle(capture)
    }

    fn record(&self, work: &[StreamWork]) -> Result<CudaGraph> {
        let stream = self.stream();
        stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            .map_err(fault)?;
        // The capture is ended even if a launch fails, or the stream would stay in it.
        let enqueued = self.enqueue(work);
        let ended = stream.end_capture(sys::CUgraphInstantiate_flags_enum(0));
        enqueued?;
        let Some(graph) = ended.map_err(fault)? else {
            return Err(BackendError::Device(
                "CUDA: the capture gave no graph".into(),
            ));
        };
        graph.upload().map_err(fault)?;
        stream.wait_until_idle()?;
        Ok(graph)
    }

    /// Replays `graph`, and returns an event that marks its end.
    fn replay_with_event(&self, graph: &CudaGraph) -> Result<CudaEvent> {
        graph.launch().map_err(fault)?;
        self.stream()
            .record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))
            .map_err(fault)
    }
}

impl CudaDevice for CudaGpu {
    fn properties(&self) -> Properties {
        self.context.properties.clone()
    }

    fn alloc(&mut self, bytes: usize, fill: u8) -> Result<Address> {
        self.make_current()?;
        let exhausted = |error: DriverError| BackendError::OutOfMemory {
            size: Bytes(bytes as u64),
            cause: error.to_string(),
        };
        // SAFETY: the memory is filled before anything reads it.
        let allocate = || unsafe { result::malloc_sync(bytes) }.map_err(exhausted);
        let start = self.queue.when_idle(allocate)?;
        self.allocations.push(Address(start));
        // SAFETY: the memory has just been allocated with this size.
        unsafe { result::memset_d8_async(start, fill, bytes, self.stream().cu_stream()) }
            .map_err(fault)?;
        Ok(Address(start))
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.make_current()?;
        // SAFETY: the range lies within an allocation. The driver stages pageable memory before it returns.
        unsafe { result::memcpy_htod_async(to.0, bytes, self.stream().cu_stream()) }.map_err(fault)
    }

    fn read(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.make_current()?;
        // SAFETY: the range lies within an allocation, and the stream is waited for before `bytes` is given back.
        let copied = unsafe { result::memcpy_dtoh_async(bytes, from.0, self.stream().cu_stream()) };
        let synchronized = self.stream().synchronize();
        copied.and(synchronized).map_err(fault)?;
        // An aborted collective ends without an error, and leaves anything in its output.
        if let Some(rank) = &self.queue.rank {
            rank.ensure_not_aborted()?;
        }
        Ok(())
    }

    fn expose(&self, start: Address) -> Option<BufferAddress> {
        let ordinal = self.context.cuda.ordinal() as u32;
        // SAFETY: an allocation lives as long as the device.
        Some(unsafe { BufferAddress::new(start.0, Some(ordinal)) })
    }

    fn tensor_map(&self, map: &TensorMap) -> Result<Argument> {
        self.make_current()?;
        map.for_driver().map_err(fault)
    }

    fn set_sources(&mut self, sources: KernelSources) {
        self.sources = sources;
        self.functions.clear();
    }

    fn load_modules(&mut self, work: &[StreamWork]) -> Result<()> {
        self.make_current()?;
        let context = &self.context;
        let sources = &self.sources;
        let mut missing = BTreeSet::new();
        for module in work.iter().filter_map(StreamWork::module) {
            if self.functions.contains_key(module) || missing.contains(module) {
                continue;
            }
            if let Some(functions) = context.loaded(module, sources) {
                self.functions.insert(module.clone(), functions);
            } else {
                missing.insert(module);
            }
        }
        let compile = |module: &Module| module.compile_cached(sources, &context.architecture);
        for (module, compiled) in compile_each(missing, compile)? {
            let load = || context.load(&module, sources, compiled.cubin);
            let functions = self.queue.when_idle(load)?;
            self.functions.insert(module, functions);
        }
        Ok(())
    }

    fn launch(&mut self, work: &[StreamWork]) -> Result<()> {
        self.load_modules(work)?;
        self.queue
            .enqueue(collectives_in(work), || self.enqueue(work))
    }

    fn capture(&mut self, work: Vec<StreamWork>) -> Result<usize> {
        let graph = self.capture_graph(&work)?;
        self.graphs.push((graph, collectives_in(&work)));
        Ok(self.graphs.len() - 1)
    }

    fn replay(&mut self, graph: usize) -> Result<()> {
        let (graph, collectives) = &self.graphs[graph];
        self.queue
            .enqueue(*collectives, || graph.launch().map_err(fault))
    }

    /// The work runs as a graph, so that the host's launches do not count. A first replay keeps the device busy while
    /// the timed one is launched.
    fn time(&mut self, work: &[StreamWork]) -> Result<Duration> {
        let graph = self.capture_graph(work)?;
        let replay_twice = || {
            Ok([
                self.replay_with_event(&graph)?,
                self.replay_with_event(&graph)?,
            ])
        };
        let [start, end] = self.queue.enqueue(collectives_in(work), replay_twice)?;
        let millis = start.elapsed_ms(&end).map_err(fault)?;
        Ok(Duration::from_secs_f32(millis / 1e3))
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        let (free, _total) = self.context.cuda.mem_get_info().ok()?;
        Some(Bytes(free as u64))
    }

    fn abort_handle(&self) -> Option<AbortHandle> {
        self.queue.rank.as_ref().map(Rank::abort_handle)
    }
}

impl Drop for CudaGpu {
    fn drop(&mut self) {
        if self.stream().synchronize().is_err() {
            self.context.forget();
            return;
        }
        for start in &self.allocations {
            // SAFETY: no kernel is running, and nothing refers to the memory any more.
            let _ = unsafe { result::free_sync(start.0) };
        }
    }
}
