//! What a view or a value shows of itself in a debugger.

use pyo3::prelude::*;

/// The class's name, and each public attribute.
pub(crate) fn repr(object: &Bound<PyAny>) -> PyResult<String> {
    let class = object.get_type().name()?;
    let mut attributes = Vec::new();
    for name in object.dir()?.extract::<Vec<String>>()? {
        if name.starts_with('_') {
            continue;
        }
        match object.getattr(&name) {
            Ok(value) if value.is_callable() => {}
            Ok(value) => attributes.push(format!("{name}={value:?}")),
            Err(_) => return Ok(format!("<{class} of a call that has returned>")),
        }
    }
    Ok(format!("{class}({})", attributes.join(", ")))
}
