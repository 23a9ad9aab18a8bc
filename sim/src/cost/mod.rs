//! From operations to time.

mod fit;
mod law;
mod pricer;
mod work;

pub use fit::Timing;
pub use law::Law;
pub use pricer::{Pricer, StepPrice};
pub use work::Kernel;
pub(crate) use work::Work;
