use std::sync::Arc;

use twinfer_model::Op;

use super::kernel_model::unmeasured_micros;
use super::{Kernel, TimeBreakdown, Work};
use crate::{Host, Profile};

/// Prices single operations. It finds the kernel model of each kernel, and remembers it.
#[derive(Clone)]
pub(super) struct Kernels {
    pub(super) profile: Arc<Profile>,
    pub(super) host: Host,
    engine: &'static str,
    chosen: Vec<(Kernel, u32, Option<usize>)>,
}

impl Kernels {
    pub(super) fn new(profile: Arc<Profile>, engine: &'static str) -> Self {
        Self {
            host: profile.host(engine),
            profile,
            engine,
            chosen: Vec::new(),
        }
    }

    /// The same number format counts for most, then the nearest size, then the engine.
    #[cold]
    fn choose(&mut self, Work { kernel, size, .. }: &Work) -> Option<usize> {
        let models = self
            .profile
            .laws
            .iter()
            .enumerate()
            .filter(|(_, model)| kernel.resembles(model.kernel));
        let best = models.min_by_key(|(_, model)| {
            (
                model.kernel != *kernel,
                model.size.abs_diff(*size),
                model.engine != self.engine,
            )
        });
        self.chosen
            .push_mut((*kernel, *size, best.map(|(index, _)| index)))
            .2
    }

    #[inline]
    fn factor(&self, work: &Work) -> f64 {
        let host = &self.host;
        let blend = |streaming: f64| {
            let computing = work.compute / (work.compute + work.streaming);
            computing * host.compute_factor + (1.0 - computing) * streaming
        };
        match work.kernel {
            Kernel::AttentionDecode(_) => host.attention_factor,
            Kernel::Gemm(_) | Kernel::AttentionPrefill(_) => blend(host.memory_factor),
            Kernel::Experts(_) => blend(host.routing_factor),
            Kernel::AllReduce => host.all_reduce_factor,
            Kernel::Pointwise(_) => host.small_kernel_factor,
            _ => 1.0,
        }
    }

    #[inline]
    fn charge(&mut self, op: &Op, calls: f64, time: &mut TimeBreakdown) {
        let work = Work::of(op, &self.profile.device);
        // The kernels that are asked for at every step are the last to be seen for the first time.
        let known = self
            .chosen
            .iter()
            .rfind(|&&(kernel, size, _)| kernel == work.kernel && size == work.size);
        let model = known
            .map(|&(_, _, model)| model)
            .unwrap_or_else(|| self.choose(&work))
            .map(|index| &self.profile.laws[index]);
        let local = model.map_or_else(
            || unmeasured_micros(&work, &self.profile.device),
            |model| model.micros(&work),
        );
        // Benchmarks that replay one tensor find it in L2. A real step never does.
        let micros = calls * (local.max(work.streaming) * self.factor(&work) + work.network);
        time.charge(work.kernel.into(), micros);
        time.calls += calls;
        let is_measured = model
            .is_some_and(|model| model.kernel == work.kernel && model.covers(&work))
            && work.network == 0.0;
        if (!is_measured || self.profile.borrowed_laws)
            && !matches!(work.kernel, Kernel::Pointwise(_))
        {
            time.extrapolated += micros;
        }
    }

    /// The sum over the operations that `list` emits.
    #[inline]
    pub(super) fn total(
        &mut self,
        list: impl FnOnce(&mut &mut dyn FnMut(Op, usize)),
    ) -> TimeBreakdown {
        let mut time = TimeBreakdown::default();
        let mut add = |op: Op, calls: usize| self.charge(&op, calls as f64, &mut time);
        list(&mut (&mut add as &mut dyn FnMut(Op, usize)));
        time
    }
}
