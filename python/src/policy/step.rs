//! A step as a policy sees and builds it, and the policy as a step's moves consult it. The two call each other, so they
//! share a file.

use std::cell::OnceCell;
use std::sync::{Arc, OnceLock};

use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use twinfer::policy::Fcfs;
use twinfer::{Nanos, Policy, PreemptionMode, Rank, RequestId};

use crate::answers::{Moved, Tokens, argument};
use crate::errors::ViewError;
use crate::lending::{Borrow, Lease, lease, lend};
use crate::overrides::{Method, Overrides};
use crate::shape::{Chunk, StepShape};
use crate::values::Config;
use crate::views::Request;

/// The methods of a user's policy that moves consult.
pub(super) struct Advisor {
    object: Py<PyAny>,
    rank: Option<Method>,
    victim: Option<Method>,
    preemption_mode: Option<Method>,
    preempts_last_admitted: bool,
    /// That of its scheduler, once it has asked.
    config: OnceLock<Py<Config>>,
}

impl Advisor {
    pub(super) fn new(object: &Bound<PyAny>) -> PyResult<Self> {
        let overrides = Overrides::of(object)?;
        Ok(Self {
            object: object.clone().unbind(),
            rank: overrides.get("rank")?,
            victim: overrides.get("victim")?,
            preemption_mode: overrides.get("preemption_mode")?,
            preempts_last_admitted: Method::of(object, "preempts_last_admitted")?
                .ask(object.py(), ())?,
            config: OnceLock::new(),
        })
    }

    /// What `question` gives, unless the user's code raises an exception.
    pub(super) fn consult<T>(
        advisor: &Arc<Self>,
        question: impl FnOnce(&mut Consulted) -> T,
    ) -> PyResult<T> {
        let mut policy = Consulted {
            advisor,
            exception: OnceCell::new(),
        };
        let answer = question(&mut policy);
        policy.exception.into_inner().map_or(Ok(answer), Err)
    }
}

/// A policy for the length of one move. After an exception it gives vLLM's answers, so the move ends whole, and a
/// `plan` that catches the exception can go on.
pub(super) struct Consulted<'a> {
    advisor: &'a Arc<Advisor>,
    exception: OnceCell<PyErr>,
}

impl Consulted<'_> {
    /// `None` where the default applies.
    fn ask<T>(
        &self,
        method: &Option<Method>,
        call: impl FnOnce(Python, &Method) -> PyResult<T>,
    ) -> Option<T> {
        let method = method.as_ref()?;
        if self.exception.get().is_some() {
            return None;
        }
        let answer = Python::attach(|py| call(py, method));
        answer
            .map_err(|exception| self.exception.set(exception))
            .ok()
    }
}

impl Policy for Consulted<'_> {
    fn rank(&self, request: &twinfer::Request) -> Rank {
        let answer = self.ask(&self.advisor.rank, |py, method| {
            lease(|lease| method.ask(py, (Request::view(py, request, lease)?,)))
        });
        answer.unwrap_or_else(|| Fcfs::default().rank(request))
    }

    fn victim(&self, step: &twinfer::Step) -> Option<RequestId> {
        let answer = self.ask(&self.advisor.victim, |py, method| {
            lend(Borrow::StepToRead(step), |lease| {
                method.ask(py, (Step::view(self.advisor, step.now(), lease),))
            })
        });
        answer.unwrap_or_else(|| Fcfs::default().victim(step))
    }

    fn preemption_mode(&self, victim: &twinfer::Request, step: &twinfer::Step) -> PreemptionMode {
        let answer = self.ask(&self.advisor.preemption_mode, |py, method| {
            lend(Borrow::StepToRead(step), |lease| {
                let victim = Request::view(py, victim, lease)?;
                method.ask(py, (victim, Step::view(self.advisor, step.now(), lease)))
            })
        });
        answer.unwrap_or_else(|| Fcfs::default().preemption_mode(victim, step))
    }

    fn preempts_last_admitted(&self) -> bool {
        self.advisor.preempts_last_admitted
    }
}

/// A step under construction. A policy builds it from checked moves, none of which can leak a block or overspend. A
/// move that is not possible returns a `Blocked`, and changes nothing. It is valid for one call.
#[pyclass(module = "twinfer", frozen)]
pub(crate) struct Step {
    lease: Lease,
    now: Nanos,
    /// The policy that it was given to.
    advisor: Arc<Advisor>,
}

impl Step {
    pub(super) fn view(advisor: &Arc<Advisor>, now: Nanos, lease: &Lease) -> Self {
        Self {
            lease: lease.clone(),
            now,
            advisor: advisor.clone(),
        }
    }

    fn read<T>(&self, read: impl FnOnce(&twinfer::Step) -> T) -> PyResult<T> {
        self.lease
            .reach(|borrow| Ok(read(borrow.step().expect("its lease is that of a step"))))
    }

