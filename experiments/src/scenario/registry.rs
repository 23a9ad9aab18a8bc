//! Policies, routers, eviction policies and backends by name.

use std::convert::identity;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use twinfer_scheduler::{Eviction, Policy, Router, eviction, policy, router};

use super::factories::{Factories, Origin};
use super::plugins::Plugins;
#[cfg(feature = "engine")]
use crate::backend::{self, Backend, BackendTable, Override, Placement, UserKernels};
#[cfg(feature = "engine")]
use crate::error::Result;

/// The policies, routers, eviction policies and backends that a scenario can name. It starts with the built-in ones.
///
/// Every scheduler gets a policy and an eviction policy of its own, and every worker group a router, so what is
/// registered is a way to make one: a type that is read from the scenario, or a closure, which may carry data.
///
/// ```
/// use std::sync::Arc;
/// use twinfer::{Policy, Rank, Registry, Request, ScenarioBuilder};
///
/// struct ByTable(Arc<Vec<u32>>);
///
/// impl Policy for ByTable {
///     fn rank(&self, request: &Request) -> Rank {
///         Rank::from(self.0[request.id().0 as usize % self.0.len()])
///     }
/// }
///
/// let table = Arc::new(vec![3, 1, 2]);
/// let registry = Registry::new().policy_fn("by-table", move || ByTable(table.clone()));
/// let scenario = ScenarioBuilder::new("qwen3-8b").registry(&registry).policy("by-table").build()?;
/// # Ok::<(), twinfer::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Registry {
    pub(crate) policies: Factories<dyn Policy>,
    pub(crate) routers: Factories<dyn Router>,
    pub(crate) evictions: Factories<dyn Eviction>,
    #[cfg(feature = "engine")]
    pub(crate) backends: BackendTable,
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl Registry {
    /// The built-in policies, routers, eviction policies and backends.
    pub fn new() -> Self {
        let empty = Self {
            policies: Factories::new("policy", Plugins::policy),
            routers: Factories::new("router", Plugins::router),
            evictions: Factories::new("eviction", Plugins::eviction),
            #[cfg(feature = "engine")]
            backends: BackendTable::new(),
        };
        empty
            .policy::<policy::DelayedPrefill>("delayed-prefill")
            .policy::<policy::Edf>("edf")
            .policy::<policy::Fcfs>("fcfs")
            .policy::<policy::LongestPrefix>("longest-prefix")
            .policy::<policy::Mlfq>("mlfq")
            .policy::<policy::Priority>("priority")
            .policy::<policy::Sglang>("sglang")
            .policy::<policy::ShortestPrompt>("shortest-prompt")
            .policy::<policy::Sjf>("sjf")
            .policy::<policy::SloAware>("slo-aware")
            .policy::<policy::Vtc>("vtc")
            .router::<router::ConversationAffinity>("conversation-affinity")
            .router::<router::LeastLoaded>("least-loaded")
            .router::<router::Llumnix>("llumnix")
            .router::<router::PowerOfTwo>("power-of-two")
            .router::<router::PrefixAware>("prefix-aware")
            .router::<router::RoundRobin>("round-robin")
            .eviction::<eviction::Lfu>("lfu")
            .eviction::<eviction::Lru>("lru")
            .eviction::<eviction::Marconi>("marconi")
            .eviction::<eviction::PinConversations>("pin")
    }

    /// Adds a policy whose fields are read from the scenario's `[policy]` table. A scenario picks it with
    /// `engine.policy = name`. It takes the place of any other of that name.
    #[must_use]
    pub fn policy<P: Policy + DeserializeOwned + 'static>(self, name: &str) -> Self {
        self.add_policy::<P, P>(name, Origin::Type, identity)
    }

    /// Adds a policy that `make` gives, and that has no parameters.
    #[must_use]
    pub fn policy_fn<P: Policy + 'static>(
        self,
        name: &str,
        make: impl Fn() -> P + Send + Sync + 'static,
    ) -> Self {
        self.policy_with(name, move |()| make())
    }

    /// Adds a policy that `make` gives from a struct of parameters, whose fields are read from `[policy]`.
    #[must_use]
    pub fn policy_with<Parameters: DeserializeOwned, P: Policy + 'static>(
        self,
        name: &str,
        make: impl Fn(Parameters) -> P + Send + Sync + 'static,
    ) -> Self {
        self.add_policy(name, Origin::Closure, make)
    }

    /// Adds a router whose fields are read from `[router]`. A scenario picks it with `engine.router = name`.
    #[must_use]
    pub fn router<R: Router + DeserializeOwned + 'static>(self, name: &str) -> Self {
        self.add_router::<R, R>(name, Origin::Type, identity)
    }

    /// Adds a router that `make` gives, and that has no parameters.
    #[must_use]
    pub fn router_fn<R: Router + 'static>(
        self,
        name: &str,
        make: impl Fn() -> R + Send + Sync + 'static,
    ) -> Self {
        self.router_with(name, move |()| make())
    }

    /// Adds a router that `make` gives from a struct of parameters, whose fields are read from `[router]`.
    #[must_use]
    pub fn router_with<Parameters: DeserializeOwned, R: Router + 'static>(
        self,
        name: &str,
        make: impl Fn(Parameters) -> R + Send + Sync + 'static,
    ) -> Self {
        self.add_router(name, Origin::Closure, make)
    }

    /// Adds an eviction policy whose fields are read from `[eviction]`. A scenario picks it with
    /// `engine.eviction = name`.
    #[must_use]
    pub fn eviction<E: Eviction + DeserializeOwned>(self, name: &str) -> Self {
        self.add_eviction::<E, E>(name, Origin::Type, identity)
    }

    /// Adds an eviction policy that `make` gives, and that has no parameters.
    #[must_use]
    pub fn eviction_fn<E: Eviction>(
        self,
        name: &str,
        make: impl Fn() -> E + Send + Sync + 'static,
    ) -> Self {
        self.eviction_with(name, move |()| make())
    }

    /// Adds an eviction policy that `make` gives from a struct of parameters, whose fields are read from `[eviction]`.
    #[must_use]
    pub fn eviction_with<Parameters: DeserializeOwned, E: Eviction>(
        self,
        name: &str,
        make: impl Fn(Parameters) -> E + Send + Sync + 'static,
    ) -> Self {
        self.add_eviction(name, Origin::Closure, make)
    }

    /// With what a host has under any name that the registry lacks.
    pub(crate) fn with_plugins(mut self, plugins: Arc<dyn Plugins>) -> Self {
        self.policies.plugins.0 = Some(plugins.clone());
        self.routers.plugins.0 = Some(plugins.clone());
        self.evictions.plugins.0 = Some(plugins);
        self
    }

    pub(crate) fn plugins(&self) -> Option<&dyn Plugins> {
        self.policies.plugins.as_deref()
    }

    fn add_policy<Parameters: DeserializeOwned, P: Policy + 'static>(
        mut self,
        name: &str,
        origin: Origin,
        make: impl Fn(Parameters) -> P + Send + Sync + 'static,
    ) -> Self {
        self.policies
            .add(name, origin, move |parameters| Box::new(make(parameters)));
        self
    }

    fn add_router<Parameters: DeserializeOwned, R: Router + 'static>(
        mut self,
        name: &str,
        origin: Origin,
        make: impl Fn(Parameters) -> R + Send + Sync + 'static,
    ) -> Self {
        self.routers
            .add(name, origin, move |parameters| Box::new(make(parameters)));
        self
    }

    fn add_eviction<Parameters: DeserializeOwned, E: Eviction>(
        mut self,
        name: &str,
        origin: Origin,
        make: impl Fn(Parameters) -> E + Send + Sync + 'static,
    ) -> Self {
        self.evictions
            .add(name, origin, move |parameters| Box::new(make(parameters)));
        self
    }
}

