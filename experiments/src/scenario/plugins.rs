//! Policies, routers and eviction policies that a host program has in its own language.

use toml::Table;
use twinfer_scheduler::{Eviction, Policy, Router};

/// What a host knows beside the registry's own. A message that it gives is bad input. Where the user's code fails, it
/// [aborts](crate::embedding::abort).
pub trait Plugins: Send + Sync {
    /// What it takes to make the `policy`, `router` or `eviction` of this name. `None` if the host has none.
    fn signature(&self, kind: &str, name: &str) -> Result<Option<Signature>, String>;

    /// A new policy, from parameters that fit its signature.
    fn policy(&self, name: &str, parameters: &Table) -> Result<Box<dyn Policy>, String>;

    /// The same for a router.
    fn router(&self, name: &str, parameters: &Table) -> Result<Box<dyn Router>, String>;

    /// The same for an eviction policy.
    fn eviction(&self, name: &str, parameters: &Table) -> Result<Box<dyn Eviction>, String>;

    /// The answer of another process's [`JobRunner`](crate::embedding::JobRunner) to one simulation of a sweep. With
    /// `None`, the calling thread does it. An interpreter may run only one thread at a time.
    fn delegate(&self, job: &str) -> Option<String>;
}

/// The parameters of a policy, a router or an eviction policy.
#[derive(Clone, Debug, Default)]
pub struct Signature {
    /// All that it names.
    pub names: Vec<String>,
    /// Those of them that have no default.
    pub required: Vec<String>,
    /// Whether it takes any other too.
    pub is_open: bool,
}

impl Signature {
    pub(super) fn has_name(&self, key: &str) -> bool {
        self.names.iter().any(|name| name == key)
    }

    pub(super) fn takes(&self, key: &str) -> bool {
        self.is_open || self.has_name(key)
    }
}
