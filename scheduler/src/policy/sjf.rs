//! The `sjf` policy, after Qiu et al., "Efficient Interactive LLM Serving with Proxy Model-based
//! Sequence Length Prediction" (AIOps 2024).

use serde::Deserialize;

use super::interface::Policy;
use crate::rank::Rank;
use crate::request::Request;

/// The shortest predicted output is admitted first, and among equals the shortest prompt. This
/// lowers the mean latency under load, and can starve long answers. A preempted request goes to the
/// front.
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct Sjf {}

impl Policy for Sjf {
    fn can_skip(&self) -> bool {
        true
    }

    fn preempts_last_admitted(&self) -> bool {
        true
    }

    fn rank(&self, request: &Request) -> Rank {
        if request.preemptions() > 0 {
            return Rank::FRONT;
        }
        let predicted = i32::try_from(request.predicted_output_len()).unwrap_or(i32::MAX);
        Rank::from((predicted, request.prompt_len()))
    }
}
