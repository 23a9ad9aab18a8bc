//! The latencies that requests should stay within, as policies and routers see them.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::units::Nanos;

/// One request's service level objective. The default has no bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RequestSlo {
    /// Time to first token.
    pub ttft: Option<Nanos>,
    /// Mean time per output token after the first.
    pub tpot: Option<Nanos>,
    /// End-to-end latency.
    pub e2el: Option<Nanos>,
}

/// The SLO of each class, and that of all other requests.
#[derive(Default)]
pub(crate) struct SloTable {
    pub(crate) common: Option<Arc<RequestSlo>>,
    pub(crate) by_class: FxHashMap<String, Arc<RequestSlo>>,
}

impl SloTable {
    pub(crate) fn new(
        common: RequestSlo,
        by_class: impl IntoIterator<Item = (String, RequestSlo)>,
    ) -> Self {
        let by_class = by_class.into_iter();
        Self {
            common: (common != RequestSlo::default()).then(|| Arc::new(common)),
            by_class: by_class.map(|(name, slo)| (name, Arc::new(slo))).collect(),
        }
    }

    pub(crate) fn of(&self, class: Option<&str>) -> Option<Arc<RequestSlo>> {
        let own = class.and_then(|name| self.by_class.get(name));
        own.or(self.common.as_ref()).cloned()
    }
}
