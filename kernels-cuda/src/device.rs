use std::time::Duration;

use twinfer_model::backend::{Breaker, Result};
use twinfer_model::{Bytes, Dtype};

use crate::Module;
use crate::arguments::{Address, Argument};

/// One kernel launch.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub(crate) module: Module,
    pub(crate) kernel: &'static str,
    pub(crate) grid: [usize; 3],
    pub(crate) threads: usize,
    /// At most that of its module.
    pub(crate) shared_bytes: usize,
    pub(crate) arguments: Vec<Argument>,
}

/// An all-reduce.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sum {
    pub(crate) from: Address,
    pub(crate) to: Address,
    pub(crate) count: usize,
    pub(crate) dtype: Dtype,
}

/// What goes on a stream.
#[derive(Clone, Debug)]
pub(crate) enum Work {
    Kernel(Launch),
    Sum(Sum),
}

impl Work {
    pub(crate) fn module(&self) -> Option<&Module> {
        if let Self::Kernel(launch) = self {
            Some(&launch.module)
        } else {
            None
        }
    }
}

/// What launches are shaped by.
#[derive(Clone, Debug)]
pub(crate) struct Properties {
    pub(crate) name: String,
    pub(crate) multiprocessors: usize,
    /// The most shared memory of one block.
    pub(crate) shared_bytes: usize,
    pub(crate) has_wgmma: bool,
    /// `None` for the emulator.
    pub(crate) memory: Option<Bytes>,
}

/// A GPU or its emulator. Everything takes effect in order, on one stream.
pub(crate) trait Device: Send {
    fn properties(&self) -> Properties;
    /// Memory with this byte everywhere, which lives as long as the device.
    fn alloc(&mut self, bytes: usize, fill: u8) -> Result<Address>;
    /// The range lies within an allocation, as it does for `read`.
    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()>;
    fn read(&mut self, from: Address, bytes: &mut [u8]) -> Result<()>;
    fn launch(&mut self, work: &[Work]) -> Result<()>;
    /// Freezes the launches, with their geometry and arguments, and returns the graph's number.
    fn capture(&mut self, work: Vec<Work>) -> Result<usize>;
    fn replay(&mut self, graph: usize) -> Result<()>;
    fn time(&mut self, work: &[Work]) -> Result<Duration>;
    fn free_memory(&mut self) -> Option<Bytes>;
    fn breaker(&self) -> Option<Breaker> {
        None
    }
}
