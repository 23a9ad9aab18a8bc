//! CUDA source to machine code. It needs NVRTC, but no GPU and no headers.

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};
use twinfer_model::backend::{BackendError, Result};

use crate::Module;
use crate::sources::cached;

/// What NVRTC made of a source.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// The machine code.
    pub cubin: Vec<u8>,
    /// The assembler's report of each kernel's registers and spills.
    pub log: String,
}

impl Compiled {
    /// Whether any kernel spills registers.
    pub fn spills(&self) -> bool {
        self.log
            .lines()
            .any(|line| line.contains("spill stores") && !line.contains(" 0 bytes spill stores"))
    }
}

fn require_nvrtc() -> Result<()> {
    // SAFETY: it only tries to load the library.
    let present = unsafe { sys::is_culib_present() };
    let advice =
        "libnvrtc was not found; install CUDA 13, and put its lib folder on LD_LIBRARY_PATH";
    if present {
        Ok(())
    } else {
        Err(BackendError::Unavailable(advice.into()))
    }
}

/// Compiles for an architecture such as `sm_90a`, with further `options` for NVRTC.
pub fn compile_for(architecture: &str, source: &str, options: &[&str]) -> Result<Compiled> {
    require_nvrtc()?;
    let failed = |error: result::NvrtcError| BackendError::Device(format!("NVRTC: {error}"));
    let (source, target) = (
        CString::new(source).expect("sources have no NUL"),
        format!("--gpu-architecture={architecture}"),
    );
    let options = [
        &[
            target.as_str(),
            "--std=c++20",
            "--ptxas-options=-v",
            "--device-as-default-execution-space",
        ],
        options,
    ]
    .concat();
    let program = result::create_program(&source, None).map_err(failed)?;
    // SAFETY: the program is live until it is destroyed below, `source` outlives it, and the buffer has the size that
    // NVRTC asks for.
    unsafe {
        let compiled = result::compile_program(program, &options);
        let log = result::get_program_log(program)
            .map(|log| CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned())
            .unwrap_or_default();
        let (mut size, mut cubin) = (0, Vec::new());
        let fetched = compiled
            .and_then(|()| sys::nvrtcGetCUBINSize(program, &mut size).result())
            .and_then(|()| {
                cubin.resize(size, 0u8);
                sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result()
            });
        result::destroy_program(program).map_err(failed)?;
        fetched.map_err(|error| BackendError::Device(format!("NVRTC: {error}\n{log}")))?;
        Ok(Compiled { cubin, log })
    }
}

impl Module {
    /// Compiles it for an architecture such as `sm_90a`.
    pub fn compile(&self, architecture: &str) -> Result<Compiled> {
        compile_for(
            architecture,
            &self.source(false, None),
            &["--generate-line-info"],
        )
    }

    /// The same, through the cache on disk.
    pub(crate) fn cubin(&self, architecture: &str) -> Result<Vec<u8>> {
        let failed = |error: std::io::Error| {
            BackendError::Unavailable(format!("the cache of compiled kernels: {error}"))
        };
        let build = |path: &std::path::Path| {
            std::fs::write(path, self.compile(architecture)?.cubin).map_err(failed)
        };
        std::fs::read(cached(
            (self.source(false, None), architecture),
            "cubin",
            build,
        )?)
        .map_err(failed)
    }
}
