//! A `twinfer.Router` as the scheduler's `Router`.

use pyo3::prelude::*;
use twinfer::{Emitted, Hold, Nanos, NewRequest, Rebalance, RequestRecord, Router, Workers};

use crate::errors::in_python;
use crate::lending::{Borrow, lease, lend};
use crate::overrides::{Method, Overrides};
use crate::{values, views};

pub(crate) struct PythonRouter {
    route: Method,
    hold: Option<Method>,
    rebalance: Option<Method>,
    on_arrival: Option<Method>,
    on_tokens: Option<Method>,
    on_finish: Option<Method>,
    rebalance_interval: Option<Nanos>,
    can_skip: bool,
}

impl PythonRouter {
    pub(crate) fn new(object: &Bound<PyAny>) -> PyResult<Self> {
        let overrides = Overrides::of(object)?;
        Ok(Self {
            route: Method::of(object, "route")?,
            hold: overrides.get("hold")?,
            rebalance: overrides.get("rebalance")?,
            on_arrival: overrides.get("on_arrival")?,
            on_tokens: overrides.get("on_tokens")?,
            on_finish: overrides.get("on_finish")?,
            rebalance_interval: Method::of(object, "rebalance_interval")?.ask(object.py(), ())?,
            can_skip: Method::of(object, "can_skip")?.ask(object.py(), ())?,
        })
    }
}

impl Router for PythonRouter {
    fn route(&mut self, request: &NewRequest, workers: &Workers) -> usize {
        in_python(|py| {
            lend(Borrow::Workers(workers), |lease| {
                let request = views::NewRequest::view(py, request, lease)?;
                self.route.ask(py, (request, views::Workers(lease.clone())))
            })
        })
    }

    fn hold(&mut self, request: &NewRequest, workers: &Workers, now: Nanos) -> Hold {
        let Some(method) = &self.hold else {
            return Hold::No;
        };
        in_python(|py| {
            lend(Borrow::Workers(workers), |lease| {
                let request = views::NewRequest::view(py, request, lease)?;
                method.ask(py, (request, views::Workers(lease.clone()), now.0))
            })
        })
    }

    fn rebalance_interval(&self) -> Option<Nanos> {
        self.rebalance_interval
    }

    fn rebalance(&mut self, moves: &mut Rebalance) {
        let Some(method) = &self.rebalance else {
            return;
        };
        in_python(|py| {
            lend(Borrow::Rebalance(moves), |lease| {
                method.tell(py, (views::Rebalance(lease.clone()),))
            })
        });
    }

    fn can_skip(&self) -> bool {
        self.can_skip
    }

    fn on_arrival(&mut self, request: &NewRequest) {
        if let Some(method) = &self.on_arrival {
            in_python(|py| {
                lease(|lease| method.tell(py, (views::NewRequest::view(py, request, lease)?,)))
            });
        }
    }

    fn on_tokens(&mut self, worker: usize, tokens: &[Emitted]) {
        if let Some(method) = &self.on_tokens {
            let tokens = Vec::from_iter(tokens.iter().map(values::Emitted::from));
            in_python(|py| method.tell(py, (worker, tokens)));
        }
    }

    fn on_finish(&mut self, worker: Option<usize>, record: &RequestRecord) {
        if let Some(method) = &self.on_finish {
            in_python(|py| method.tell(py, (worker, values::RequestRecord::from(record))));
        }
    }
}