    fn read_about<T>(
        &self,
        request: &Bound<PyAny>,
        read: impl FnOnce(&twinfer::Step, &twinfer::Request) -> T,
    ) -> PyResult<T> {
        let id: RequestId = argument(request)?;
        let found = self.read(|step| Some(read(step, step.request(id)?)))?;
        found.ok_or_else(|| {
            PyKeyError::new_err(format!("request {} is neither waiting nor running", id.0))
        })
    }

    fn make<T>(&self, a_move: impl FnOnce(&mut twinfer::Step) -> T) -> PyResult<T> {
        self.lease.reach(|borrow| match borrow {
            Borrow::StepToBuild(step) => Ok(a_move(step)),
            _ => Err(ViewError::new_err(
                "only `plan` can make moves; here the step is to be read",
            )),
        })
    }

    /// Makes a move that consults `policy`, or else the one that is planning.
    fn make_with<T>(
        &self,
        policy: Option<&Bound<PyAny>>,
        a_move: impl FnOnce(&mut twinfer::Step, &Consulted) -> T,
    ) -> PyResult<T> {
        let advisor = match policy {
            Some(other) if !other.is(&self.advisor.object) => &Arc::new(Advisor::new(other)?),
            _ => &self.advisor,
        };
        self.make(|step| Advisor::consult(advisor, |policy| a_move(step, policy)))?
    }
}

#[pymethods]
impl Step {
    /// The time at which it is planned, in nanoseconds.
    #[getter]
    fn now(&self) -> PyResult<u64> {
        self.lease.check()?;
        Ok(self.now.0)
    }

    /// The scheduler's limits.
    #[getter]
    fn config(&self, py: Python) -> PyResult<&Py<Config>> {
        self.lease.check()?;
        if let Some(config) = self.advisor.config.get() {
            return Ok(config);
        }
        let config = Py::new(py, self.read(|step| Config::new(py, step.config()))??)?;
        Ok(self.advisor.config.get_or_init(|| config))
    }

    /// Tokens that it can still take.
    #[getter]
    fn budget(&self) -> PyResult<u32> {
        self.read(|step| step.budget())
    }

    /// Tokens that the free blocks, cached ones included, could hold.
    #[getter]
    fn free_tokens(&self) -> PyResult<u64> {
        self.read(|step| step.free_tokens())
    }

    /// The steps since the policy last planned one, which were skipped.
    #[getter]
    fn skipped_steps(&self) -> PyResult<u32> {
        self.read(|step| step.skipped_steps())
    }

    /// How many requests have a running slot.
    #[getter]
    fn num_running(&self) -> PyResult<usize> {
        self.read(|step| step.num_running())
    }

    /// The length of the queue.
    #[getter]
    fn num_waiting(&self) -> PyResult<usize> {
        self.read(|step| step.waiting().len())
    }

    /// The running requests, in order of admission, as a new list.
    #[getter]
    fn running<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, Request>>> {
        self.read(|step| Request::views(py, step.running(), &self.lease))?
    }

    /// The queue, in order of rank, as a new list. For a long one, `head` and `first_waiting` are much faster.
    #[getter]
    fn waiting<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, Request>>> {
        self.read(|step| Request::views(py, step.waiting(), &self.lease))?
    }

    /// The first request of the queue that has no output in flight.
    #[getter]
    fn head<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, Request>>> {
        let view = |request: &twinfer::Request| Request::view(py, request, &self.lease);
        self.read(|step| step.head().map(view))?.transpose()
    }

    /// The ids of the requests that it has preempted.
    #[getter]
    fn preempted(&self) -> PyResult<Vec<u64>> {
        self.read(|step| step.preempted().iter().map(|id| id.0).collect())
    }

    /// Whether no request is in it yet.
    #[getter]
    fn is_empty(&self) -> PyResult<bool> {
        self.read(|step| step.is_empty())
    }

    /// A copy of what it holds so far. Add to that, and pass it to `estimate` to weigh a move.
    #[getter]
    fn shape(&self) -> PyResult<StepShape> {
        self.read(|step| StepShape(step.shape()))
    }

