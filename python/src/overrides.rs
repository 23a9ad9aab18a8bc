//! The methods that a user's class overrides, which are all that cross into Python.

use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::answers::Answer;
use crate::views::SentRequest;

/// Those of one policy, router or eviction policy.
pub(crate) struct Overrides<'py>(Bound<'py, PyDict>);

impl<'py> Overrides<'py> {
    pub(crate) fn of(object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let classes = object.py().import("twinfer._classes")?;
        Ok(Self(
            classes.call_method1("overrides", (object,))?.cast_into()?,
        ))
    }

    pub(crate) fn get(&self, name: &'static str) -> PyResult<Option<Method>> {
        let method = self.0.get_item(name)?;
        Ok(method.map(|method| Method {
            name,
            bound: method.unbind(),
        }))
    }
}

pub(crate) struct Method {
    name: &'static str,
    bound: Py<PyAny>,
}

impl Method {
    /// One that is called whether or not it is overridden.
    pub(crate) fn of(object: &Bound<PyAny>, name: &'static str) -> PyResult<Self> {
        let bound = object.getattr(name)?.unbind();
        Ok(Self { name, bound })
    }

    /// Calls it, whatever it returns.
    pub(crate) fn tell<'py>(
        &self,
        py: Python<'py>,
        arguments: impl PyCallArgs<'py>,
    ) -> PyResult<()> {
        self.bound.bind(py).call1(arguments).map(drop)
    }

    pub(crate) fn ask<'py, T: Answer>(
        &self,
        py: Python<'py>,
        arguments: impl PyCallArgs<'py>,
    ) -> PyResult<T> {
        let method = self.bound.bind(py);
        let answer = method.call1(arguments)?;
        if let Some(answer) = T::read(&answer) {
            return Ok(answer);
        }
        SentRequest::check_if_view(&answer)?;
        let name = method
            .getattr("__qualname__")
            .and_then(|name| name.extract());
        let name: String = name.unwrap_or_else(|_| self.name.into());
        Err(PyTypeError::new_err(format!(
            "{name} returned {answer:?}, and must return {}",
            T::EXPECTED
        )))
    }
}
