//! A request, as a router and as a policy see it.

use pyo3::prelude::*;
use twinfer::{Nanos, RequestId, RequestSlo};

use crate::lending::Lease;
use crate::repr::repr;
use crate::values::{Image, Slo, Turn, nanos};

/// What a client has sent, which is the same in a `NewRequest` and in a `Request`. Two views of one request are equal.
#[pyclass(module = "twinfer", frozen, subclass)]
pub(crate) struct SentRequest {
    lease: Lease,
    id: RequestId,
    arrival: Nanos,
    prompt_len: u32,
    max_tokens: u32,
    priority: i32,
    class: String,
    turn: Option<twinfer::Turn>,
    slo: RequestSlo,
    predicted_output_len: u32,
    images: Vec<twinfer_scheduler::Image>,
}

impl SentRequest {
    /// Fails if `value` is a request's view whose call has returned.
    pub(crate) fn check_if_view(value: &Bound<PyAny>) -> PyResult<()> {
        match value.cast::<Self>() {
            Ok(request) => request.get().lease.check(),
            Err(_) => Ok(()),
        }
    }

    fn checked(&self) -> PyResult<&Self> {
        self.lease.check()?;
        Ok(self)
    }
}

#[pymethods]
impl SentRequest {
    /// The number by which its driver knows it.
    #[getter]
    pub(crate) fn id(&self) -> PyResult<u64> {
        Ok(self.checked()?.id.0)
    }

    /// When the client sent it, in nanoseconds.
    #[getter]
    fn arrival(&self) -> PyResult<u64> {
        Ok(self.checked()?.arrival.0)
    }

    /// Prompt tokens.
    #[getter]
    fn prompt_len(&self) -> PyResult<u32> {
        Ok(self.checked()?.prompt_len)
    }

    /// The most tokens that it may generate.
    #[getter]
    fn max_tokens(&self) -> PyResult<u32> {
        Ok(self.checked()?.max_tokens)
    }

    /// Smaller is more urgent.
    #[getter]
    fn priority(&self) -> PyResult<i32> {
        Ok(self.checked()?.priority)
    }

    /// Its tenant, or its kind of traffic; empty if it has none.
    #[getter]
    fn class_(&self) -> PyResult<&str> {
        Ok(&self.checked()?.class)
    }

    /// Its conversation and its place there, if it is in one.
    #[getter]
    fn turn(&self) -> PyResult<Option<Turn>> {
        Ok(self.checked()?.turn.map(Turn::from))
    }

    /// The latencies that it should stay within.
    #[getter]
    fn slo(&self) -> PyResult<Slo> {
        Ok(self.checked()?.slo.into())
    }

    /// A guess at how many tokens it will generate in all. Without one, `max_tokens`.
    #[getter]
    fn predicted_output_len(&self) -> PyResult<u32> {
        Ok(self.checked()?.predicted_output_len)
    }

    /// The images and video frames in its prompt.
    #[getter]
    fn images(&self) -> PyResult<Vec<Image>> {
        Ok(self.checked()?.images.iter().map(Image::from).collect())
    }

    fn __eq__(&self, other: &Self) -> PyResult<bool> {
        Ok(self.id()? == other.id()?)
    }

    fn __hash__(&self) -> PyResult<u64> {
        self.id()
    }

    fn __repr__(this: &Bound<Self>) -> PyResult<String> {
        repr(this)
    }
}

/// A request as a router sees it. It is valid for one call.
#[pyclass(module = "twinfer", frozen, extends = SentRequest)]
pub(crate) struct NewRequest(twinfer::NewRequest);

impl NewRequest {
    pub(crate) fn view<'py>(
        py: Python<'py>,
        request: &twinfer::NewRequest,
        lease: &Lease,
    ) -> PyResult<Bound<'py, Self>> {
        let sent = SentRequest {
            lease: lease.clone(),
            id: request.id,
            arrival: request.arrival,
            prompt_len: request.prompt_len,
            max_tokens: request.max_tokens,
            priority: request.priority,
            class: request.class.as_deref().unwrap_or_default().into(),
            turn: request.turn,
            slo: request.slo.as_deref().copied().unwrap_or_default(),
            predicted_output_len: request.predicted_output_len.unwrap_or(request.max_tokens),
            images: request.images.as_deref().cloned().unwrap_or_default(),
        };
        Bound::new(
            py,
            PyClassInitializer::from(sent).add_subclass(Self(request.clone())),
        )
    }

    pub(super) fn original<'a>(this: &'a Bound<Self>) -> PyResult<&'a twinfer::NewRequest> {
        this.as_super().get().lease.check()?;
        Ok(&this.get().0)
    }
}

#[pymethods]
impl NewRequest {
    /// One for each leading full block of its prompt that other requests may share.
    #[getter]
    fn hashes(this: &Bound<Self>) -> PyResult<Vec<u64>> {
        let hashes = Self::original(this)?.hashes.as_deref();
        Ok(hashes.into_iter().flatten().map(|hash| hash.0).collect())
    }

    /// Its client gives up this long after sending it.
    #[getter]
    fn timeout(this: &Bound<Self>) -> PyResult<Option<u64>> {
        Ok(nanos(Self::original(this)?.timeout))
    }
}

