//! What a function was given, in a form that can be read without the GIL.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use toml::{Table, Value};
use twinfer::{Registry, ScenarioBuilder, validate};

use crate::errors::bad_input;
use crate::plugins::registry;

/// The names of the built-in scenarios.
#[pyfunction]
pub(crate) fn built_in_scenarios() -> Vec<&'static str> {
    ScenarioBuilder::built_in_names().collect()
}

/// Dotted keys, in the order in which they are set.
fn read_settings(settings: Vec<(String, Bound<PyAny>)>) -> PyResult<Vec<(String, Value)>> {
    let read = |(key, value): (String, Bound<PyAny>)| match pythonize::depythonize(&value) {
        Ok(value) => Ok((key, value)),
        Err(cause) => Err(bad_input(format_args!("{key}: {cause}"))),
    };
    settings.into_iter().map(read).collect()
}

enum Source {
    NameOrPath(PathBuf),
    Sections(Table),
}

/// A scenario's name, path or sections, with the settings on top of it.
#[pyclass(module = "twinfer._native", frozen)]
pub(crate) struct Scenario {
    source: Source,
    settings: Vec<(String, Value)>,
    registry: Registry,
}

#[pymethods]
impl Scenario {
    #[new]
    fn new(
        source: &Bound<PyAny>,
        settings: Vec<(String, Bound<PyAny>)>,
        plugins: Py<PyAny>,
    ) -> PyResult<Self> {
        let source = if source.is_instance_of::<PyDict>() {
            Source::Sections(pythonize::depythonize(source).map_err(bad_input)?)
        } else {
            Source::NameOrPath(source.extract()?)
        };
        Ok(Self {
            source,
            settings: read_settings(settings)?,
            registry: registry(plugins),
        })
    }
}

impl Scenario {
    pub(crate) fn builder(&self) -> twinfer::Result<ScenarioBuilder> {
        let mut builder = match &self.source {
            Source::NameOrPath(path) => ScenarioBuilder::load(path)?,
            Source::Sections(sections) => ScenarioBuilder::from_toml(&sections.to_string())?,
        };
        for (key, value) in &self.settings {
            builder = builder.set(key, value)?;
        }
        Ok(builder.registry(&self.registry))
    }
}

/// The files of measured runs, with the settings on top of each run. With no file, they are the built-in runs.
#[pyclass(module = "twinfer._native", frozen)]
pub(crate) struct Measurements {
    paths: Vec<PathBuf>,
    scenario: Option<String>,
    corrections: Option<PathBuf>,
    settings: Vec<(String, Value)>,
    registry: Registry,
}

#[pymethods]
impl Measurements {
    #[new]
    fn new(
        paths: Vec<PathBuf>,
        scenario: Option<String>,
        corrections: Option<PathBuf>,
        settings: Vec<(String, Bound<PyAny>)>,
        plugins: Py<PyAny>,
    ) -> PyResult<Self> {
        Ok(Self {
            paths,
            scenario,
            corrections,
            settings: read_settings(settings)?,
            registry: registry(plugins),
        })
    }
}

impl Measurements {
    pub(crate) fn read(&self) -> twinfer::Result<validate::Measurements> {
        let mut measurements = if self.paths.is_empty() {
            validate::Measurements::built_in()
        } else {
            validate::Measurements::read_all(
                &self.paths,
                self.scenario.as_deref(),
                self.corrections.as_deref(),
            )?
        };
        for (key, value) in &self.settings {
            measurements = measurements.set(key, value)?;
        }
        Ok(measurements.registry(&self.registry))
    }
}
