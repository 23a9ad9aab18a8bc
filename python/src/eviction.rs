//! A `twinfer.Eviction` as the scheduler's `Eviction`.

use pyo3::prelude::*;
use twinfer::eviction::Lru;
use twinfer::{BlockHash, CachedBlock, Config, Eviction, Nanos, StateCandidate, StepCost, Tier};

use crate::answers::Answer;
use crate::errors::in_python;
use crate::lending::{Borrow, lease, lend};
use crate::overrides::{Method, Overrides};
use crate::{values, views};

pub(crate) struct PythonEviction {
    score: Option<Method>,
    pinned_until: Option<Method>,
    keeps_state: Option<Method>,
    prepare: Option<Method>,
    on_evict: Option<Method>,
}

impl PythonEviction {
    pub(crate) fn new(object: &Bound<PyAny>) -> PyResult<Self> {
        let overrides = Overrides::of(object)?;
        Ok(Self {
            score: overrides.get("score")?,
            pinned_until: overrides.get("pinned_until")?,
            keeps_state: overrides.get("keeps_state")?,
            prepare: overrides.get("prepare")?,
            on_evict: overrides.get("on_evict")?,
        })
    }
}

fn ask_about<T: Answer>(method: &Method, block: &CachedBlock) -> T {
    in_python(|py| lease(|lease| method.ask(py, (views::CachedBlock::view(py, block, lease)?,))))
}

impl Eviction for PythonEviction {
    fn score(&mut self, block: &CachedBlock) -> f64 {
        match &self.score {
            Some(method) => ask_about(method, block),
            None => Lru::default().score(block),
        }
    }

    fn pinned_until(&mut self, block: &CachedBlock) -> Option<Nanos> {
        ask_about(self.pinned_until.as_ref()?, block)
    }

    fn keeps_state(&mut self, state: &StateCandidate) -> bool {
        let Some(method) = &self.keeps_state else {
            return Lru::default().keeps_state(state);
        };
        in_python(|py| {
            lease(|lease| method.ask(py, (views::StateCandidate::view(py, state, lease)?,)))
        })
    }

    fn prepare(&mut self, config: &Config, cost: &mut dyn StepCost) {
        let Some(method) = &self.prepare else {
            return;
        };
        in_python(|py| {
            let config = values::Config::new(py, config)?;
            lend(Borrow::StepCost(cost), |lease| {
                method.tell(py, (config, views::StepCost(lease.clone())))
            })
        });
    }

    fn on_evict(&mut self, tier: Tier, hash: BlockHash) {
        if let Some(method) = &self.on_evict {
            in_python(|py| method.tell(py, (views::tier_name(tier), hash.0)));
        }
    }
}
