//! The [`Backend`]: it keeps the buffers, turns calls into launches, and hands those to its device.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use twinfer_kernels_reference::conformance::Case;
use twinfer_model::backend::{
    AbortHandle, Backend, BackendError, BackendInfo, Buffer, BufferAddress, Call, ExtendedCall,
    Graph, HostMatrix, Matrix, QuantizedMatrix, Result, lower,
};
use twinfer_model::{Bytes, Dtype};

use crate::arguments::Address;
use crate::context::GpuContext;
use crate::device::{CudaDevice, Execution, StreamWork};
use crate::dry_run::{DryRunGpu, LaunchLog};
use crate::emulator::{EmulatedGpu, Emulator};
use crate::fast_paths::{FastPath, FastPaths, TrialRun, WITHOUT_VARIABLE, Wgmma};
use crate::format::NumberFormat;
use crate::gpu::CudaGpu;
use crate::launches::add_extended;
use crate::memory::DeviceMatrix;
use crate::overrides::KernelSources;
use crate::planner::Planner;
use crate::sources::Module;
use crate::{trials, tuning};

/// The CUDA kernels on a device. Its `mode` is the format of activations: float32, or bfloat16 for the fast mode.
pub struct Cuda {
    pub(crate) planner: Planner,
}

impl Cuda {
    /// One of the GPUs that CUDA shows, counted from 0.
    pub fn gpu(mode: Dtype, ordinal: usize) -> Result<Self> {
        Self::new(Box::new(CudaGpu::open(ordinal)?), mode)
    }

    /// Some GPUs as the ranks of a group, whose all-reduces go through NCCL.
    pub fn ranks(mode: Dtype, ordinals: Range<usize>) -> Result<Vec<Self>> {
        CudaGpu::open_group(ordinals)?
            .into_iter()
            .map(|gpu| Self::new(Box::new(gpu), mode))
            .collect()
    }

    /// How many GPUs CUDA shows.
    pub fn count() -> Result<usize> {
        GpuContext::count()
    }

    /// An emulated H100.
    pub fn emulated(mode: Dtype, emulator: Emulator) -> Result<Self> {
        Self::new(Box::new(EmulatedGpu::new(emulator)?), mode)
    }

    /// An H100 that has no memory and runs nothing, and the log of what it is told to launch. It needs no compiler.
    /// Reads give zeros, all-reduces are taken as by one rank of a group, and every trial counts as passed.
    pub fn dry_run(mode: Dtype) -> Result<(Self, LaunchLog)> {
        let log = LaunchLog::default();
        let device = DryRunGpu::new(log.clone());
        Ok((Self::new(Box::new(device), mode)?, log))
    }

    fn new(device: Box<dyn CudaDevice>, mode: Dtype) -> Result<Self> {
        let mut planner = Planner::new(device, NumberFormat::of_activations(mode)?);
        planner.paths = FastPaths::without(&std::env::var(WITHOUT_VARIABLE).unwrap_or_default())?;
        Ok(Self { planner })
    }

    /// With this rule for `wgmma`.
    pub fn with_wgmma(mut self, wgmma: Wgmma) -> Result<Self> {
        let device = &self.planner.properties;
        if wgmma == Wgmma::Only && !device.has_wgmma {
            return Err(BackendError::Unavailable(format!(
                "{} has no wgmma",
                device.name
            )));
        }
        self.planner.paths.wgmma = wgmma;
        Ok(self)
    }

    /// Set to be checked. It takes fast paths with no trial, so that no fallback hides their faults. Calls fail if they
    /// leave a counter of arrivals set, which would otherwise only harm later ones.
    pub fn for_checks(mut self) -> Self {
        self.planner.paths.is_checked = true;
        self
    }

    /// Set to check a case of the conformance suite: as [`Cuda::for_checks`], with the kernels that the case is for.
    pub fn for_case(self, case: &Case) -> Result<Self> {
        self.for_checks().with_wgmma(if case.is_wgmma() {
            Wgmma::Only
        } else {
            Wgmma::Never
        })
    }

    /// With its kernels compiled from these sources.
    pub fn with_sources(mut self, sources: KernelSources) -> Self {
        self.planner.device.set_sources(sources.clone());
        self.planner.sources = sources;
        self.planner.paths.forget_trials();
        self.planner.tuned.clear();
        self
    }

