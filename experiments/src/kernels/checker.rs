//! Runs checks in this process.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use twinfer_kernels_reference::conformance::{Case, Output, compare};
use twinfer_model::Dtype;

use super::checks::Check;
use super::fallback::refuse_fallback;
use super::outcome::Finding;
use super::{all_reduce, best_logit};
use crate::backend::{BackendEntry, BackendTable, REFERENCE};
use crate::error::Result;

/// What opening a backend tells of it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Abilities {
    pub(super) device: String,
    pub(super) is_gpu: bool,
    pub(super) is_emulated: bool,
    has_wgmma: bool,
    reads_quantized: bool,
    all_reduce_ranks: usize,
}

impl Abilities {
    /// What the backend lacks for a check.
    pub(super) fn lack_for(&self, check: &Check) -> Option<&'static str> {
        match check {
            Check::Calls(case) if case.is_wgmma() && !self.has_wgmma => {
                Some("the built-in wgmma kernels")
            }
            Check::Calls(case) if case.is_quantized() && !self.reads_quantized => {
                Some("kernels for quantised weights")
            }
            Check::AllReduce if self.all_reduce_ranks < 2 => Some("a second GPU"),
            _ => None,
        }
    }
}

/// Runs checks somewhere. Backends go by their names, and checks by their places in [`Check::all`].
pub(super) trait Checker: Send {
    /// Fails if the backend cannot be opened.
    fn probe(&mut self, backend: &str) -> Result<Abilities>;

    /// Lets the backend compile at once all the kernels that the checks will need, and keep them in its cache.
    fn compile(&mut self, backend: &str, checks: &[usize]) -> Result<()>;

    /// Holds the backend to the reference, and to the backends that have just had the same check. A backend that
    /// fails is a finding, not an error.
    fn check(&mut self, backend: &str, check: usize) -> Result<Vec<Finding>>;
}

pub(super) struct InProcess {
    backends: BackendTable,
    checks: Vec<Check>,
    latest_check: Option<usize>,
    /// What the reference and then each backend gave for the latest check.
    earlier: Vec<(String, Vec<Output>)>,
}

impl InProcess {
    pub(super) fn new(backends: &BackendTable) -> Self {
        Self {
            backends: backends.clone(),
            checks: Check::all(),
            latest_check: None,
            earlier: Vec::new(),
        }
    }
}

impl Checker for InProcess {
    fn probe(&mut self, backend: &str) -> Result<Abilities> {
        let backend = self.backends.find(backend)?;
        let opened = backend.open_one(Dtype::Bf16)?;
        let (info, reads_quantized) = (opened.info(), opened.reads_quantized());
        drop(opened);
        Ok(Abilities {
            is_gpu: info.gpu_memory.is_some(),
            is_emulated: backend.is_emulated(),
            has_wgmma: backend.has_wgmma()?,
            reads_quantized,
            all_reduce_ranks: backend.all_reduce_ranks(&info)?,
            device: info.device,
        })
    }

    fn compile(&mut self, backend: &str, checks: &[usize]) -> Result<()> {
        let backend = self.backends.find(backend)?;
        let mut alike = BTreeMap::<_, Vec<&Case>>::new();
        for &check in checks {
            if let Check::Calls(case) = &self.checks[check] {
                let paths = (case.mode, case.is_wgmma());
                alike.entry(paths).or_default().push(case);
            }
        }
        alike
            .values()
            .try_for_each(|cases| compile_together(&backend, cases))
    }

    fn check(&mut self, backend: &str, check: usize) -> Result<Vec<Finding>> {
        let backend = self.backends.find(backend)?;
        if self.latest_check.replace(check) != Some(check) {
            self.earlier.clear();
        }
        match &self.checks[check] {
            Check::Calls(case) | Check::Tower(case) => {
                check_calls(case, &backend, &mut self.earlier)
            }
            Check::BestLogit => Ok(vec![best_logit::check(
                &mut *backend.open_one(Dtype::Bf16)?,
            )?]),
            Check::Model(case) => case.check(&backend),
            Check::AllReduce => all_reduce::check(&backend),
        }
    }
}

/// The cases take the same paths, so one backend can compile for all of them at once.
fn compile_together(backend: &BackendEntry, cases: &[&Case]) -> Result<()> {
    let mut backend = backend.open_for_case(cases[0])?;
    let mut steps = Vec::new();
    for case in cases {
        steps.push(case.calls(&mut *backend)?);
    }
    // A capture only compiles, whereas a warm-up would also tune for shapes that no model has.
    if backend.info().captures {
        backend.capture(&steps.concat())?;
    } else {
        backend.warm_up(&steps)?;
    }
    Ok(())
}

/// The emulator first runs with its threads in reverse order. The ordinary run's outputs are added to `earlier`.
fn check_calls(
    case: &Case,
    backend: &BackendEntry,
    earlier: &mut Vec<(String, Vec<Output>)>,
) -> Result<Vec<Finding>> {
    if earlier.is_empty() {
        earlier.push((REFERENCE.into(), case.expected()?));
    }
    let mut findings = Vec::new();
    let mut attempt = |backend: &BackendEntry, shape: String| match run_case(case, backend) {
        Ok(actual) => {
            for (against, expected) in earlier.iter() {
                let verdict = compare(case, &actual, expected);
                findings.push(Finding::of_verdict(shape.clone(), against, verdict));
            }
            Some(actual)
        }
        Err(fault) => {
            findings.push(Finding::did_not_run(shape, fault));
            None
        }
    };
    if let Some(reversed) = backend.with_threads_reversed() {
        attempt(&reversed, case.shape() + ", threads reversed");
    }
    if let Some(outputs) = attempt(backend, case.shape()) {
        earlier.push((backend.name.clone(), outputs));
    }
    Ok(findings)
}

fn run_case(case: &Case, backend: &BackendEntry) -> Result<Vec<Output>> {
    let mut backend = backend.open_for_case(case)?;
    let outputs = case.run(&mut *backend)?;
    refuse_fallback(&backend.info().failed_trials)?;
    Ok(outputs)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::dry_run::DryRuns;
    use crate::scenario::Registry;

    #[test]
    fn compiling_ahead_leaves_a_case_no_module_to_compile() {
        let runs = DryRuns::default();
        let opened = runs.clone();
        let registry = Registry::new().backend("dry", move |place| opened.open(place.dtype));
        let mut checker = InProcess::new(&registry.backends);
        let all = Vec::from_iter(0..checker.checks.len());
        checker.compile("dry", &all).unwrap();
        let ahead = runs.modules();

        let backend = registry.backends.find("dry").unwrap();
        for check in &checker.checks {
            if let Check::Calls(case) = check {
                run_case(case, &backend).unwrap();
            }
        }
        assert!(!ahead.is_empty());
        assert_eq!(runs.modules(), ahead);
    }
}
