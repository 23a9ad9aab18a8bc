//! Playing a scenario on either twin: [`simulate`] on the simulator and, with the feature `engine`, `run` on the real
//! engine. The same scheduler makes the decisions for both, and both give a [`Run`](crate::metrics::Run).

mod binding;
mod evidence;
mod interval;
mod options;
mod playing;
#[cfg(feature = "engine")]
mod real;
#[cfg(feature = "engine")]
mod real_time;
mod replay;
mod simulate;

pub(crate) use evidence::{Assessment, from_track_record};
pub(crate) use interval::annotate;
pub use options::RunOptions;
pub(crate) use options::warn_of_doubts;
pub(crate) use playing::{simulate_for, simulate_observed, simulate_quietly};
#[cfg(feature = "engine")]
pub use real::*;
pub use replay::{Mismatch, Replay, RunRecording, VllmReplay, VllmStep, replay};
pub use simulate::{simulate, simulate_with};