#[cfg(feature = "engine")]
impl Registry {
    /// Adds a backend that `open` gives for each rank. A scenario picks it with `engine.backend = name`. It takes the
    /// place of any other of that name.
    ///
    /// A backend that reports a GPU's memory gets all of it for each rank, and the ranks of any other share the
    /// host's. All-reduces go through the host, unless the backend has a [`Backend::breaker`].
    #[must_use]
    pub fn backend<B: Backend + 'static>(
        mut self,
        name: &str,
        open: impl Fn(&Placement) -> backend::Result<B> + Send + Sync + 'static,
    ) -> Self {
        let open = move |place: &Placement| Ok(Box::new(open(place)?) as _);
        self.backends.add(name, Box::new(open));
        self
    }

    /// Adds a backend that is the one named `base`, but for the calls that an override takes. `make` gives that for
    /// each rank. The base is built in, or has been added before.
    #[must_use]
    pub fn backend_over<O: Override + 'static>(
        mut self,
        name: &str,
        base: &str,
        make: impl Fn() -> O + Send + Sync + 'static,
    ) -> Self {
        let make = move || Box::new(make()) as _;
        self.backends.add_override(name, base, Box::new(make));
        self
    }

    /// Puts the CUDA files in `folder` in place of the built-in ones of the same names, as `--kernels` does. They are
    /// read now. They count for `cuda`, `cuda-emulated` and the overrides of those, and a run on any other backend
    /// is then refused.
    pub fn cuda_kernels(mut self, folder: impl AsRef<std::path::Path>) -> Result<Self> {
        self.backends.kernels = Some(UserKernels::read(folder.as_ref())?);
        Ok(self)
    }
}
