//! The device that is a CPU. `kernels/emulator.h` says how it runs a kernel.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use libloading::Library;
use twinfer_model::Bytes;
use twinfer_model::backend::{BackendError, Result};

use crate::Module;
use crate::arguments::Address;
use crate::device::{Device, Launch, Properties, Work};
use crate::sources::cached;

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

/// A library keeps the state of its launch in globals, so the process loads each once and runs one launch in it at a
/// time.
type Loaded = Arc<Mutex<Library>>;
static LIBRARIES: LazyLock<Mutex<HashMap<PathBuf, Loaded>>> = LazyLock::new(Mutex::default);

/// `emulator::Launch`.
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

pub(crate) struct Emulated {
    settings: Emulator,
    allocations: Vec<(Address, Layout)>,
    libraries: HashMap<Module, Loaded>,
    graphs: Vec<Arc<[Work]>>,
}

fn unavailable(cause: impl std::fmt::Display) -> BackendError {
    BackendError::Unavailable(format!(
        "cuda-emulated compiles its kernels with g++, which failed: {cause}"
    ))
}

impl Emulated {
    pub(crate) fn new(settings: Emulator) -> Result<Self> {
        static COMPILER: LazyLock<Option<String>> = LazyLock::new(|| {
            Command::new("g++")
                .arg("--version")
                .output()
                .err()
                .map(|error| error.to_string())
        });
        COMPILER.as_ref().map_or(Ok(()), |error| {
            Err(unavailable(format!("{error}; install it")))
        })?;
        Ok(Self {
            settings,
            allocations: Vec::new(),
            libraries: HashMap::new(),
            graphs: Vec::new(),
        })
    }

    fn compile(&self, module: &Module) -> Result<PathBuf> {
        let exports = module.kernels().map(|kernel| format!("EXPORT({kernel})\n"));
        let source: String = [module.source(true, self.settings.edit)]
            .into_iter()
            .chain(exports)
            .collect();
        let mut flags = vec![
            "-std=c++20",
            "-O2",
            "-shared",
            "-fPIC",
            "-fno-strict-aliasing",
            "-fno-exceptions",
            "-fcf-protection=none",
        ];
        // The sanitizer knows nothing of fibers' stacks, and watches device and shared memory.
        flags.extend(
            ["-fsanitize=address", "--param=asan-stack=0", "-g1"]
                .into_iter()
                .filter(|_| self.settings.sanitize),
        );
        cached((&source, &flags), "so", |path| {
            let mut command = Command::new("g++");
            command
                .args(&flags)
                .args(["-xc++", "-", "-o"])
                .arg(path)
                .env_remove("LD_PRELOAD");
            let child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
            let mut child = child.map_err(unavailable)?;
            child
                .stdin
                .as_ref()
                .expect("it is piped")
                .write_all(source.as_bytes())
                .map_err(unavailable)?;
            drop(child.stdin.take());
            let output = child.wait_with_output().map_err(unavailable)?;
            if output.status.success() {
                Ok(())
            } else {
                Err(unavailable(format!(
                    "{module}\n{}",
                    String::from_utf8_lossy(&output.stderr)
                )))
            }
        })
    }

    fn library(&mut self, module: &Module) -> Result<Loaded> {
        if !self.libraries.contains_key(module) {
            let path = self.compile(module)?;
            // SAFETY: the library is built from the embedded sources, and runs nothing when it is loaded.
            let library = unsafe { Library::new(&path) }
                .map_err(|error| unavailable(format!("{error}; delete {}", path.display())))?;
            let mut loaded = LIBRARIES.lock().expect("no holder panics");
            self.libraries.insert(
                module.clone(),
                loaded
                    .entry(path)
                    .or_insert(Arc::new(Mutex::new(library)))
                    .clone(),
            );
        }
        Ok(self.libraries[module].clone())
    }

    fn run(&mut self, launch: &Launch) -> Result<()> {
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
        let (library, name) = (
            self.library(&launch.module)?,
            format!("launch_{}", launch.kernel),
        );
        let library = library.lock().expect("no holder panics");
        // SAFETY: `EXPORT` defines the function with this signature. It checks the arguments' sizes, and returns null or
        // a static string. Kernels are trusted to stay within their buffers, as they are on a GPU.
        let fault = unsafe {
            let function = library
                .get::<unsafe extern "C" fn(*const RawLaunch) -> *const c_char>(name.as_bytes())
                .map_err(unavailable)?;
            function(&raw)
                .as_ref()
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        fault.map_or(Ok(()), |fault| {
            Err(BackendError::Device(format!(
                "the kernel {} of {} failed: {fault}",
                launch.kernel, launch.module
            )))
        })
    }
}

impl Device for Emulated {
    fn properties(&self) -> Properties {
        Properties {
            name: "CUDA emulator on the CPU".into(),
            multiprocessors: 132,
            shared_bytes: 227 << 10,
            has_wgmma: true,
            memory: None,
        }
    }

    fn alloc(&mut self, bytes: usize, fill: u8) -> Result<Address> {
        let exhausted = || BackendError::OutOfMemory {
            size: Bytes(bytes as u64),
            cause: "the host refused".into(),
        };
        let layout = Layout::from_size_align(bytes.max(1), 16).map_err(|_| exhausted())?;
        // SAFETY: the size is not zero.
        let start =
            std::ptr::NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(exhausted)?;
        if fill != 0 {
            // SAFETY: it has just been allocated with this size.
            unsafe { start.write_bytes(fill, bytes) };
        }
        Ok(self
            .allocations
            .push_mut((Address(start.as_ptr() as u64), layout))
            .0)
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range lies within an allocation.
        unsafe { std::slice::from_raw_parts_mut(to.0 as *mut u8, bytes.len()) }
            .copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the range lies within an allocation.
        bytes.copy_from_slice(unsafe {
            std::slice::from_raw_parts(from.0 as *const u8, bytes.len())
        });
        Ok(())
    }

    fn launch(&mut self, work: &[Work]) -> Result<()> {
        work.iter().try_for_each(|each| match each {
            Work::Kernel(launch) => self.run(launch),
            Work::Sum(_) => Err(BackendError::alone()),
        })
    }

    fn capture(&mut self, work: Vec<Work>) -> Result<usize> {
        self.graphs.push(work.into());
        Ok(self.graphs.len() - 1)
    }

    fn replay(&mut self, graph: usize) -> Result<()> {
        self.launch(&self.graphs[graph].clone())
    }

    fn time(&mut self, work: &[Work]) -> Result<Duration> {
        work.iter()
            .filter_map(Work::module)
            .try_for_each(|module| self.library(module).map(drop))?;
        let start = Instant::now();
        self.launch(work).map(|()| start.elapsed())
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        None
    }
}

impl Drop for Emulated {
    fn drop(&mut self) {
        for &(start, layout) in &self.allocations {
            // SAFETY: it was allocated with this layout, and no kernel is running.
            unsafe { dealloc(start.0 as *mut u8, layout) };
        }
    }
}
