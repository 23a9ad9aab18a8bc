//! What an observer is shown of the requests that a step skipped over.

use crate::record::Emitted;
use crate::request::{Request, RequestIndex};
use crate::steady_decodes::SteadyDecodes;
use crate::units::Nanos;

/// The tokens that a step has given to the requests that it [skipped over](crate::Cluster::skip_steps), all
/// after the same gap.
#[derive(Clone, Copy)]
pub struct SteadyTokens<'a> {
    steady: &'a SteadyDecodes,
    /// A thin reference keeps the whole in two registers.
    requests: &'a Vec<Request>,
}

/// Two steps of one worker that agree in this have skipped over the same requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    num_changes: u64,
    num_requests: u32,
}

impl<'a> SteadyTokens<'a> {
    /// Those of the step that completed last, if it gave any.
    #[inline]
    pub(crate) fn of(steady: &'a SteadyDecodes, requests: &'a Vec<Request>) -> Option<Self> {
        (steady.completed.num_requests > 0).then_some(Self { steady, requests })
    }

    /// How many requests there are.
    #[inline]
    pub fn count(&self) -> u32 {
        self.steady.completed.num_requests
    }

    /// Their tokens: one each, and their accepted drafts.
    #[inline]
    pub fn total(&self) -> u32 {
        self.count() + self.steady.completed.num_accepted_drafts
    }

    /// The time since their previous tokens.
    #[inline]
    pub fn gap(&self) -> Nanos {
        self.steady.completed.gap
    }

    /// Tells in constant time whether they are the requests of an earlier step.
    #[inline]
    pub fn membership(&self) -> Membership {
        let drafts = self.steady.drafts.as_ref();
        Membership {
            num_changes: self.steady.num_caught_up + drafts.map_or(0, |drafts| drafts.num_changes),
            num_requests: self.count(),
        }
    }

    /// Each request's tokens, in no particular order.
    pub fn to_vec(&self) -> Vec<Emitted> {
        let emitted = |index: RequestIndex| {
            let request = &self.requests[index];
            let tokens = 1 + request.num_accepted_drafts;
            Emitted::new(request.id(), tokens, Some(self.gap()))
        };
        if let Some(drafts) = &self.steady.drafts {
            return drafts.last_round.iter().copied().map(emitted).collect();
        }
        let with_token = self.steady.lags().filter(|(_, lag)| lag.completed > 0);
        with_token.map(|(index, _)| emitted(index)).collect()
    }
}
