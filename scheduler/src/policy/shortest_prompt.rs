//! The `shortest-prompt` policy.

use serde::Deserialize;

use super::interface::Policy;
use crate::rank::Rank;
use crate::request::Request;

/// The shortest prompt first, which lowers mean TTFT under load and can starve long prompts. A
/// preempted request goes to the front, since its client is already waiting between tokens.
#[derive(Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct ShortestPrompt {}

impl Policy for ShortestPrompt {
    fn can_skip(&self) -> bool {
        true
    }

    fn preempts_last_admitted(&self) -> bool {
        true
    }

    fn rank(&self, request: &Request) -> Rank {
        if request.preemptions() > 0 {
            Rank::FRONT
        } else {
            request.prompt_len().into()
        }
    }
}
