//! How errors cross between the library and Python.

use std::fmt::Display;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use twinfer::embedding::{Stopped, abort, cancellation_point, unless_stopped};

pyo3::import_exception!(twinfer._errors, ScenarioError);
pyo3::import_exception!(twinfer._errors, ViewError);

pub(crate) fn bad_input(error: impl Display) -> PyErr {
    ScenarioError::new_err(error.to_string())
}

/// Runs Python code for a caller that cannot fail. An exception stops the whole work, and comes out of its call.
pub(crate) fn in_python<T>(code: impl FnOnce(Python) -> PyResult<T>) -> T {
    let value = or_abort(Python::attach(code));
    cancellation_point();
    value
}

/// Runs Rust code that Python has called, and that may call [`in_python`] in turn, as a policy's move does an eviction
/// policy. A stop then passes the Python frames as an exception.
pub(crate) fn from_python<T>(code: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    unless_stopped(code).unwrap_or_else(|| Err(PyKeyboardInterrupt::new_err(())))
}

/// An exception stops the whole work.
pub(crate) fn or_abort<T>(result: PyResult<T>) -> T {
    result.unwrap_or_else(|exception| abort(Box::new(exception)))
}

/// The exception that stopped the work.
pub(crate) fn exception_of(Stopped(cause): Stopped) -> PyErr {
    match cause.and_then(|cause| cause.downcast().ok()) {
        Some(exception) => *exception,
        None => PyKeyboardInterrupt::new_err(()),
    }
}
