use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use twinfer_model::backend::{
    Backend, BackendError, BackendInfo, Breaker, Buffer, Call, Graph, HostMatrix, Matrix, Result,
};
use twinfer_model::{Bytes, Dtype, Op};

use crate::arguments::Address;
use crate::device::{Device, Properties, Work};
use crate::emulator::Emulated;
use crate::gpu::Gpu;
use crate::launches::Launcher;
use crate::{Emulator, Module, Wgmma};

/// The CUDA kernels on a device. Activations are bfloat16 in the fast mode.
pub struct Cuda {
    pub(crate) device: Box<dyn Device>,
    pub(crate) properties: Properties,
    pub(crate) mode: Dtype,
    /// Each buffer, with its size.
    pub(crate) buffers: Vec<(Address, usize)>,
    /// Each matrix's numbers and scales.
    pub(crate) matrices: Vec<[Address; 2]>,
    /// Memory for what one call's kernels hand each other. Outgrown ones stay, since graphs may use them.
    pub(crate) scratch: (Address, usize),
    pub(crate) wgmma: Wgmma,
    /// Whether each has been passed.
    pub(crate) trials: BTreeMap<Op, bool>,
}

impl Cuda {
    /// One of the GPUs that CUDA shows, counted from 0.
    pub fn gpu(mode: Dtype, ordinal: usize) -> Result<Self> {
        Ok(Self::on(Box::new(Gpu::open(ordinal)?), mode))
    }

    /// Some GPUs as the ranks of a group, whose all-reduces go through NCCL.
    pub fn ranks(mode: Dtype, ordinals: Range<usize>) -> Result<Vec<Self>> {
        Ok(Gpu::group(ordinals)?
            .into_iter()
            .map(|gpu| Self::on(Box::new(gpu), mode))
            .collect())
    }

    /// How many GPUs CUDA shows.
    pub fn count() -> Result<usize> {
        Gpu::count()
    }

    /// An emulated H100.
    pub fn emulated(mode: Dtype, emulator: Emulator) -> Result<Self> {
        Ok(Self::on(Box::new(Emulated::new(emulator)?), mode))
    }

    fn on(device: Box<dyn Device>, mode: Dtype) -> Self {
        Self {
            properties: device.properties(),
            device,
            mode,
            buffers: Vec::new(),
            matrices: Vec::new(),
            scratch: Default::default(),
            wgmma: Wgmma::default(),
            trials: BTreeMap::new(),
        }
    }

    /// The modules that these calls would launch.
    pub fn modules(&mut self, calls: &[Call]) -> Result<BTreeSet<Module>> {
        Ok(self
            .launches(calls)?
            .iter()
            .filter_map(Work::module)
            .cloned()
            .collect())
    }

    pub(crate) fn launches(&mut self, calls: &[Call]) -> Result<Vec<Work>> {
        let mut launcher = Launcher::new(self);
        calls.iter().try_for_each(|call| launcher.add(call))?;
        let work = launcher.work;
        if self.wgmma == Wgmma::Only && !work.iter().filter_map(Work::module).any(Module::has_wgmma)
        {
            return Err(BackendError::Unsupported(
                "no wgmma kernel suits this call".into(),
            ));
        }
        Ok(work)
    }

    fn range(&self, buffer: Buffer, offset: usize, length: usize) -> Address {
        let (start, size) = self.buffers[buffer.0];
        assert!(offset + length <= size, "a copy stays within its buffer");
        start.plus(offset)
    }
}

impl Backend for Cuda {
    fn info(&self) -> BackendInfo {
        let mut info = BackendInfo::new(&self.properties.name, self.mode);
        (info.gpu_memory, info.captures) = (self.properties.memory, true);
        info
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.buffers
            .push((self.device.alloc(bytes.max(1), 0)?, bytes));
        Ok(Buffer(self.buffers.len() - 1))
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        let mut place = |bytes: &[u8]| {
            if bytes.is_empty() {
                Ok(Address(0))
            } else {
                self.upload(bytes).map(|buffer| self.buffers[buffer.0].0)
            }
        };
        let parts = [
            place(matrix.data)?,
            place(bytemuck::cast_slice(matrix.scales))?,
        ];
        self.matrices.push(parts);
        Ok(Matrix {
            id: self.matrices.len() - 1,
            shape: matrix.shape,
        })
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.device
            .write(self.range(buffer, offset, bytes.len()), bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.device
            .read(self.range(buffer, offset, bytes.len()), bytes)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        let launches = self.launches(calls)?;
        self.device.launch(&launches)
    }

    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        let launches = self.launches(calls)?;
        self.device.time(&launches)
    }

    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        let launches = self.launches(calls)?;
        self.device.capture(launches).map(Graph)
    }

    fn replay(&mut self, graph: Graph) -> Result<()> {
        self.device.replay(graph.0)
    }

    fn breaker(&self) -> Option<Breaker> {
        self.device.breaker()
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        self.device.free_memory()
    }
}
