//! The device that is a CPU. `kernels/emulator.h` says how it runs a kernel.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

use twinfer_model::Bytes;
use twinfer_model::backend::{BackendError, BufferAddress, Result};

use crate::arguments::Address;
use crate::device::{CudaDevice, Execution, KernelLaunch, Properties, StreamWork};
use crate::emulate::{self, Launch, Program};
use crate::hardware::VECTOR_BYTES;
use crate::overrides::KernelSources;
use crate::parallel::compile_each;
use crate::sources::Module;

/// How kernels are emulated.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Emulator {
    /// Whether blocks, warps and lanes run from last to first.
    pub reversed: bool,
    /// Whether kernels are built with AddressSanitizer. The process must have been started with its library preloaded.
    pub sanitize: bool,
    /// Text of the sources and what replaces it, to see that a planted fault is caught.
    pub edit: Option<(&'static str, &'static str)>,
}

impl Emulator {
    fn compile(&self, module: &Module, sources: &KernelSources) -> Result<Program> {
        let mut source = sources.emulator_source(module);
        if let Some((from, to)) = self.edit {
            source = source.replace(from, to);
        }
        for kernel in module.kernels() {
            source += &format!("EXPORT({kernel})\n");
        }
        Program::compile_whole(&module.to_string(), &source, self.sanitize)
    }
}

/// An H100 whose memory is the host's.
pub(crate) struct EmulatedGpu {
    settings: Emulator,
    sources: KernelSources,
    allocations: Vec<(Address, Layout)>,
    programs: HashMap<Module, Program>,
    graphs: Vec<Arc<[StreamWork]>>,
}

impl EmulatedGpu {
    pub(crate) fn new(settings: Emulator) -> Result<Self> {
        emulate::compiler_version()?;
        Ok(Self {
            settings,
            sources: KernelSources::default(),
            allocations: Vec::new(),
            programs: HashMap::new(),
            graphs: Vec::new(),
        })
    }

    fn run_kernel(&self, launch: &KernelLaunch) -> Result<()> {
        let arguments: Vec<_> = launch
            .arguments
            .iter()
            .map(|argument| &bytemuck::bytes_of(&argument.words)[..argument.size])
            .collect();
        let emulated = Launch {
            grid: launch.grid,
            threads: launch.threads,
            shared_bytes: launch.shared_bytes,
            reversed: self.settings.reversed,
            arguments: &arguments,
        };
        let program = &self.programs[&launch.module];
        // SAFETY: the memory is this device's. Kernels are trusted to stay within their buffers, as they are on a GPU.
        unsafe { program.launch_in_stream(launch.kernel, &emulated, launch.overlaps_previous) }
    }
}

impl CudaDevice for EmulatedGpu {
    fn properties(&self) -> Properties {
        Properties::h100("CUDA emulator on the CPU", Execution::Emulated)
    }

    fn alloc(&mut self, bytes: usize, fill: u8) -> Result<Address> {
        let exhausted = || BackendError::OutOfMemory {
            size: Bytes(bytes as u64),
            cause: "the host refused".into(),
        };
        let layout =
            Layout::from_size_align(bytes.max(1), VECTOR_BYTES).map_err(|_| exhausted())?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(exhausted)?;
        if fill != 0 {
            // SAFETY: the memory has just been allocated with this size.
            unsafe { start.write_bytes(fill, bytes) };
        }
        let address = Address(start.as_ptr() as u64);
        self.allocations.push((address, layout));
        Ok(address)
    }

    fn expose(&self, start: Address) -> Option<BufferAddress> {
        // SAFETY: an allocation is in the host's memory, and lives as long as the device.
        Some(unsafe { BufferAddress::new(start.0, None) })
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range lies within an allocation.
        let memory = unsafe { std::slice::from_raw_parts_mut(to.0 as *mut u8, bytes.len()) };
        memory.copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the range lies within an allocation.
        let memory = unsafe { std::slice::from_raw_parts(from.0 as *const u8, bytes.len()) };
        bytes.copy_from_slice(memory);
        Ok(())
    }

    fn set_sources(&mut self, sources: KernelSources) {
        self.sources = sources;
        self.programs.clear();
    }

    fn load_modules(&mut self, work: &[StreamWork]) -> Result<()> {
        let modules = work.iter().filter_map(StreamWork::module);
        let missing = modules.filter(|module| !self.programs.contains_key(module));
        let compile = |module: &Module| self.settings.compile(module, &self.sources);
        let programs = compile_each(missing, compile)?;
        self.programs.extend(programs);
        Ok(())
    }

    fn launch(&mut self, work: &[StreamWork]) -> Result<()> {
        self.load_modules(work)?;
        for item in work {
            match item {
                StreamWork::Kernel(launch) => self.run_kernel(launch)?,
                StreamWork::AllReduce(_) => return Err(BackendError::alone()),
            }
        }
        Ok(())
    }

    fn capture(&mut self, work: Vec<StreamWork>) -> Result<usize> {
        self.graphs.push(work.into());
        Ok(self.graphs.len() - 1)
    }

    fn replay(&mut self, graph: usize) -> Result<()> {
        let work = self.graphs[graph].clone();
        self.launch(&work)
    }

    fn time(&mut self, work: &[StreamWork]) -> Result<Duration> {
        self.load_modules(work)?;
        let start = Instant::now();
        self.launch(work)?;
        Ok(start.elapsed())
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        None
    }
}

impl Drop for EmulatedGpu {
    fn drop(&mut self) {
        for &(start, layout) in &self.allocations {
            // SAFETY: the memory was allocated with this layout, and no kernel is running.
            unsafe { dealloc(start.0 as *mut u8, layout) };
        }
    }
}