    /// The first `count` requests of the queue.
    fn first_waiting<'py>(
        &self,
        py: Python<'py>,
        count: usize,
    ) -> PyResult<Vec<Bound<'py, Request>>> {
        self.read(|step| Request::views(py, step.waiting().take(count), &self.lease))?
    }

    /// A request that is waiting or running.
    fn request<'py>(&self, py: Python<'py>, id: u64) -> PyResult<Option<Bound<'py, Request>>> {
        let view = |request: &twinfer::Request| Request::view(py, request, &self.lease);
        self.read(|step| step.request(RequestId(id)).map(view))?
            .transpose()
    }

    /// The tokens that a waiting request would find in the GPU's prefix cache, or has on the host if it is swapped.
    #[pyo3(signature = (request: "Request | int"))]
    fn cached_tokens(&self, request: &Bound<PyAny>) -> PyResult<u32> {
        self.read_about(request, |step, request| step.cached_tokens(request))
    }

    /// What a waiting request would have to compute before its next token.
    #[pyo3(signature = (request: "Request | int"))]
    fn uncached(&self, request: &Bound<PyAny>) -> PyResult<Chunk> {
        self.read_about(request, |step, request| step.uncached(request).into())
    }

    /// The nanoseconds that the calibrated cost model expects a step of this shape to take.
    fn estimate(&self, shape: &StepShape) -> PyResult<u64> {
        self.read(|step| step.estimate(&shape.0).0)
    }

    /// Gives a running request its next tokens, at most `limit` of them, and returns how many.
    #[pyo3(signature = (request: "Request | int", limit = None))]
    fn advance(&self, request: &Bound<PyAny>, limit: Option<i64>) -> PyResult<Tokens> {
        let id = argument(request)?;
        self.make(|step| step.advance(id, token_limit(limit)).into())
    }

    /// Starts a waiting request with at most `limit` tokens, and returns how many it got. That is 0 if its cache must
    /// first be copied to the GPU. It has then left the queue, and starts by itself, so test for a `Blocked`.
    #[pyo3(signature = (request: "Request | int", limit = None))]
    fn admit(&self, request: &Bound<PyAny>, limit: Option<i64>) -> PyResult<Tokens> {
        let id = argument(request)?;
        self.make(|step| step.admit(id, token_limit(limit)).into())
    }

    /// vLLM's first pass: advances the running requests, and when blocks run short preempts whom `policy` names. That
    /// is by default the one that is planning.
    #[pyo3(signature = (policy = None))]
    fn advance_running(&self, policy: Option<&Bound<PyAny>>) -> PyResult<()> {
        self.make_with(policy, |step, policy| step.advance_running(policy))
    }

    /// vLLM's second pass: admits from the head of the queue until a request does not fit.
    fn admit_waiting(&self) -> PyResult<()> {
        self.make(|step| step.admit_waiting())
    }

    /// The start of that pass: gives their first chunk to the requests whose copy to the GPU has ended.
    fn admit_loaded(&self) -> PyResult<Moved> {
        self.make(|step| step.admit_loaded().into())
    }

    /// Moves a waiting request to the place of `rank` in the queue.
    #[pyo3(signature = (request: "Request | int", rank: "float | Rank | tuple[float, float]"))]
    fn rerank(&self, request: &Bound<PyAny>, rank: &Bound<PyAny>) -> PyResult<Moved> {
        let id = argument(request)?;
        let rank = argument(rank)?;
        self.make(|step| step.rerank(id, rank).into())
    }

    /// Asks `policy` again for the rank of every waiting request.
    #[pyo3(signature = (policy = None))]
    fn rerank_waiting(&self, policy: Option<&Bound<PyAny>>) -> PyResult<()> {
        self.make_with(policy, |step, policy| step.rerank_waiting(policy))
    }

    /// Frees a running request's memory, and returns it to the queue, where `policy` ranks it.
    #[pyo3(signature = (request: "Request | int", policy = None))]
    fn preempt(&self, request: &Bound<PyAny>, policy: Option<&Bound<PyAny>>) -> PyResult<Moved> {
        let id = argument(request)?;
        self.make_with(policy, |step, policy| step.preempt(id, policy).into())
    }

    /// The same, with its cache kept in the host tier until it is admitted again.
    #[pyo3(signature = (request: "Request | int", policy = None))]
    fn swap_out(&self, request: &Bound<PyAny>, policy: Option<&Bound<PyAny>>) -> PyResult<Moved> {
        let id = argument(request)?;
        self.make_with(policy, |step, policy| step.swap_out(id, policy).into())
    }

    /// Ends a request, waiting or running, as failed. Reports show `reason`.
    #[pyo3(signature = (request: "Request | int", reason))]
    fn reject(&self, request: &Bound<PyAny>, reason: String) -> PyResult<Moved> {
        let id = argument(request)?;
        self.make(|step| step.reject(id, reason).into())
    }

    /// If the step stays empty, asks to plan again at `time`, or sooner if a request arrives.
    #[pyo3(signature = (time: "float"))]
    fn idle_until(&self, time: &Bound<PyAny>) -> PyResult<()> {
        let time = argument(time)?;
        self.make(|step| step.idle_until(time))
    }
}

/// A budget that has been overdrawn leaves no tokens.
fn token_limit(limit: Option<i64>) -> u32 {
    limit.map_or(u32::MAX, |limit| limit.clamp(0, u32::MAX.into()) as u32)
}
