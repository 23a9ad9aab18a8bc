//! A front: the simulator's routers, before workers in other processes.
//!
//! | File | Thread | Job |
//! |---|---|---|
//! | `routes.rs` | HTTP | Takes a client's request, and has a worker describe it |
//! | `workload.rs` | The caller's | Or takes the requests of a workload |
//! | `routing.rs` | The caller's | Asks the routers, and tells them what the workers report |
//! | `forward.rs`, `relay.rs` | HTTP | Send the request to its workers, and pass the answer back |
//! | `links.rs`, `monitor.rs` | HTTP | Know whether each worker is up, from its reports |

mod forward;
mod links;
mod metrics;
mod monitor;
mod relay;
mod routes;
mod routing;
mod workload;

pub use routing::{Front, FrontOptions, RoleOptions};
pub use workload::PromptLimits;
