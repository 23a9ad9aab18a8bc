//! An H100 for any command, on which the CUDA backend only notes the modules that it would compile.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use twinfer_kernels_cuda::{Cuda, LaunchLog, Module};
use twinfer_model::backend::{
    AbortHandle, Backend, BackendInfo, Buffer, Call, ExtendedCall, Graph, HostMatrix, Matrix,
    QuantizedMatrix, Result,
};
use twinfer_model::{Bytes, Dtype};

use crate::locks::lock;

const H100_MEMORY: Bytes = Bytes(79 << 30);
/// What any calls are said to take. It is short, so that a calibration goes on to its largest steps.
const NOMINAL_TIME: Duration = Duration::from_micros(1);

/// Opens dry runs, and keeps their logs. A clone shares them.
#[derive(Clone, Default)]
pub(super) struct DryRuns(Arc<Mutex<Vec<LaunchLog>>>);

impl DryRuns {
    pub(super) fn open(&self, mode: Dtype) -> Result<Cuda> {
        let (cuda, log) = Cuda::dry_run(mode)?;
        let mut logs = lock(&self.0);
        logs.push(log);
        Ok(cuda)
    }

    /// Those of all runs so far.
    pub(super) fn modules(&self) -> BTreeSet<Module> {
        let logs = lock(&self.0);
        logs.iter().flat_map(LaunchLog::modules).collect()
    }
}

/// A dry run that claims a GPU's memory and a clock, so that a scenario gets the settings that it would on a GPU.
pub(super) struct AsGpu(pub(super) Cuda);

impl Backend for AsGpu {
    fn info(&self) -> BackendInfo {
        let mut info = self.0.info();
        info.gpu_memory = Some(H100_MEMORY);
        info
    }

    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        self.0.run(calls)?;
        Ok(NOMINAL_TIME)
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.0.alloc(bytes)
    }

    fn alloc_temporary(&mut self, bytes: usize) -> Result<Buffer> {
        self.0.alloc_temporary(bytes)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.0.load(matrix)
    }

    fn load_quantized(&mut self, matrix: &Arc<QuantizedMatrix>) -> Result<Matrix> {
        self.0.load_quantized(matrix)
    }

    fn reads_quantized(&self) -> bool {
        self.0.reads_quantized()
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.write_at(buffer, offset, bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.0.read(buffer, offset, bytes)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        self.0.run(calls)
    }

    fn run_extended(&mut self, call: &ExtendedCall) -> Result<()> {
        self.0.run_extended(call)
    }

    fn warm_up(&mut self, steps: &[Vec<Call>]) -> Result<()> {
        self.0.warm_up(steps)
    }

    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        self.0.capture(calls)
    }

    fn replay(&mut self, graph: Graph) -> Result<()> {
        self.0.replay(graph)
    }

    fn breaker(&self) -> Option<AbortHandle> {
        self.0.breaker()
    }
}
