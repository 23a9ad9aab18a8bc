//! The shape of a step, which a policy builds to ask what it costs.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use twinfer::Config;

use crate::repr::repr;

/// Tokens of one request that a step computes together.
#[pyclass(module = "twinfer", frozen, get_all, eq)]
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Chunk {
    /// Tokens already in the request's cache.
    start: u32,
    /// Tokens computed now.
    tokens: u32,
}

#[pymethods]
impl Chunk {
    #[new]
    fn new(start: u32, tokens: u32) -> PyResult<Self> {
        if start.saturating_add(tokens) > Config::MAX_TOKENS {
            let max = Config::MAX_TOKENS;
            return Err(PyValueError::new_err(format!(
                "a chunk must end within {max} tokens"
            )));
        }
        Ok(Self { start, tokens })
    }

    fn __repr__(this: &Bound<Self>) -> PyResult<String> {
        repr(this)
    }
}

impl From<twinfer::Chunk> for Chunk {
    fn from(twinfer::Chunk { start, tokens }: twinfer::Chunk) -> Self {
        Self { start, tokens }
    }
}

impl From<&Chunk> for twinfer::Chunk {
    fn from(&Chunk { start, tokens }: &Chunk) -> Self {
        Self { start, tokens }
    }
}

/// All that the cost of a step depends on. A new one is empty.
#[pyclass(module = "twinfer")]
pub(crate) struct StepShape(pub(crate) twinfer::StepShape);

#[pymethods]
impl StepShape {
    #[new]
    fn new() -> Self {
        Self(twinfer::StepShape::default())
    }

    /// A step that computes the rest of one prompt, and nothing else.
    #[staticmethod]
    fn of_prefill(chunk: &Chunk) -> Self {
        Self(twinfer::StepShape::of_prefill(chunk.into()))
    }

    /// Adds a request whose last `samples` positions need logits. A chunk of one token is a decode.
    #[pyo3(signature = (chunk, samples = 1))]
    fn push(&mut self, chunk: &Chunk, samples: u32) {
        self.0.push(chunk.into(), samples);
    }

    /// One that can be added to by itself.
    fn copy(&self) -> Self {
        Self(self.0.clone())
    }

    /// Tokens in the step.
    #[getter]
    fn tokens(&self) -> u32 {
        self.0.tokens()
    }

    /// Requests in the step.
    #[getter]
    fn sequences(&self) -> u32 {
        self.0.sequences()
    }

    /// Requests that decode.
    #[getter]
    fn decodes(&self) -> u32 {
        self.0.decodes
    }

    /// Their tokens, with any drafts.
    #[getter]
    fn decode_tokens(&self) -> u32 {
        self.0.decode_tokens
    }

    /// The sum of their contexts.
    #[getter]
    fn decode_context(&self) -> u64 {
        self.0.decode_context
    }

    /// The longest of those.
    #[getter]
    fn longest_context(&self) -> u32 {
        self.0.longest_context
    }

    /// The chunk of each other request, as a copy.
    #[getter]
    fn prefills(&self) -> Vec<Chunk> {
        self.0.prefills.iter().copied().map(Chunk::from).collect()
    }

    /// The positions whose logits are needed.
    #[getter]
    fn samples(&self) -> u32 {
        self.0.samples
    }

    /// The requests that have such positions.
    #[getter]
    fn sampling(&self) -> u32 {
        self.0.sampling
    }

    /// The tokens of each image that is encoded first, as a copy.
    #[getter]
    fn images(&self) -> Vec<u32> {
        self.0.images.clone()
    }

    fn __repr__(this: &Bound<Self>) -> PyResult<String> {
        repr(this)
    }
}
