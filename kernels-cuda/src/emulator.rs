//! The device that is a CPU. `kernels/emulator.h` says how it runs a kernel.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use libloading::Library;
use twinfer_model::Bytes;
use twinfer_model::backend::{BackendError, Result};

use crate::arguments::Address;
use crate::cache;
use crate::device::{CudaDevice, KernelLaunch, Properties, StreamWork};
use crate::hardware::{VECTOR_BYTES, h100};
use crate::sources::Module;

const COMPILER_FLAGS: [&str; 7] = [
    "-std=c++20",
    "-O2",
    "-shared",
    "-fPIC",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fcf-protection=none",
];
/// The sanitizer knows nothing of fibers' stacks, so it watches only device and shared memory.
const SANITIZER_FLAGS: [&str; 3] = ["-fsanitize=address", "--param=asan-stack=0", "-g1"];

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
    /// The shared library that `module` compiles to, with a function `launch_<kernel>` for each kernel.
    fn compile(&self, module: &Module) -> Result<PathBuf> {
        let mut source = module.emulator_source();
        if let Some((from, to)) = self.edit {
            source = source.replace(from, to);
        }
        for kernel in module.kernels() {
            source += &format!("EXPORT({kernel})\n");
        }
        let mut flags = COMPILER_FLAGS.to_vec();
        if self.sanitize {
            flags.extend(SANITIZER_FLAGS);
        }
        cache::get_or_compile(module, (&source, &flags), "so", |path| {
            run_compiler(module, &source, &flags, path)
        })
    }
}

fn unavailable(cause: impl std::fmt::Display) -> BackendError {
    BackendError::Unavailable(format!(
        "cuda-emulated compiles its kernels with g++, which failed: {cause}"
    ))
}

fn require_compiler() -> Result<()> {
    static ERROR: LazyLock<Option<std::io::Error>> =
        LazyLock::new(|| Command::new("g++").arg("--version").output().err());
    match &*ERROR {
        Some(error) => Err(unavailable(format!("{error}; install it"))),
        None => Ok(()),
    }
}

fn run_compiler(module: &Module, source: &str, flags: &[&str], library: &Path) -> Result<()> {
    let mut compiler = Command::new("g++")
        .args(flags)
        .args(["-xc++", "-", "-o"])
        .arg(library)
        .env_remove("LD_PRELOAD")
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(unavailable)?;
    let mut stdin = compiler.stdin.take().expect("stdin is piped");
    stdin.write_all(source.as_bytes()).map_err(unavailable)?;
    drop(stdin);
    let output = compiler.wait_with_output().map_err(unavailable)?;
    if !output.status.success() {
        let messages = String::from_utf8_lossy(&output.stderr);
        return Err(unavailable(format!("{module}\n{messages}")));
    }
    Ok(())
}

/// A library keeps the state of its launch in globals, so the process runs one launch in it at a time.
type SharedLibrary = Arc<Mutex<Library>>;

/// Loads a library, or shares it with the devices of this process that already have.
fn load_library(path: PathBuf) -> Result<SharedLibrary> {
    static LOADED: LazyLock<Mutex<HashMap<PathBuf, SharedLibrary>>> = LazyLock::new(Mutex::default);
    // SAFETY: the library is built from the embedded sources, and runs nothing when it is loaded.
    let library = unsafe { Library::new(&path) }
        .map_err(|error| unavailable(format!("{error}; delete {}", path.display())))?;
    let mut loaded = LOADED.lock().expect("no holder panics");
    let shared = loaded
        .entry(path)
        .or_insert_with(|| Arc::new(Mutex::new(library)));
    Ok(shared.clone())
}

/// `emulator::Launch` in `emulator.h`.
#[repr(C)]
struct RawLaunch {
    grid: [i32; 3],
    threads: i32,
    shared_bytes: i32,
    reversed: i32,
    argument_count: i32,
    arguments: *const *const u64,
    argument_sizes: *const i32,
}

/// What `EXPORT` in `emulator.h` defines. It returns null, or a static string that names the fault.
type LaunchFunction = unsafe extern "C" fn(*const RawLaunch) -> *const c_char;

/// An H100 whose memory is the host's.
pub(crate) struct EmulatedGpu {
    settings: Emulator,
    allocations: Vec<(Address, Layout)>,
    libraries: HashMap<Module, SharedLibrary>,
    graphs: Vec<Arc<[StreamWork]>>,
}

impl EmulatedGpu {
    pub(crate) fn new(settings: Emulator) -> Result<Self> {
        require_compiler()?;
        Ok(Self {
            settings,
            allocations: Vec::new(),
            libraries: HashMap::new(),
            graphs: Vec::new(),
        })
    }

    fn library(&mut self, module: &Module) -> Result<SharedLibrary> {
        if let Some(library) = self.libraries.get(module) {
            return Ok(library.clone());
        }
        let library = load_library(self.settings.compile(module)?)?;
        self.libraries.insert(module.clone(), library.clone());
        Ok(library)
    }

    fn run_kernel(&mut self, launch: &KernelLaunch) -> Result<()> {
        let (pointers, sizes): (Vec<_>, Vec<_>) = launch
            .arguments
            .iter()
            .map(|argument| (argument.words.as_ptr(), argument.size as i32))
            .unzip();
        let raw = RawLaunch {
            grid: launch.grid.map(|count| count as i32),
            threads: launch.threads as i32,
            shared_bytes: launch.shared_bytes as i32,
            reversed: self.settings.reversed.into(),
            argument_count: sizes.len() as i32,
            arguments: pointers.as_ptr(),
            argument_sizes: sizes.as_ptr(),
        };
        let symbol = format!("launch_{}", launch.kernel);
        let library = self.library(&launch.module)?;
        let library = library.lock().expect("no holder panics");
        // SAFETY: `EXPORT` defines the function with this signature.
        let function =
            unsafe { library.get::<LaunchFunction>(symbol.as_bytes()) }.map_err(unavailable)?;
        // SAFETY: the function checks the arguments' sizes. Kernels are trusted to stay within their buffers, as they
        // are on a GPU.
        let fault = unsafe { function(&raw) };
        if fault.is_null() {
            return Ok(());
        }
        // SAFETY: what is not null is a static string.
        let fault = unsafe { CStr::from_ptr(fault) }.to_string_lossy();
        Err(BackendError::Device(format!(
            "the kernel {} of {} failed: {fault}",
            launch.kernel, launch.module
        )))
    }
}

impl CudaDevice for EmulatedGpu {
    fn properties(&self) -> Properties {
        Properties {
            name: "CUDA emulator on the CPU".into(),
            multiprocessors: h100::MULTIPROCESSORS,
            max_shared_bytes: h100::MAX_SHARED_BYTES_PER_BLOCK,
            has_wgmma: true,
            memory: None,
        }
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

    fn launch(&mut self, work: &[StreamWork]) -> Result<()> {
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
        for module in work.iter().filter_map(StreamWork::module) {
            self.library(module)?;
        }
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
