//! A scenario in the terms of a track record.

use twinfer_model::{EngineSettings, GraphMode};
use twinfer_sim::{MeasuredGroup, Speedup};

use crate::scenario::Scenario;
use crate::workload::Workload;

/// What not every run uses, as a track record names it, and whether a role's settings use it.
type RoleFeature = (&'static str, fn(&EngineSettings) -> bool);
const ROLE_FEATURES: [RoleFeature; 5] = [
    ("a host tier", EngineSettings::has_host_tier),
    ("data-parallel attention", |role| {
        role.data_parallel_size > 1
    }),
    ("drafts", |role| role.num_speculative_tokens > 0),
    ("offloaded weights", |role| role.cpu_offload_gb > 0.0),
    ("pipeline stages", |role| role.pipeline_parallel_size > 1),
];

/// A group of this one run.
pub(super) fn as_group(scenario: &Scenario, workload: &Workload) -> MeasuredGroup {
    let engine = scenario.engine();
    let name = scenario.model.plain_name();
    let device = &scenario.profile().device;
    let mut group = MeasuredGroup::of_run(&name, scenario.model(), device, engine.preset.engine());
    let versions = scenario
        .groups()
        .iter()
        .filter_map(|role| role.engine.version);
    group.versions.extend(versions.min());
    group.features = features(scenario, workload);
    group
        .tensor_parallel_sizes
        .push(engine.tensor_parallel_size);
    group.most_clients = workload.num_clients();
    let lengths = workload.mean_lengths();
    group.longest_context = lengths.input.saturating_add(lengths.output);
    group
}

fn features(scenario: &Scenario, workload: &Workload) -> Vec<String> {
    let roles = scenario.groups();
    let in_any_role =
        |(name, is_used): RoleFeature| (name, roles.iter().any(|role| is_used(&role.engine)));
    let mut features = Vec::from(ROLE_FEATURES.map(in_any_role));
    // Large prefills have no graph in any case, so only those of the decodes matter.
    let decoding = scenario.engine();
    features.extend([
        (
            "graphs turned off",
            decoding.enforce_eager || decoding.cudagraph_mode == GraphMode::None,
        ),
        ("GPUs of two types", scenario.mixes_gpus()),
        ("images", workload.has_images()),
        (
            "kernels of another speed",
            scenario.profile().speedup != Speedup::default(),
        ),
        ("links of another speed", scenario.has_own_links()),
        ("separate prefill workers", roles.len() > 1),
    ]);
    features.retain(|&(_, is_used)| is_used);
    features.into_iter().map(|(name, _)| name.into()).collect()
}
