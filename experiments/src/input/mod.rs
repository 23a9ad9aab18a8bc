//! Reading what users write: files, tables, dates and keys.

mod class_names;
mod files;
pub(crate) mod hub;
mod inputs;
mod kernel_tables;
mod keys;
mod quotes;
mod table;
mod times;

pub(crate) use class_names::{absolute_class_name, class_name_from, names_a_class};
pub(crate) use files::{
    MAX_DATA_MIB, MAX_SETTINGS_MIB, absolute, list_folder, read_stdin, read_text,
};
#[cfg(feature = "engine")]
pub(crate) use files::{MAX_IMAGE_MIB, read_bytes};
pub(crate) use inputs::Inputs;
pub(crate) use kernel_tables::KernelTables;
pub(crate) use keys::{
    canonical_name, check_keys, field_names, nearest, parse_value, plain_key, strict, suggest,
    typed,
};
pub(crate) use table::{
    CsvRow, CsvTable, count_lines, plain_name, with_formula_guard, without_formula_guard,
};
pub(crate) use times::unambiguous_day;
pub(crate) use times::{DateCell, seconds_since_first};
