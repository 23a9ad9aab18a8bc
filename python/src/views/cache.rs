//! What an eviction policy sees.

use pyo3::prelude::*;
use twinfer::{BlockKind, StateReason, Tier};

use super::request::Request;
use crate::lending::{Borrow, Lease};
use crate::repr::repr;
use crate::shape::StepShape;

pub(crate) fn tier_name(tier: Tier) -> &'static str {
    match tier {
        Tier::Gpu => "gpu",
        Tier::Host => "host",
        _ => "storage",
    }
}

fn kind_name(kind: BlockKind) -> &'static str {
    match kind {
        BlockKind::State => "state",
        BlockKind::Window => "window",
        _ => "attention",
    }
}

fn reason_name(reason: StateReason) -> &'static str {
    match reason {
        StateReason::PromptEnd => "prompt_end",
        StateReason::Junction => "junction",
        StateReason::OutputEnd => "output_end",
        _ => "passed",
    }
}

/// A block of the prefix cache. It is valid for one call.
#[pyclass(module = "twinfer", frozen)]
pub(crate) struct CachedBlock {
    lease: Lease,
    tier: Tier,
    kind: BlockKind,
    hash: u64,
    end: u32,
    hits: u32,
    previous_score: Option<f64>,
    last_evicted_score: f64,
    request: Py<Request>,
    now: u64,
}

impl CachedBlock {
    pub(crate) fn view(py: Python, block: &twinfer::CachedBlock, lease: &Lease) -> PyResult<Self> {
        Ok(Self {
            lease: lease.clone(),
            tier: block.tier,
            kind: block.kind,
            hash: block.hash.0,
            end: block.end,
            hits: block.hits,
            previous_score: block.previous_score,
            last_evicted_score: block.last_evicted_score,
            request: Request::view(py, block.request, lease)?.unbind(),
            now: block.now.0,
        })
    }

    fn checked(&self) -> PyResult<&Self> {
        self.lease.check()?;
        Ok(self)
    }
}

#[pymethods]
impl CachedBlock {
    /// The tier that has it: "gpu", "host" or "storage".
    #[getter]
    fn tier(&self) -> PyResult<&str> {
        Ok(tier_name(self.checked()?.tier))
    }

    /// What it holds: "attention", "state" or "window".
    #[getter]
    fn kind(&self) -> PyResult<&str> {
        Ok(kind_name(self.checked()?.kind))
    }

    /// Its identity, which is the same in every tier.
    #[getter]
    fn hash(&self) -> PyResult<u64> {
        Ok(self.checked()?.hash)
    }

    /// The length of the prefix that ends with it.
    #[getter]
    fn end(&self) -> PyResult<u32> {
        Ok(self.checked()?.end)
    }

    /// How many requests have found it in this tier since it came there.
    #[getter]
    fn hits(&self) -> PyResult<u32> {
        Ok(self.checked()?.hits)
    }

    /// The score that it has had in this tier so far.
    #[getter]
    fn previous_score(&self) -> PyResult<Option<f64>> {
        Ok(self.checked()?.previous_score)
    }

    /// The score of the block that this tier evicted last. A score that is added to this ages, as in GreedyDual.
    #[getter]
    fn last_evicted_score(&self) -> PyResult<f64> {
        Ok(self.checked()?.last_evicted_score)
    }

    /// The request that is using it.
    #[getter]
    fn request(&self) -> PyResult<&Py<Request>> {
        Ok(&self.checked()?.request)
    }

    /// The time.
    #[getter]
    fn now(&self) -> PyResult<u64> {
        Ok(self.checked()?.now)
    }

    fn __repr__(this: &Bound<Self>) -> PyResult<String> {
        repr(this)
    }
}

/// A GDN state at a block boundary, which a later request could resume from. It is valid for one call.
#[pyclass(module = "twinfer", frozen)]
pub(crate) struct StateCandidate {
    lease: Lease,
    position: u32,
    reason: StateReason,
    is_kept_by_default: bool,
    request: Py<Request>,
}

impl StateCandidate {
    pub(crate) fn view(
        py: Python,
        state: &twinfer::StateCandidate,
        lease: &Lease,
    ) -> PyResult<Self> {
        Ok(Self {
            lease: lease.clone(),
            position: state.position,
            reason: state.reason,
            is_kept_by_default: state.is_kept_by_default,
            request: Request::view(py, state.request, lease)?.unbind(),
        })
    }

    fn checked(&self) -> PyResult<&Self> {
        self.lease.check()?;
        Ok(self)
    }
}

#[pymethods]
impl StateCandidate {
    /// The tokens before it.
    #[getter]
    fn position(&self) -> PyResult<u32> {
        Ok(self.checked()?.position)
    }

    /// What stands out about that position: "prompt_end", "junction", "output_end", or else "passed".
    #[getter]
    fn reason(&self) -> PyResult<&str> {
        Ok(reason_name(self.checked()?.reason))
    }

    /// Whether the engine that is imitated keeps it.
    #[getter]
    fn is_kept_by_default(&self) -> PyResult<bool> {
        Ok(self.checked()?.is_kept_by_default)
    }

    /// The request that has reached it.
    #[getter]
    fn request(&self) -> PyResult<&Py<Request>> {
        Ok(&self.checked()?.request)
    }

    fn __repr__(this: &Bound<Self>) -> PyResult<String> {
        repr(this)
    }
}

/// The calibrated cost model. It is valid for one call.
#[pyclass(module = "twinfer", frozen)]
pub(crate) struct StepCost(pub(crate) Lease);

#[pymethods]
impl StepCost {
    /// The nanoseconds between two such steps when they run back to back.
    fn step_time(&self, shape: &StepShape) -> PyResult<u64> {
        self.0.reach(|borrow| match borrow {
            Borrow::StepCost(cost) => Ok(cost.step_time(&shape.0).0),
            _ => unreachable!("its lease is that of a step cost"),
        })
    }
}