    /// The modules that these calls would launch.
    pub fn modules(&mut self, calls: &[Call]) -> Result<BTreeSet<Module>> {
        let work = self.launches(calls)?;
        let modules = work.iter().filter_map(StreamWork::module);
        Ok(modules.cloned().collect())
    }

    /// What goes on the stream for these calls. Each fast path that they would take has its trial first.
    pub(crate) fn launches(&mut self, calls: &[Call]) -> Result<Vec<StreamWork>> {
        let mut work = self.planner.plan(calls)?;
        while self.run_pending_trials() {
            work = self.planner.plan(calls)?;
        }
        let mut modules = work.iter().filter_map(StreamWork::module);
        if self.planner.paths.insists_on_wgmma() && !modules.any(Module::has_wgmma) {
            return Err(BackendError::Unsupported(
                "no wgmma kernel suits this call".into(),
            ));
        }
        Ok(work)
    }

    /// Returns whether there were any.
    fn run_pending_trials(&mut self) -> bool {
        let untried = self.planner.paths.take_untried();
        if untried.is_empty() {
            return false;
        }
        let mode = self.planner.mode.dtype();
        let trials = untried
            .into_iter()
            .map(|path| (path, trials::cases_for(path, mode)));
        let trials: Vec<_> = trials.collect();
        // What does not compile fails again in its own trial, which names it.
        if let Err(error) = self.load_trial_modules(&trials) {
            tracing::debug!("not every trial compiles: {error}");
        }
        let is_dry = self.planner.properties.execution == Execution::DryRun;
        for (path, cases) in trials {
            let has_passed = is_dry || cases.iter().all(|case| self.passes(path, case));
            self.planner.paths.record(path, has_passed);
        }
        true
    }

    /// All at once, so that they are compiled in parallel. A stand-in for the device plans the trials' launches.
    fn load_trial_modules(&mut self, trials: &[(FastPath, Vec<Case>)]) -> Result<()> {
        let (mut stand_in, _) = Self::dry_run(self.planner.mode.dtype())?;
        stand_in.planner.properties = self.planner.properties.clone();
        let mut work = Vec::new();
        for (path, cases) in trials {
            for case in cases {
                let calls = case.calls(&mut stand_in)?;
                for run in TrialRun::both(*path) {
                    stand_in.planner.paths.trial_run = Some(run);
                    work.extend(stand_in.planner.plan(&calls)?);
                }
            }
        }
        self.planner.device.load_modules(&work)
    }

    fn passes(&mut self, path: FastPath, case: &Case) -> bool {
        let [with_path, portable] = TrialRun::both(path).map(|run| {
            self.planner.paths.trial_run = Some(run);
            case.run(self)
        });
        self.planner.paths.trial_run = None;
        trials::judge(
            path,
            case,
            &self.planner.properties.name,
            with_path,
            portable,
        )
    }

    /// Runs the trials of all fast paths that the steps take, and allocates their scratch memory.
    fn make_ready(&mut self, steps: &[Vec<Call>]) -> Result<()> {
        self.planner.reserve_scratch(steps)?;
        while self.run_pending_trials() {
            self.planner.reserve_scratch(steps)?;
        }
        Ok(())
    }

    /// All at once, so that they are compiled in parallel.
    fn load_modules_of(&mut self, steps: &[Vec<Call>]) -> Result<()> {
        let mut one_launch_per_module = BTreeMap::new();
        for calls in steps {
            for item in self.launches(calls)? {
                one_launch_per_module.insert(item.module().cloned(), item);
            }
        }
        let work: Vec<_> = one_launch_per_module.into_values().collect();
        self.planner.device.load_modules(&work)
    }

    fn audit_counters(&mut self) -> Result<()> {
        let range = self.planner.allocations.counters.range();
        if range.bytes == 0 {
            return Ok(());
        }
        let mut counters = vec![0; range.bytes];
        self.planner.device.read(range.start, &mut counters)?;
        if counters.iter().any(|&byte| byte != 0) {
            return Err(BackendError::Device(
                "a kernel did not set a counter of arrivals back to 0; see arrivals.cuh".into(),
            ));
        }
        Ok(())
    }

