//! The scheduler's calls of a policy.

use std::sync::Arc;

use pyo3::prelude::*;
use twinfer::embedding::cancellation_point;
use twinfer::{NewTokens, Policy, PreemptionMode, Rank, Request, RequestId, RequestRecord, Step};

use super::step::{self, Advisor, Consulted};
use crate::errors::{in_python, or_abort};
use crate::lending::{Borrow, lease, lend};
use crate::overrides::{Method, Overrides};
use crate::{values, views};

pub(crate) struct PythonPolicy {
    advisor: Arc<Advisor>,
    plan: Option<Method>,
    on_arrival: Option<Method>,
    on_tokens: Option<Method>,
    on_finish: Option<Method>,
    can_skip: bool,
}

impl PythonPolicy {
    pub(crate) fn new(object: &Bound<PyAny>) -> PyResult<Self> {
        let overrides = Overrides::of(object)?;
        Ok(Self {
            advisor: Arc::new(Advisor::new(object)?),
            plan: overrides.get("plan")?,
            on_arrival: overrides.get("on_arrival")?,
            on_tokens: overrides.get("on_tokens")?,
            on_finish: overrides.get("on_finish")?,
            can_skip: Method::of(object, "can_skip")?.ask(object.py(), ())?,
        })
    }

    fn consult<T>(&self, question: impl FnOnce(&mut Consulted) -> T) -> T {
        or_abort(Advisor::consult(&self.advisor, question))
    }
}

impl Policy for PythonPolicy {
    fn rank(&self, request: &Request) -> Rank {
        cancellation_point();
        self.consult(|policy| policy.rank(request))
    }

    fn victim(&self, step: &Step) -> Option<RequestId> {
        self.consult(|policy| policy.victim(step))
    }

    fn preemption_mode(&self, victim: &Request, step: &Step) -> PreemptionMode {
        self.consult(|policy| policy.preemption_mode(victim, step))
    }

    fn plan(&mut self, step: &mut Step) {
        let Some(method) = &self.plan else {
            return self.consult(|policy| policy.plan(step));
        };
        in_python(|py| {
            let now = step.now();
            lend(Borrow::StepToBuild(step), |lease| {
                method.tell(py, (step::Step::view(&self.advisor, now, lease),))
            })
        });
    }

    fn can_skip(&self) -> bool {
        self.can_skip
    }

    fn preempts_last_admitted(&self) -> bool {
        self.consult(|policy| policy.preempts_last_admitted())
    }

    fn on_arrival(&mut self, request: &Request) {
        if let Some(method) = &self.on_arrival {
            in_python(|py| {
                lease(|lease| method.tell(py, (views::Request::view(py, request, lease)?,)))
            });
        }
    }

    fn on_tokens(&mut self, tokens: NewTokens) {
        let Some(method) = &self.on_tokens else {
            return;
        };
        in_python(|py| {
            lease(|lease| {
                let mut pairs = Vec::new();
                for (request, count) in tokens {
                    pairs.push((views::Request::view(py, request, lease)?, count));
                }
                method.tell(py, (pairs,))
            })
        });
    }

    fn on_finish(&mut self, record: &RequestRecord) {
        if let Some(method) = &self.on_finish {
            in_python(|py| method.tell(py, (values::RequestRecord::from(record),)));
        }
    }
}
