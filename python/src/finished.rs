//! A result, and its rows as Python's lists.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use twinfer::embedding::{self, Cell, Rows, cancellation_point};

/// A result of any kind. A `Call` gives its page and its columns.
#[pyclass(module = "twinfer._native", frozen)]
pub(crate) struct Finished(pub(crate) embedding::Finished);

#[pymethods]
impl Finished {
    /// What the command prints with `--json`.
    fn json<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &self.0.report.json)?)
    }

    /// What it prints without.
    fn text(&self) -> &str {
        &self.0.report.text
    }
}

/// A list for each column, by its name.
pub(crate) fn columns<'py>(
    py: Python<'py>,
    Rows { names, rows }: Rows,
) -> PyResult<Bound<'py, PyDict>> {
    let lists = Vec::from_iter(names.iter().map(|_| PyList::empty(py)));
    for row in rows {
        cancellation_point();
        for (list, cell) in lists.iter().zip(row) {
            list.append(value(py, cell)?)?;
        }
    }
    let columns = PyDict::new(py);
    for (name, list) in names.into_iter().zip(lists) {
        columns.set_item(name, list)?;
    }
    Ok(columns)
}

fn value(py: Python, cell: Cell) -> PyResult<Py<PyAny>> {
    match cell {
        Cell::Empty => Ok(py.None()),
        Cell::Flag(flag) => flag.into_py_any(py),
        Cell::Unsigned(number) => number.into_py_any(py),
        Cell::Signed(number) => number.into_py_any(py),
        Cell::Float(number) => number.into_py_any(py),
        Cell::Text(text) => text.into_py_any(py),
        Cell::List(cells) => {
            let items: PyResult<Vec<_>> = cells.into_iter().map(|cell| value(py, cell)).collect();
            items?.into_py_any(py)
        }
    }
}