    fn upload_unless_empty(&mut self, bytes: &[u8]) -> Result<Address> {
        if bytes.is_empty() {
            return Ok(Address::NULL);
        }
        let buffer = self.upload(bytes)?;
        Ok(self.planner.allocations.address(buffer))
    }
}

impl Backend for Cuda {
    fn info(&self) -> BackendInfo {
        let mut info = BackendInfo::new(&self.planner.properties.name, self.planner.mode.dtype());
        let turned_off = self.planner.paths.turned_off();
        if !turned_off.is_empty() {
            info.device += &format!(", without {}", turned_off.join(" and "));
        }
        info.gpu_memory = self.planner.properties.memory;
        info.captures = true;
        let failed = self.planner.paths.failed();
        info.failed_trials = failed.map(|path| format!("{path:?}")).collect();
        info
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        let planner = &mut self.planner;
        planner.allocations.add_buffer(&mut *planner.device, bytes)
    }

    fn alloc_temporary(&mut self, bytes: usize) -> Result<Buffer> {
        let buffer = self.alloc(bytes)?;
        self.planner.allocations.mark_temporary(buffer);
        Ok(buffer)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        let on_device = DeviceMatrix {
            numbers: self.upload_unless_empty(matrix.data)?,
            scales: self.upload_unless_empty(bytemuck::cast_slice(matrix.scales))?,
            is_quantized: false,
        };
        Ok(self.planner.allocations.add_matrix(on_device, matrix.shape))
    }

    fn load_quantized(&mut self, matrix: &Arc<QuantizedMatrix>) -> Result<Matrix> {
        let on_device = DeviceMatrix {
            numbers: self.upload_unless_empty(matrix.data())?,
            scales: self.upload_unless_empty(bytemuck::cast_slice(&matrix.band_table()))?,
            is_quantized: true,
        };
        Ok(self
            .planner
            .allocations
            .add_matrix(on_device, matrix.shape()))
    }

    fn reads_quantized(&self) -> bool {
        true
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self
            .planner
            .allocations
            .copy_address(buffer, offset, bytes.len());
        self.planner.device.write(to, bytes)
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let from = self
            .planner
            .allocations
            .copy_address(buffer, offset, bytes.len());
        self.planner.device.read(from, bytes)
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        let launches = self.launches(calls)?;
        self.planner.device.launch(&launches)?;
        if self.planner.paths.is_checked {
            self.audit_counters()?;
        }
        Ok(())
    }

    fn run_extended(&mut self, call: &ExtendedCall) -> Result<()> {
        if call.rows() == 0 {
            return Ok(());
        }
        let launches = self
            .planner
            .plan_with(|launcher| add_extended(launcher, call))?;
        if launches.is_empty() {
            return lower(self, call);
        }
        self.planner.device.launch(&launches)
    }

    fn warm_up(&mut self, steps: &[Vec<Call>]) -> Result<()> {
        let execution = self.planner.properties.execution;
        // No request is timed on the emulator, so it compiles only what it comes to run.
        if execution == Execution::Emulated {
            return Ok(());
        }
        self.make_ready(steps)?;
        self.load_modules_of(steps)?;
        if self.planner.mode == NumberFormat::F32 {
            return Ok(());
        }
        if execution == Execution::DryRun {
            return tuning::load_candidates(&mut self.planner, steps);
        }
        tuning::tune(&mut self.planner, steps)?;
        self.make_ready(steps)?;
        self.load_modules_of(steps)
    }

    fn time(&mut self, calls: &[Call]) -> Result<Duration> {
        let launches = self.launches(calls)?;
        self.planner.device.time(&launches)
    }

    fn capture(&mut self, calls: &[Call]) -> Result<Graph> {
        let launches = self.launches(calls)?;
        self.planner.device.capture(launches).map(Graph)
    }

    fn replay(&mut self, graph: Graph) -> Result<()> {
        self.planner.device.replay(graph.0)
    }

    fn breaker(&self) -> Option<AbortHandle> {
        self.planner.device.abort_handle()
    }

    fn address_of(&mut self, buffer: Buffer) -> Option<BufferAddress> {
        let start = self.planner.allocations.copy_address(buffer, 0, 0);
        self.planner.device.expose(start)
    }

    fn free_memory(&mut self) -> Option<Bytes> {
        self.planner.device.free_memory()
    }
}
