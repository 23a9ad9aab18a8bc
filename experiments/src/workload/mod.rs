//! The requests of a run, and the clients that send them.
//!
//! A scenario's `[workload]` becomes a [`Workload`], drawn at random or read from a trace. Both twins take requests
//! through the [`Arrivals`] trait, so a program can bring its own: an [`ArrivalList`], or any type with that trait.

mod clients;
mod habits;
mod images;
mod lengthened;
mod list;
mod loaded;
mod population;
mod request;
mod sharegpt;
mod source;
mod synthetic;
mod times;
mod trace;
mod unique_ids;

pub use list::ArrivalList;
pub use loaded::Workload;
pub(crate) use trace::{images_cell, prefix_cell};
pub use twinfer_scheduler::{Arrival, Arrivals, SharedPrefix};
pub(crate) use unique_ids::UniqueIds;
