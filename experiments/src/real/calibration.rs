//! A profile from a backend's own kernel times.

use std::time::Duration;

use anyhow::Result;
use twinfer_engine::Runner;
use twinfer_model::{Bytes, Mixer, Shard};
use twinfer_scheduler::Role;
use twinfer_sim::{Host, Profile, Timing};

use super::{Real, open_ranks};
use crate::registry::Plugins;
use crate::report::tell;
use crate::scenario::{Placed, Source};

/// No round of timings begins later than this.
const BUDGET: Duration = Duration::from_secs(25);
/// Layers are kept until their weights are this large, which is several times any cache.
const ENOUGH_WEIGHTS: Bytes = Bytes(200 << 20);

/// Times one rank's share of the scenario's model, with random weights and only as many layers as it takes.
pub(crate) fn calibrate(source: Source, plugins: &Plugins) -> Result<Profile> {
    let mut real = Real::new(source, plugins)?;
    let (info, devices, scenario) = (
        real.info.clone(),
        real.scenario.num_gpus() as usize,
        &mut real.scenario,
    );
    scenario.sides.drain(..scenario.sides.len() - 1);
    let side = &mut scenario.sides[0];
    (side.role, side.engine.enforce_eager) = (Role::Combined, true);
    (
        side.engine.language_model_only,
        side.engine.num_speculative_tokens,
    ) = (true, 0);
    (
        side.engine.synthetic_acceptance_rates,
        side.engine.synthetic_acceptance_length,
    ) = (None, None);
    let (shard, layers) = (
        Shard::new(&scenario.spec, &scenario.sides[0].engine)?,
        &mut scenario.spec.layers,
    );
    let weights = twinfer_model::Weights::new(&shard, &scenario.sides[0].engine);
    let enough = ENOUGH_WEIGHTS * layers.len() / (weights.total() - weights.embeddings);
    let whole = layers.len();
    let complete = |kept: &usize| {
        layers[kept - 1].mixer == Mixer::Attention
            && layers.iter().all(|layer| layers[..*kept].contains(layer))
    };
    layers.truncate(
        (enough.max(1) as usize..whole)
            .find(complete)
            .unwrap_or(whole),
    );

    tell(format_args!(
        "Timing the kernels on {}, for about half a minute.",
        info.device
    ));
    let deployment = real.plan()?;
    let (Placed { side, shard, plan }, scenario) = (deployment.last(), &deployment.scenario);
    let backend = open_ranks(
        &side.engine.backend,
        super::mode(&side.engine),
        0..1,
        devices,
    )?
    .remove(0);
    let mut runner = Runner::new(backend, shard, plan, twinfer_engine::Source::Random)?;
    let measured = runner.calibrate(BUDGET)?;
    let timings: Vec<Timing> = measured
        .timings
        .iter()
        .map(|&(op, micros)| Timing { op, micros })
        .collect();
    let mut host = Host::default();
    (host.gap_micros, host.eager_op_micros) = (measured.gap_micros, measured.launch_micros);
    let (profile, backend) = (
        Profile::clone(&scenario.profile),
        &scenario.sides[0].engine.backend,
    );
    Ok(match info.gpu_memory {
        Some(_) => profile.with_timings(backend, &timings, host),
        None => profile.with_timings_alone(&info.device, backend, &timings, host),
    })
}
