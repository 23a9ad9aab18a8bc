//! The `Plugins` of `twinfer._plugins` as the library's.

use std::sync::Arc;

use pyo3::prelude::*;
use toml::Table;
use twinfer::embedding::{self, Plugins, Signature};
use twinfer::{Eviction, Policy, Registry, Router};

use crate::errors::{ScenarioError, in_python};
use crate::eviction::PythonEviction;
use crate::policy::PythonPolicy;
use crate::router::PythonRouter;

/// Whether a built-in policy, router or eviction policy has this name.
#[pyfunction]
pub(crate) fn is_built_in(name: &str) -> bool {
    embedding::is_built_in(name)
}

pub(crate) fn registry(plugins: Py<PyAny>) -> Registry {
    embedding::registry(Arc::new(PythonPlugins(plugins)))
}

struct PythonPlugins(Py<PyAny>);

impl PythonPlugins {
    /// A `ScenarioError` becomes the library's error, which also names the key.
    fn with<T>(&self, call: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> Result<T, String> {
        in_python(|py| match call(self.0.bind(py)) {
            Err(error) if error.is_instance_of::<ScenarioError>(py) => {
                Ok(Err(error.value(py).to_string()))
            }
            result => result.map(Ok),
        })
    }

    fn make<T>(
        &self,
        kind: &str,
        name: &str,
        parameters: &Table,
        adapt: fn(&Bound<PyAny>) -> PyResult<T>,
    ) -> Result<Box<T>, String> {
        self.with(|plugins| {
            let parameters = pythonize::pythonize(plugins.py(), parameters)?;
            adapt(&plugins.call_method1("make", (kind, name, parameters))?).map(Box::new)
        })
    }
}

impl Plugins for PythonPlugins {
    fn signature(&self, kind: &str, name: &str) -> Result<Option<Signature>, String> {
        let found: Option<_> =
            self.with(|plugins| plugins.call_method1("signature", (kind, name))?.extract())?;
        Ok(found.map(|(names, required, is_open)| Signature {
            names,
            required,
            is_open,
        }))
    }

    fn policy(&self, name: &str, parameters: &Table) -> Result<Box<dyn Policy>, String> {
        Ok(self.make("policy", name, parameters, PythonPolicy::new)?)
    }

    fn router(&self, name: &str, parameters: &Table) -> Result<Box<dyn Router>, String> {
        Ok(self.make("router", name, parameters, PythonRouter::new)?)
    }

    fn eviction(&self, name: &str, parameters: &Table) -> Result<Box<dyn Eviction>, String> {
        Ok(self.make("eviction", name, parameters, PythonEviction::new)?)
    }

    fn delegate(&self, job: &str) -> Option<String> {
        in_python(|py| self.0.call_method1(py, "delegate", (job,))?.extract(py))
    }
}
