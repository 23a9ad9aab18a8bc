//! Warnings of settings that have no effect.

use toml::Value;
use twinfer_model::EngineVersion;
use twinfer_scheduler::Role;

use super::group::GroupSettings;
use super::resolved::Scenario;
use super::workload::{SYNTHETIC_KEYS, WorkloadSettings};

const SGLANG_1: EngineVersion = EngineVersion::new(1, 0, 0);

impl Scenario {
    pub(crate) fn warn_of_unused_keys(&self) {
        let mut unused = SYNTHETIC_KEYS.to_vec();
        unused.retain(|key| self.document.get("workload", key).is_some());
        if self.workload().trace.is_some() && !unused.is_empty() {
            tracing::warn!("the trace takes the place of {}", unused.join(", "));
        }
        let mut groups = self.groups().iter();
        if self.storage_link().is_some() && !groups.any(|group| group.engine.enable_prefix_caching)
        {
            tracing::warn!("[storage] has no effect without enable_prefix_caching");
        }
        if self.classes.is_empty() {
            warn_of_workload(self.workload());
        }
        for class in &self.classes {
            warn_of_workload(&class.settings);
        }
        for group in self.groups() {
            self.warn_of_policy(group);
            warn_of_caching(group);
            warn_of_router(group);
        }
    }

    fn warn_of_policy(&self, group: &GroupSettings) {
        let has_trace = self.workload().trace.is_some();
        match group.engine.policy.as_str() {
            "edf" => {
                let of_classes = self.classes.iter().map(|class| &class.slo);
                let mut slos = of_classes.chain([self.slo()]);
                if slos.all(|slo| slo.ttft_ms.is_none() && slo.e2el_ms.is_none()) {
                    tracing::warn!("edf has no deadlines to go by; set slo.ttft_ms or slo.e2el_ms");
                }
            }
            "sjf" => {
                let workload = self.workload();
                let is_hidden =
                    workload.max_tokens.is_some() && workload.prediction_error.is_none();
                if is_hidden && !has_trace && self.classes.is_empty() {
                    tracing::warn!(
                        "sjf has no lengths to go by, and takes the shortest prompt first; set workload.prediction_error"
                    );
                }
            }
            "slo-aware" if !self.classes.is_empty() => {
                let is_set = |key| self.document.get("policy", key).is_some();
                if is_set("ttft_ms") || is_set("tpot_ms") {
                    tracing::warn!(
                        "a class's own SLO takes the place of policy.ttft_ms and policy.tpot_ms"
                    );
                }
            }
            "sglang" => {
                let budget = group.engine.max_num_batched_tokens;
                let bound = group
                    .policy_parameters
                    .get("max_prefill_tokens")
                    .and_then(Value::as_integer);
                let is_current = group
                    .engine
                    .version
                    .is_none_or(|version| version >= SGLANG_1);
                if is_current
                    && bound.is_some_and(|tokens| tokens < budget.into())
                    && budget < group.engine.max_model_len
                {
                    tracing::warn!(
                        "policy.max_prefill_tokens is simulated as in SGLang 0.5; 1.0 raises it to the chunk size of {budget}"
                    );
                }
            }
            "vtc" if !has_trace && !self.classes.is_empty() => {
                let weights = group
                    .policy_parameters
                    .get("weights")
                    .and_then(Value::as_table);
                for name in weights.into_iter().flat_map(|weights| weights.keys()) {
                    if self.class(Some(name)).is_none() {
                        tracing::warn!(
                            "policy.weights has `{name}`, which is no class of the workload"
                        );
                    }
                }
            }
            _ => {}
        }
    }
}

fn warn_of_caching(group: &GroupSettings) {
    let engine = &group.engine;
    if engine.eviction != "lru" && !engine.enable_prefix_caching {
        tracing::warn!("engine.eviction has no effect without enable_prefix_caching");
    }
}

fn warn_of_router(group: &GroupSettings) {
    // A request never migrates between prefill workers, but `[engine]` names their router too.
    if group.engine.router == "llumnix" && group.role != Role::Prefill && group.num_workers() == 1 {
        tracing::warn!("llumnix has no other worker to move requests to; raise engine.replicas");
    }
}

fn warn_of_workload(workload: &WorkloadSettings) {
    if workload.dataset.is_some() && (workload.input_len.is_some() || workload.output_len.is_some())
    {
        tracing::warn!("the dataset takes the place of input_len and output_len");
    }
    if workload.rate_schedule.is_some() && workload.request_rate.is_some() {
        tracing::warn!("rate_schedule takes the place of request_rate");
    }
    let may_wait_for_an_answer =
        workload.turns.is_some() || workload.trace.is_some() || workload.max_concurrency.is_some();
    if workload.think_time_s.is_some() && !may_wait_for_an_answer {
        tracing::warn!("think_time_s has no effect without turns or max_concurrency");
    }
}
