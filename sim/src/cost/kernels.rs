//! The time of single operations, from a profile's kernel models.

use std::sync::Arc;

use twinfer_model::{EngineSettings, Operation};

use super::decode_step::{AttentionCalls, Pass};
use super::time_breakdown::TimeBreakdown;
use crate::host::Host;
use crate::kernel::{DecodeCurve, Kernel, KernelModel, Work, choose_model, micros_alone};
use crate::profile::Profile;

/// The kernel model that has been chosen for a kernel of one [size](Work::size).
#[derive(Clone, Copy)]
struct ModelChoice {
    kernel: Kernel,
    size: u32,
    /// Its place in the profile; `None` if the profile has nothing like the kernel.
    model: Option<usize>,
}

/// Prices single operations. It finds the kernel model of each kernel once, and remembers it.
#[derive(Clone)]
pub(super) struct Kernels {
    pub(super) profile: Arc<Profile>,
    pub(super) host: Host,
    engine: &'static str,
    choices: Vec<ModelChoice>,
}

impl Kernels {
    pub(super) fn new(profile: Arc<Profile>, settings: &EngineSettings) -> Self {
        let engine = settings.preset.engine();
        Self {
            host: profile.host_of_version(engine, settings.version),
            profile,
            engine,
            choices: Vec::new(),
        }
    }

    /// A function that adds so many calls of an operation to `time`.
    #[inline]
    pub(super) fn charging<O: Into<Operation>>(
        &mut self,
        time: &mut TimeBreakdown,
    ) -> impl FnMut(O, usize) {
        move |op, calls| self.charge(&op.into(), calls as f64, time)
    }

    #[inline]
    fn charge(&mut self, op: &Operation, calls: f64, time: &mut TimeBreakdown) {
        let work = Work::of_operation(op, &self.profile.device);
        let model = self
            .model_index(&work)
            .map(|index| &self.profile.laws[index]);
        let modelled = micros_alone(&work, model, &self.profile.device);
        // Benchmarks that replay one tensor find it in L2, and so can beat the memory's rate. A real step never does.
        let alone = modelled.max(work.streaming);
        let on_device =
            (alone - self.overlapped_micros(&work, alone)) * self.factor_in_a_step(&work);
        let micros = calls * (on_device + work.network) / self.profile.speedup.of(work.kernel);
        time.charge(work.kernel.into(), micros);
        time.calls += calls;

        // No table has the small kernels, so they do not count as extrapolated.
        if matches!(work.kernel, Kernel::Pointwise(_)) {
            return;
        }
        let is_covered =
            model.is_some_and(|model| self.is_own(model, &work) && model.covers(&work));
        let is_measured = is_covered && work.network == 0.0;
        if !is_measured {
            time.extrapolated += micros;
        }
    }

    /// So many calls of `op` at any contexts up to its own. `None` unless it is the attention of decodes.
    pub(super) fn attention_calls(&mut self, op: &Operation, calls: f64) -> Option<AttentionCalls> {
        let limit = DecodeCurve::batch_of(op)?;
        let work = Work::of_operation(op, &self.profile.device);
        let model = self
            .model_index(&work)
            .map(|index| &self.profile.laws[index]);
        Some(AttentionCalls {
            curve: DecodeCurve::new(work, limit, model, &self.profile.device),
            pass: Pass::Trunk,
            weight: calls * self.factor_in_a_step(&work) / self.profile.speedup.of(work.kernel),
            has_own_model: model.is_some_and(|model| self.is_own(model, &work)),
        })
    }

    /// Whether `model` was measured for the very kernel of `work`, on this device.
    #[inline]
    fn is_own(&self, model: &KernelModel, work: &Work) -> bool {
        model.kernel == work.kernel && !model.borrowed && !self.profile.borrowed_laws
    }

    #[inline]
    fn model_index(&mut self, work: &Work) -> Option<usize> {
        // The kernels that are asked for at every step are the last to be seen for the first time.
        let known = self
            .choices
            .iter()
            .rfind(|choice| choice.kernel == work.kernel && choice.size == work.size);
        match known {
            Some(choice) => choice.model,
            None => self.choose_model(work.kernel, work.size),
        }
    }

    #[cold]
    fn choose_model(&mut self, kernel: Kernel, size: u32) -> Option<usize> {
        let model = choose_model(&self.profile, self.engine, kernel, size);
        self.choices.push(ModelChoice {
            kernel,
            size,
            model,
        });
        model
    }

    /// What a real step hides of the time that a GEMM takes `alone`. A GEMM that is bound by arithmetic hides nothing.
    #[inline]
    fn overlapped_micros(&self, work: &Work, alone: f64) -> f64 {
        if !matches!(work.kernel, Kernel::Gemm(_) | Kernel::MlaAbsorb) {
            return 0.0;
        }
        let start_and_end = (alone - work.roofline()).max(0.0);
        self.host.overlap_share.min(1.0) * start_and_end * (1.0 - work.computing_share())
    }

    /// How much longer a kernel takes within a real step than in the tables.
    #[inline]
    fn factor_in_a_step(&self, work: &Work) -> f64 {
        let host = &self.host;
        let blend_with_compute = |streaming_factor: f64| {
            let computing = work.computing_share();
            computing * host.compute_factor + (1.0 - computing) * streaming_factor
        };
        match work.kernel {
            Kernel::AttentionDecode(_) | Kernel::MlaDecode(_) => host.attention_factor,
            Kernel::Gemm(_)
            | Kernel::MlaAbsorb
            | Kernel::AttentionPrefill(_)
            | Kernel::MlaPrefill(_) => blend_with_compute(host.memory_factor),
            Kernel::Experts(_) => blend_with_compute(host.routing_factor),
            Kernel::AllReduce => host.all_reduce_factor,
            Kernel::Pointwise(_) => host.small_kernel_factor,
            _ => 1.0,
        }
    }
}
