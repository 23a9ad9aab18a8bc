//! Reading what users write: files, tables, dates and keys.

mod files;
pub(crate) mod hub;
mod kernel_tables;
mod keys;
mod table;
mod times;

pub(crate) use files::{MAX_DATA_MIB, MAX_SETTINGS_MIB, absolute, list_folder, read_text};
#[cfg(feature = "engine")]
pub(crate) use files::{MAX_IMAGE_MIB, read_bytes};
pub(crate) use kernel_tables::KernelTables;
pub(crate) use keys::{field_names, parse_value, plain_key, strict, suggest, typed, unknown_key};
pub(crate) use table::{CsvRow, CsvTable, plain_name};
pub(crate) use times::unambiguous_day;
pub(crate) use times::{DateCell, seconds_since_first};
