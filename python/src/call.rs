//! The library's work, done without the GIL, in such a way that Python can follow and stop it.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use twinfer::embedding::{self, Cause, Program, Supervisor};

use crate::errors::{bad_input, exception_of};
use crate::finished::{Finished, columns};
use crate::plugins::registry;
use crate::scenario::{Measurements, Scenario};

/// Tells the library that `python` with the script `main` starts it again, and that its code is in the file `native`.
#[pyfunction]
pub(crate) fn embed(python: PathBuf, main: PathBuf, native: PathBuf) {
    let program = Program {
        executable: python,
        first_arguments: vec![main.into()],
        code: native,
    };
    program.install();
}

/// One call of a function of twinfer, or one command.
#[pyclass(module = "twinfer._native", frozen)]
pub(crate) struct Call(Supervisor);

/// A simulation whose files have been read.
#[pyclass(module = "twinfer._native", frozen)]
pub(crate) struct PreparedSimulation(embedding::PreparedSimulation);

/// Does the simulations of another process's sweep.
#[pyclass(module = "twinfer._native", frozen)]
pub(crate) struct JobRunner(embedding::JobRunner);

#[pymethods]
impl JobRunner {
    #[new]
    fn new(plugins: Py<PyAny>) -> Self {
        Self(embedding::JobRunner::new(registry(plugins)))
    }
}

/// Lets Python's signal handlers run, which they do only on the main thread. That of Ctrl-C raises an exception.
fn check_signals() -> Result<(), Cause> {
    Python::attach(|py| py.check_signals()).map_err(|exception| Box::new(exception) as Cause)
}

impl Call {
    fn without_gil<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce() -> twinfer::Result<T> + Send,
    ) -> PyResult<T> {
        let result = py.detach(|| self.0.run(check_signals, work));
        result.map_err(exception_of)?.map_err(bad_input)
    }
}

#[pymethods]
impl Call {
    /// One that keeps its progress and warnings, and works on so many threads; by default one for each core.
    #[new]
    #[pyo3(signature = (threads = None))]
    fn new(threads: Option<NonZeroUsize>) -> Self {
        embedding::collect_warnings();
        Self(Supervisor::collecting(threads))
    }

    /// One that prints them.
    #[staticmethod]
    fn of_command() -> Self {
        Self(Supervisor::default())
    }

    /// Makes its work end with a `KeyboardInterrupt`, from any thread.
    fn stop(&self) {
        self.0.stop();
    }

    /// Whether `stop` or an exception has stopped it.
    fn is_stopped(&self) -> bool {
        self.0.is_stopped()
    }

    /// The items that are done, all items or else 0, and what they are.
    fn progress(&self) -> (u64, u64, String) {
        let progress = self.0.progress();
        (progress.done, progress.total, progress.label)
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings()
    }

    /// Runs a command line, which begins with the program's name, and returns the exit code.
    fn command(&self, py: Python, words: Vec<OsString>, plugins: Py<PyAny>) -> PyResult<u8> {
        self.without_gil(py, || Ok(embedding::command(registry(plugins), &words)))
    }

    fn plan(&self, py: Python, scenario: &Scenario, out: Option<PathBuf>) -> PyResult<Finished> {
        self.without_gil(py, || {
            embedding::plan(scenario.builder()?, out).map(Finished)
        })
    }

    fn prepare(
        &self,
        py: Python,
        scenario: &Scenario,
        out: Option<PathBuf>,
    ) -> PyResult<PreparedSimulation> {
        let prepare = || embedding::PreparedSimulation::new(scenario.builder()?, out);
        self.without_gil(py, prepare).map(PreparedSimulation)
    }

    fn simulate(&self, py: Python, prepared: &PreparedSimulation) -> PyResult<Finished> {
        self.without_gil(py, || prepared.0.run().map(Finished))
    }

    fn run(&self, py: Python, scenario: &Scenario, out: Option<PathBuf>) -> PyResult<Finished> {
        self.without_gil(py, || {
            embedding::run(scenario.builder()?, out).map(Finished)
        })
    }

    fn compare(&self, py: Python, scenario: &Scenario, out: Option<PathBuf>) -> PyResult<Finished> {
        self.without_gil(py, || {
            embedding::compare(scenario.builder()?, out).map(Finished)
        })
    }

    fn sweep(&self, py: Python, scenario: &Scenario, out: Option<PathBuf>) -> PyResult<Finished> {
        self.without_gil(py, || {
            embedding::sweep(scenario.builder()?, out).map(Finished)
        })
    }

    fn validate(
        &self,
        py: Python,
        measurements: &Measurements,
        cross_validates: bool,
        out: Option<PathBuf>,
    ) -> PyResult<Finished> {
        let validate = || embedding::validate(measurements.read()?, cross_validates, out);
        self.without_gil(py, validate).map(Finished)
    }

    /// The answer to one job of a sweep.
    fn job(&self, py: Python, runner: &JobRunner, job: &str) -> PyResult<String> {
        self.without_gil(py, || runner.0.run(job))
    }

    /// A comparison's simulated and measured runs.
    fn halves(&self, py: Python, comparison: &Finished) -> PyResult<(Finished, Finished)> {
        let [simulated, measured] = self.without_gil(py, || comparison.0.halves())?;
        Ok((Finished(simulated), Finished(measured)))
    }

    fn html(&self, py: Python, finished: &Finished) -> PyResult<String> {
        self.without_gil(py, || finished.0.html())
    }

    fn columns<'py>(
        &self,
        py: Python<'py>,
        finished: &Finished,
        table: &str,
    ) -> PyResult<Bound<'py, PyDict>> {
        let convert = || match finished.0.rows(table) {
            Some(rows) => columns(py, rows),
            None => Err(PyKeyError::new_err(table.to_owned())),
        };
        self.0.run(check_signals, convert).map_err(exception_of)?
    }
}
