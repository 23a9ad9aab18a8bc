//! What a launch takes of an H100, from the compiler's report and with no GPU.

use twinfer_model::backend::{BackendError, Call, Result};

use crate::Cuda;
use crate::device::{Launch, Work};

/// One launch on an H100.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resources {
    /// The kernel's name.
    pub kernel: &'static str,
    /// The blocks in its grid.
    pub blocks: usize,
    /// The threads in a block.
    pub threads: usize,
    /// The registers of a thread.
    pub registers: usize,
    /// The shared memory of a block.
    pub shared_bytes: usize,
}

impl Resources {
    /// The share of a multiprocessor's 64 warps that can be resident. It has 65,536 registers, given to warps 256 at a
    /// time in each of four quarters, and 228 KiB of shared memory, of which each block takes 1 KiB more than it uses.
    pub fn occupancy(&self) -> f64 {
        let (warps, by_registers) = (
            self.threads / 32,
            16384 / (32 * self.registers).next_multiple_of(256) * 4,
        );
        let blocks = (by_registers.min(64) / warps)
            .min((228 << 10) / (self.shared_bytes + 1024))
            .min(32);
        (blocks * warps) as f64 / 64.0
    }
}

impl Cuda {
    /// Each launch that `call` makes. It needs NVRTC.
    pub fn resources(&mut self, call: Call) -> Result<Vec<Resources>> {
        let of = |Launch {
                      module,
                      kernel,
                      grid,
                      threads,
                      shared_bytes,
                      ..
                  }: Launch| {
            let log = module.compile("sm_90a")?.log;
            let used = log
                .split_once(&format!("entry function '{kernel}'"))
                .and_then(|(_, rest)| rest.split_once("Used "));
            let registers = used.and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
            let registers = registers
                .ok_or_else(|| BackendError::Device(format!("NVRTC says nothing of {kernel}")))?;
            Ok(Resources {
                kernel,
                blocks: grid.iter().product(),
                threads,
                registers,
                shared_bytes,
            })
        };
        let kernel = |work| {
            if let Work::Kernel(launch) = work {
                Some(launch)
            } else {
                None
            }
        };
        self.launches(&[call])?
            .into_iter()
            .filter_map(kernel)
            .map(of)
            .collect()
    }
}
