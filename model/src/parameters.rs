//! How many parameters a model has, counted from the [layer descriptions](crate::layers).

use crate::layers::BlockCounts;
use crate::{ModelSpec, Shard};

/// The parameters of a language model, without its MTP head and its vision tower. Scales are not parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameters {
    /// All of them.
    pub total: u64,
    /// The same with only the experts that one token is routed to.
    pub active: u64,
}

impl ModelSpec {
    /// Counts its parameters.
    pub fn parameters(&self) -> Parameters {
        let mut routed = 0;
        let mut total = 0;
        for (block, count) in BlockCounts::of_trunk(&Shard::whole(self), 0).by_role() {
            total += (count * block.parameters()) as u64;
            routed += (count * block.expert_parameters()) as u64;
        }
        let idle = match self.moe {
            Some(moe) => routed / moe.experts as u64 * (moe.experts - moe.top_k) as u64,
            None => 0,
        };
        Parameters {
            total,
            active: total - idle,
        }
    }
}
