//! What a router sees, and its checked move.

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use super::request::{NewRequest, Request};
use crate::answers::{Moved, argument};
use crate::lending::{Borrow, Lease};
use crate::values::{Config, Load};

/// The workers of one role, numbered from 0. Each data-parallel rank of each replica is one. It is valid for one call.
#[pyclass(module = "twinfer", frozen)]
pub(crate) struct Workers(pub(crate) Lease);

impl Workers {
    fn read<T>(&self, read: impl FnOnce(&twinfer::Workers) -> T) -> PyResult<T> {
        self.0.reach(|borrow| {
            Ok(read(
                borrow.workers().expect("its lease is that of workers"),
            ))
        })
    }

    /// Fails unless there is a worker of this number.
    fn check(&self, worker: usize) -> PyResult<()> {
        let count = self.count()?;
        if worker < count {
            return Ok(());
        }
        Err(PyIndexError::new_err(format!(
            "there is no worker {worker}; the last is {}",
            count - 1
        )))
    }
}

#[pymethods]
impl Workers {
    /// How many there are.
    #[getter]
    fn count(&self) -> PyResult<usize> {
        self.read(twinfer::Workers::count)
    }

    /// The one under the least pressure; among equals, the one chosen longest ago.
    #[getter]
    fn least_loaded(&self) -> PyResult<usize> {
        self.read(twinfer::Workers::least_loaded)
    }

    /// A worker's limits.
    fn config(&self, py: Python, worker: usize) -> PyResult<Config> {
        self.check(worker)?;
        self.read(|workers| Config::new(py, workers.config(worker)))?
    }

    /// How full a worker is.
    fn load(&self, worker: usize) -> PyResult<Load> {
        self.check(worker)?;
        self.read(|workers| workers.load(worker).into())
    }

    /// The score of vLLM's balancer: a worker's requests, those that wait counting for more as its pool fills.
    fn pressure(&self, worker: usize) -> PyResult<u64> {
        self.check(worker)?;
        self.read(|workers| workers.pressure(worker))
    }

    /// The prompt tokens that `request` would find in a worker's prefix cache, or in a lower tier of its own.
    fn cached_tokens(&self, worker: usize, request: &Bound<NewRequest>) -> PyResult<u32> {
        self.check(worker)?;
        let request = NewRequest::original(request)?;
        self.read(|workers| workers.cached_tokens(worker, request))
    }
}

/// The workers' requests, and the checked move that migrates one. It is valid for one call.
#[pyclass(module = "twinfer", frozen)]
pub(crate) struct Rebalance(pub(crate) Lease);

impl Rebalance {
    fn with<T>(&self, action: impl FnOnce(&mut twinfer::Rebalance) -> T) -> PyResult<T> {
        self.0.reach(|borrow| match borrow {
            Borrow::Rebalance(moves) => Ok(action(moves)),
            _ => unreachable!("its lease is that of a rebalance"),
        })
    }
}

#[pymethods]
impl Rebalance {
    /// The time.
    #[getter]
    fn now(&self) -> PyResult<u64> {
        self.with(|moves| moves.now().0)
    }

    /// The workers. A move shows in its destination's load only from the next call on.
    #[getter]
    fn workers(&self) -> PyResult<Workers> {
        self.0.check()?;
        Ok(Workers(self.0.clone()))
    }

    /// A worker's running requests, in order of admission.
    fn running<'py>(&self, py: Python<'py>, worker: usize) -> PyResult<Vec<Bound<'py, Request>>> {
        self.workers()?.check(worker)?;
        self.with(|moves| Request::views(py, moves.running(worker), &self.0))?
    }

    /// A worker's queue, in order of rank.
    fn waiting<'py>(&self, py: Python<'py>, worker: usize) -> PyResult<Vec<Bound<'py, Request>>> {
        self.workers()?.check(worker)?;
        self.with(|moves| Request::views(py, moves.waiting(worker), &self.0))?
    }

    /// Moves a waiting or running request from one worker to another, with its KV and state.
    #[pyo3(signature = (request: "Request | int", source, destination))]
    fn migrate(
        &self,
        request: &Bound<PyAny>,
        source: usize,
        destination: usize,
    ) -> PyResult<Moved> {
        let id = argument(request)?;
        self.with(|moves| moves.migrate(id, source, destination).into())
    }
}
