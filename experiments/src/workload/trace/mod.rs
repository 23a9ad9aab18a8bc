//! Recorded traffic. A file's format is recognised from its content.
//!
//! To add a format: if it is a table, add its columns' names to `csv.rs`, and if it is JSON its fields' names to
//! `json.rs`. Each of those also says what unit of time the names imply.

mod cells;
mod classes;
mod conversations;
mod csv;
mod json;
mod limits;
mod loaded;
mod public;
mod repeated;
mod rows;
mod script;
mod units;

pub(crate) use cells::{images_cell, prefix_cell};
pub(super) use loaded::Trace;
pub(super) use script::TraceScript;
