//! From operations to time.

mod fit;
mod kernels;
mod law;
mod pricer;
mod spent;
mod work;

pub use fit::Timing;
pub use law::Law;
pub use pricer::{Pricer, StepPrice};
pub(crate) use spent::Part;
pub use spent::Spent;
pub use work::Kernel;
pub(crate) use work::Work;