/// A request as a policy sees it: everything but where it will really stop. It is valid for one call.
#[pyclass(module = "twinfer", frozen, extends = SentRequest)]
pub(crate) struct Request(Progress);

/// All that a move can change.
#[derive(Clone, Copy)]
struct Progress {
    cached_tokens: u32,
    loaded_tokens: u32,
    output_len: u32,
    num_tokens: u32,
    computed: u32,
    is_waiting: bool,
    is_swapped: bool,
    is_prefilling: bool,
    preemptions: u32,
    first_token: Option<Nanos>,
    last_token: Option<Nanos>,
}

impl From<&twinfer::Request> for Progress {
    fn from(request: &twinfer::Request) -> Self {
        Self {
            cached_tokens: request.cached_tokens(),
            loaded_tokens: request.loaded_tokens(),
            output_len: request.output_len(),
            num_tokens: request.num_tokens(),
            computed: request.computed(),
            is_waiting: request.is_waiting(),
            is_swapped: request.is_swapped(),
            is_prefilling: request.is_prefilling(),
            preemptions: request.preemptions(),
            first_token: request.first_token(),
            last_token: request.last_token(),
        }
    }
}

/// As it is after the step's moves so far. A request that a move has taken off the step's lists, or that no step has
/// shown, is as its view found it.
fn progress(request: &Bound<Request>) -> PyResult<Progress> {
    let sent = request.as_super().get().checked()?;
    let mut progress = request.get().0;
    sent.lease.try_reach(
        |borrow| match borrow.step().map(|step| step.request(sent.id)) {
            Some(Some(request)) => progress = request.into(),
            Some(None) => progress.is_waiting = false,
            None => {}
        },
    );
    Ok(progress)
}

impl Request {
    pub(crate) fn view<'py>(
        py: Python<'py>,
        request: &twinfer::Request,
        lease: &Lease,
    ) -> PyResult<Bound<'py, Self>> {
        let sent = SentRequest {
            lease: lease.clone(),
            id: request.id(),
            arrival: request.arrival(),
            prompt_len: request.prompt_len(),
            max_tokens: request.max_tokens(),
            priority: request.priority(),
            class: request.class().into(),
            turn: request.turn(),
            slo: request.slo(),
            predicted_output_len: request.predicted_output_len(),
            images: request.images().into(),
        };
        Bound::new(
            py,
            PyClassInitializer::from(sent).add_subclass(Self(request.into())),
        )
    }

    pub(crate) fn views<'a, 'py>(
        py: Python<'py>,
        requests: impl Iterator<Item = &'a twinfer::Request>,
        lease: &Lease,
    ) -> PyResult<Vec<Bound<'py, Self>>> {
        requests
            .map(|request| Self::view(py, request, lease))
            .collect()
    }
}

#[pymethods]
impl Request {
    /// Prompt tokens that its first admission found in the prefix cache. Before that, ask `step.cached_tokens`.
    #[getter]
    fn cached_tokens(this: &Bound<Self>) -> PyResult<u32> {
        Ok(progress(this)?.cached_tokens)
    }

    /// Further prompt tokens that it loaded from the lower tiers.
    #[getter]
    fn loaded_tokens(this: &Bound<Self>) -> PyResult<u32> {
        Ok(progress(this)?.loaded_tokens)
    }

    /// Tokens generated so far.
    #[getter]
    fn output_len(this: &Bound<Self>) -> PyResult<u32> {
        Ok(progress(this)?.output_len)
    }

    /// Prompt plus output so far.
    #[getter]
    fn num_tokens(this: &Bound<Self>) -> PyResult<u32> {
        Ok(progress(this)?.num_tokens)
    }

    /// Tokens in its cache once every planned step has run; 0 while it waits.
    #[getter]
    fn computed(this: &Bound<Self>) -> PyResult<u32> {
        Ok(progress(this)?.computed)
    }

    /// Whether it is in the queue.
    #[getter]
    fn is_waiting(this: &Bound<Self>) -> PyResult<bool> {
        Ok(progress(this)?.is_waiting)
    }

    /// Whether it waits with its cache swapped out to the host.
    #[getter]
    fn is_swapped(this: &Bound<Self>) -> PyResult<bool> {
        Ok(progress(this)?.is_swapped)
    }

    /// Whether it still has to compute its prompt (and, after a preemption, its output so far).
    #[getter]
    fn is_prefilling(this: &Bound<Self>) -> PyResult<bool> {
        Ok(progress(this)?.is_prefilling)
    }

    /// How often it has been preempted.
    #[getter]
    fn preemptions(this: &Bound<Self>) -> PyResult<u32> {
        Ok(progress(this)?.preemptions)
    }

    /// When its first token came out.
    #[getter]
    fn first_token(this: &Bound<Self>) -> PyResult<Option<u64>> {
        Ok(nanos(progress(this)?.first_token))
    }

    /// When its latest token came out.
    #[getter]
    fn last_token(this: &Bound<Self>) -> PyResult<Option<u64>> {
        Ok(nanos(progress(this)?.last_token))
    }
}
