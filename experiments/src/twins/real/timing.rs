//! A profile from a backend's own kernel times.

use std::path::Path;
use std::time::Duration;

use twinfer_engine::{Calibration, Runner, WeightSource};
use twinfer_model::{Bytes, Checkpoint, Mixer, Shard, WeightBytes};
use twinfer_scheduler::Role;
use twinfer_sim::{Host, Profile, Timing};

use super::setup::{EngineSetup, WorkerPlace, activation_dtype, naming_fallbacks, open_hosts};
use crate::backend::RankPlacement;
use crate::error::Result;
use crate::progress;
use crate::scenario::Scenario;
use crate::supervision::cancellation_point;

/// No round of timings begins later than this.
const TIME_BUDGET: Duration = Duration::from_secs(25);
/// Layers are kept until their weights are this large, which is several times any processor's cache.
const ENOUGH_WEIGHTS: Bytes = Bytes(200 << 20);
/// The least `cpu_offload_gb`, which keeps the first layer's experts on the host and no others.
const OFFLOAD_OF_ONE_LAYER: f64 = f64::MIN_POSITIVE;

/// Times one rank's share of the scenario's model, with only as many layers as it takes. Their weights are random,
/// unless they are in a GGUF file.
pub(crate) fn time_backend(scenario: &Scenario) -> Result<Profile> {
    time_backend_in(scenario, None)
}

/// The same for a process that would have only one of the scenario's workers.
pub(super) fn time_backend_in(scenario: &Scenario, place: Option<WorkerPlace>) -> Result<Profile> {
    let mut setup = cut_down(scenario, place)?;
    let device = setup.info.device.clone();
    progress::notice(format_args!(
        "Timing the kernels on {device}, for about half a minute."
    ));

    let measured = time_one_rank(&mut setup, scenario, TIME_BUDGET)?;

    let to_timing = |&(op, micros)| Timing { op, micros };
    let timings: Vec<Timing> = measured.timings.iter().map(to_timing).collect();
    let host_timings: Vec<Timing> = measured.host_timings.iter().map(to_timing).collect();
    let mut host = Host::default();
    host.gap_micros = measured.gap_micros;
    host.eager_op_micros = measured.launch_micros;
    let profile = setup.scenario.profile().clone();
    let backend = &setup.backend.name;
    let mut profile = match setup.info.gpu_memory {
        Some(_) => profile.with_timings(backend, &timings, host),
        None => profile.with_timings_alone(&device, backend, &timings, host),
    };
    let states_its_link = scenario.document.get("hardware", "pcie_gb_per_s").is_some();
    if !states_its_link && let Some(rate) = measured.copy_gb_per_s {
        // The simulator's copies reach only this share of a link's rate.
        profile.device.pcie_gb_per_s = rate / profile.device.bandwidth_share;
    }
    if let Some(source) = profile.sources.get_mut("laws") {
        let device = naming_fallbacks(&device, measured.failed_trials);
        *source += &format!(" It ran on: {device}.");
    }
    Ok(profile.with_host_timings(backend, &host_timings))
}

/// Makes each call that [`time_backend`] would, for a backend that only takes notes.
pub(crate) fn rehearse_timing(scenario: &Scenario) -> Result<()> {
    time_one_rank(&mut cut_down(scenario, None)?, scenario, Duration::ZERO).map(drop)
}

fn cut_down(scenario: &Scenario, place: Option<WorkerPlace>) -> Result<EngineSetup> {
    let mut setup = EngineSetup::for_worker(scenario, place)?;
    keep_one_plain_group(&mut setup.scenario);
    keep_enough_layers(&mut setup.scenario)?;
    Ok(setup)
}

fn time_one_rank(
    setup: &mut EngineSetup,
    whole: &Scenario,
    budget: Duration,
) -> Result<Calibration> {
    let deployment = setup.deploy()?;
    let group = deployment.output_group();
    // The rank gets the share of the device that it has in the whole run.
    let place = RankPlacement {
        dtype: activation_dtype(&group.settings.engine),
        ranks: 0..1,
        total_ranks: setup.host.total,
    };
    let checkpoint = open_if_gguf(whole)?;
    let mut runner = Runner::with_host(
        setup.backend.open_ranks(&place)?.remove(0),
        open_hosts(&group.shard, &place)?.pop(),
        &group.shard,
        &group.memory,
        checkpoint
            .as_ref()
            .map_or(WeightSource::Random, WeightSource::Checkpoint),
    )?;
    Ok(runner.calibrate_with_cancellation_point(budget, cancellation_point)?)
}

/// One matrix of a GGUF file may have several formats, which only its own weights have.
fn open_if_gguf(scenario: &Scenario) -> Result<Option<Checkpoint>> {
    if !scenario.model.is_gguf_as_stored() {
        return Ok(None);
    }
    Ok(Some(Checkpoint::open(
        Path::new(scenario.model_name()),
        scenario.engine().safetensors_load_strategy,
    )?))
}

/// Keeps the group that decodes, without graphs, drafts or a vision tower.
fn keep_one_plain_group(scenario: &mut Scenario) {
    let mut group = scenario
        .groups
        .pop()
        .expect("a scenario has a worker group");
    group.role = Role::Combined;
    let engine = &mut group.engine;
    engine.enforce_eager = true;
    engine.language_model_only = true;
    engine.num_speculative_tokens = 0;
    engine.synthetic_acceptance_rates = None;
    engine.synthetic_acceptance_length = None;
    scenario.groups = vec![group];
}

/// Cuts the model after an attention layer, once it has enough weights and every kind of layer.
fn keep_enough_layers(scenario: &mut Scenario) -> Result<()> {
    let shard = Shard::new(scenario.model(), scenario.engine())?;
    let weights = WeightBytes::new(&shard, scenario.engine());
    let layers = &mut scenario.spec.layers;
    let of_layers = weights.total() + weights.offloaded - weights.embeddings;
    let enough = ENOUGH_WEIGHTS * layers.len() / of_layers;
    let has_experts_on_both_sides = (1..layers.len()).contains(&shard.host_expert_layers);
    let fewest = if has_experts_on_both_sides { 2 } else { 1 };
    let is_representative = |&count: &usize| {
        let kept = &layers[..count];
        kept[count - 1].mixer == Mixer::Attention && layers.iter().all(|layer| kept.contains(layer))
    };
    let Some(count) = (enough.max(fewest) as usize..layers.len()).find(is_representative) else {
        return Ok(());
    };
    layers.truncate(count);
    if has_experts_on_both_sides && shard.host_expert_layers >= count {
        scenario.groups[0].engine.cpu_offload_gb = OFFLOAD_OF_ONE_LAYER;
    }
    Ok(())
}

/// For whatever reports times that it has measured.
pub(crate) fn warn_if_unoptimised() {
    if cfg!(debug_assertions) {
        tracing::warn!(
            "this build is not optimised, so the times that it measures are too long; build with --release"
        );
    }
}
