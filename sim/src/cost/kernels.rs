use std::sync::Arc;

use twinfer_model::Op;

use super::law::unmeasured;
use super::{Kernel, Spent, Work};
use crate::{Host, Profile};

/// Prices single operations. It finds the law of each kernel, and remembers it.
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
        let laws = self
            .profile
            .laws
            .iter()
            .enumerate()
            .filter(|(_, law)| kernel.resembles(law.kernel));
        let best = laws.min_by_key(|(_, law)| {
            (
                law.kernel != *kernel,
                law.size.abs_diff(*size),
                law.engine != self.engine,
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
    fn charge(&mut self, op: &Op, calls: f64, spent: &mut Spent) {
        let work = Work::of(op, &self.profile.device);
        // The kernels that are asked for at every step are the last to be seen for the first time.
        let known = self
            .chosen
            .iter()
            .rfind(|&&(kernel, size, _)| kernel == work.kernel && size == work.size);
        let law = known
            .map(|&(_, _, law)| law)
            .unwrap_or_else(|| self.choose(&work))
            .map(|index| &self.profile.laws[index]);
        let local = law.map_or_else(
            || unmeasured(&work, &self.profile.device),
            |law| law.micros(&work),
        );
        // Benchmarks that replay one tensor find it in L2. A real step never does.
        let micros = calls * (local.max(work.streaming) * self.factor(&work) + work.network);
        spent.charge(work.kernel.into(), micros);
        spent.calls += calls;
        let is_measured = law.is_some_and(|law| law.kernel == work.kernel && law.covers(&work))
            && work.network == 0.0;
        if (!is_measured || self.profile.borrowed_laws)
            && !matches!(work.kernel, Kernel::Pointwise(_))
        {
            spent.extrapolated += micros;
        }
    }

    /// The sum over the operations that `list` emits.
    #[inline]
    pub(super) fn total(&mut self, list: impl FnOnce(&mut &mut dyn FnMut(Op, usize))) -> Spent {
        let mut spent = Spent::default();
        let mut add = |op: Op, calls: usize| self.charge(&op, calls as f64, &mut spent);
        list(&mut (&mut add as &mut dyn FnMut(Op, usize)));
        spent
    }
}
