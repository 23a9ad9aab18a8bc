//! What a GPU and its emulator have in common: memory, and a stream that takes launches.

use std::time::Duration;

use twinfer_model::backend::{AbortHandle, BufferAddress, Result};
use twinfer_model::{Bytes, Dtype};

use crate::arguments::{Address, Argument};
use crate::hardware::h100;
use crate::overrides::KernelSources;
use crate::sources::Module;
use crate::tensor_map::TensorMap;

/// One kernel launch.
#[derive(Clone, Debug)]
pub(crate) struct KernelLaunch {
    pub(crate) module: Module,
    pub(crate) kernel: &'static str,
    /// Blocks along x, y and z.
    pub(crate) grid: [usize; 3],
    /// Threads in a block.
    pub(crate) threads: usize,
    /// The dynamic shared memory of a block, at most that of the module.
    pub(crate) shared_bytes: usize,
    pub(crate) arguments: Vec<Argument>,
    /// Programmatic dependent launch: it may start before the kernel ahead of it has ended, and waits for that
    /// kernel's results by itself. It needs compute capability 9.0.
    pub(crate) overlaps_previous: bool,
}

impl KernelLaunch {
    /// A launch with all the shared memory of its module.
    pub(crate) fn new(
        module: Module,
        kernel: &'static str,
        grid: [usize; 3],
        threads: usize,
        arguments: &[Argument],
    ) -> Self {
        Self {
            shared_bytes: module.shared_bytes,
            module,
            kernel,
            grid,
            threads,
            arguments: arguments.into(),
            overlaps_previous: false,
        }
    }

    /// For a kernel that needs less than its module's largest, so that more of its blocks fit on a multiprocessor.
    pub(crate) fn with_shared_bytes(self, shared_bytes: usize) -> Self {
        Self {
            shared_bytes,
            ..self
        }
    }
}

/// An all-reduce of `count` numbers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceAllReduce {
    pub(crate) from: Address,
    pub(crate) to: Address,
    pub(crate) count: usize,
    pub(crate) dtype: Dtype,
}

/// What goes on a stream.
#[derive(Clone, Debug)]
pub(crate) enum StreamWork {
    Kernel(KernelLaunch),
    AllReduce(DeviceAllReduce),
}

impl StreamWork {
    pub(crate) fn kernel(&self) -> Option<&KernelLaunch> {
        match self {
            Self::Kernel(launch) => Some(launch),
            Self::AllReduce(_) => None,
        }
    }

    pub(crate) fn module(&self) -> Option<&Module> {
        self.kernel().map(|launch| &launch.module)
    }
}

/// What the choice of kernels and grids depends on.
#[derive(Clone, Debug)]
pub(crate) struct Properties {
    pub(crate) name: String,
    pub(crate) multiprocessors: usize,
    /// Of one block.
    pub(crate) max_shared_bytes: usize,
    pub(crate) has_wgmma: bool,
    pub(crate) execution: Execution,
    /// `None` unless it is a real GPU.
    pub(crate) memory: Option<Bytes>,
}

/// What becomes of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Execution {
    Gpu,
    Emulated,
    DryRun,
}

impl Properties {
    /// Those of a stand-in for an H100.
    pub(crate) fn h100(name: &str, execution: Execution) -> Self {
        Self {
            name: name.into(),
            multiprocessors: h100::MULTIPROCESSORS,
            max_shared_bytes: h100::MAX_SHARED_BYTES_PER_BLOCK,
            has_wgmma: true,
            execution,
            memory: None,
        }
    }
}

/// A GPU or its emulator. Everything takes effect in order, on one stream.
pub(crate) trait CudaDevice: Send {
    fn properties(&self) -> Properties;

    /// Memory with `fill` in every byte, which lives as long as the device.
    fn alloc(&mut self, bytes: usize, fill: u8) -> Result<Address>;

    /// The caller sees to it that the range lies within an allocation.
    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()>;

    /// Waits for all work. The caller sees to it that the range lies within an allocation.
    fn read(&mut self, from: Address, bytes: &mut [u8]) -> Result<()>;

    /// Where the allocation that begins at `start` lies, if the device has real memory.
    fn expose(&self, _start: Address) -> Option<BufferAddress> {
        None
    }

    /// The argument that tells a kernel's TMA copies of `map`.
    fn tensor_map(&self, map: &TensorMap) -> Result<Argument> {
        Ok(map.for_emulator())
    }

    /// What modules are compiled from, from now on.
    fn set_sources(&mut self, _sources: KernelSources) {}

    /// Compiles, all at once, and loads the modules of `work` that the device lacks.
    fn load_modules(&mut self, work: &[StreamWork]) -> Result<()>;

    fn launch(&mut self, work: &[StreamWork]) -> Result<()>;

    /// Freezes the launches, with their geometry and arguments, and returns the graph's number.
    fn capture(&mut self, work: Vec<StreamWork>) -> Result<usize>;

    fn replay(&mut self, graph: usize) -> Result<()>;

    /// Runs the work and measures it, leaving out the time to compile.
    fn time(&mut self, work: &[StreamWork]) -> Result<Duration>;

    fn free_memory(&mut self) -> Option<Bytes>;

    /// `None` unless the device is one rank of a group.
    fn abort_handle(&self) -> Option<AbortHandle> {
        None
    }
}
