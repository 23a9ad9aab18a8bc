//! The fit of many deployments together, from round guesses.
//!
//! A constant is its guess times an offset for all runs, one for the engine and one for the GPU's generation. Each
//! older version of an engine then differs from the next by five more. Nothing is keyed by model, row or load.

use std::collections::{BTreeMap, BTreeSet};

use twinfer_model::EngineVersion;
use twinfer_sim::{Host, Profile, Slowdown};

use super::constants::{constants_of, names, rounded_host, to_three_digits};
use super::response::{Residual, Response};
use super::solver::{Observation, Offset, Scope, Setup, constants_at, solve};
use crate::error::Result;
use crate::validate::case::Case;
use crate::{parallel, progress};

/// The error in TPOT that a run may be expected to keep.
const NOISE: f64 = 0.15;
const ODD_ERROR: f64 = 0.1;
/// However many runs a [recipe](Case::recipe) has, they pull no more than this many would alone. So it takes several
/// independent recipes to move a constant far from its guess.
const RUNS_PER_RECIPE: f64 = 3.0;

// How far engines and generations differ, as shares of a constant's own spread.
const ENGINE_SPREAD: f64 = 0.5;
const GENERATION_SPREAD: f64 = 0.4;

/// One field of a [`Slowdown`], and how far it may change from one measured version to the next.
type VersionClass = (fn(&mut Slowdown) -> &mut f64, f64);
const VERSION_CLASSES: [VersionClass; 5] = [
    (|slowdown| &mut slowdown.host, 0.2),
    (|slowdown| &mut slowdown.launches, 0.3),
    (|slowdown| &mut slowdown.gaps, 0.3),
    (|slowdown| &mut slowdown.drafts, 0.5),
    (|slowdown| &mut slowdown.kernels, 0.03),
];

/// How far the logarithm of a constant may be from its guess, in an engine's newest version.
fn spread_of(constant: &str) -> f64 {
    match constant {
        // Kernels were timed alone.
        "compute_factor" | "memory_factor" | "routing_factor" => 0.1,
        "attention_factor" | "all_reduce_factor" | "small_kernel_factor" | "holding_share" => 0.2,
        // Most runs are of old versions, whose slow launches must not be charged to the newest.
        "eager_op_micros"
        | "gdn_prefill_micros"
        | "eager_experts_micros"
        | "piecewise_layer_micros" => 0.25,
        "step_micros" | "prompt_token_micros" | "shared_expert_factor" => 0.5,
        _ => 0.8,
    }
}

/// The response of each case, under the round guesses, which no fit has moved.
pub(in crate::validate) fn record_under_guesses(cases: &[Case]) -> Result<Vec<Response>> {
    let bar = progress::bar(cases.len() as u64, "rows recorded");
    let responses = parallel::map(cases, |case| {
        let guessed = case.with_profile(|profile| {
            profile.host = BTreeMap::from([(case.engine().into(), Host::guessed())]);
            profile.versions.clear();
        });
        let response = Response::record(&guessed);
        bar.inc(1);
        response
    });
    responses.into_iter().collect()
}

/// The overheads of every engine, generation and version.
pub(in crate::validate) struct FreshFit {
    offsets: Vec<Offset>,
    /// By engine.
    versions: BTreeMap<&'static str, BTreeSet<EngineVersion>>,
}

impl FreshFit {
    pub(in crate::validate) fn new(runs: &[(&Case, &Response)]) -> Self {
        let mut versions = BTreeMap::<_, BTreeSet<_>>::new();
        let mut generations = BTreeSet::new();
        let mut recipe_sizes = BTreeMap::<&str, f64>::new();
        for (case, _) in runs {
            versions
                .entry(case.engine())
                .or_default()
                .extend(case.version());
            generations.insert(case.group.generation.as_str());
            *recipe_sizes.entry(&case.recipe).or_default() += 1.0;
        }
        let mut offsets = offsets_of_each_constant(Scope::All, 1.0);
        for generation in generations {
            offsets.extend(offsets_of_each_constant(
                Scope::Generation(generation.into()),
                GENERATION_SPREAD,
            ));
        }
        for (&engine, versions) in &versions {
            offsets.extend(offsets_of_each_constant(
                Scope::Engine(engine),
                ENGINE_SPREAD,
            ));
            for &older in versions.iter().rev().skip(1) {
                offsets.extend(
                    VERSION_CLASSES.map(|class| offset_of_class(class, Scope::UpTo(engine, older))),
                );
            }
        }

        let mut observations = Vec::new();
        for &(case, response) in runs {
            let recipe_size = recipe_sizes[case.recipe.as_str()];
            observations.push(Observation {
                setup: setup(case.engine(), &case.group.generation, case.version()),
                response,
                noise: NOISE * (1.0 + recipe_size / RUNS_PER_RECIPE),
                odd_error: ODD_ERROR,
            });
        }
        solve(&mut offsets, &observations);
        Self { offsets, versions }
    }

    /// Puts the overheads of the engines that were fitted, and of `engine`, in place of the profile's.
    pub(in crate::validate) fn apply(&self, profile: &mut Profile, engine: &'static str) {
        for &engine in self.versions.keys().chain([&engine]) {
            let newest = setup(engine, profile.device.generation(), None);
            let host = rounded_host(&constants_at(&newest, &self.offsets));
            profile.host.insert(engine.into(), host);
            let versions = self.versions.get(engine).into_iter().flatten();
            let slowdowns = versions.map(|&version| (version, self.slowdown(engine, version)));
            profile.versions.insert(engine.into(), slowdowns.collect());
        }
    }

    /// What is left of the errors of one of the runs.
    pub(in crate::validate) fn residuals(&self, case: &Case, response: &Response) -> Vec<Residual> {
        let setup = setup(case.engine(), &case.group.generation, case.version());
        response.residuals(&constants_at(&setup, &self.offsets))
    }

    fn slowdown(&self, engine: &'static str, version: EngineVersion) -> Slowdown {
        let [own, newest] = [Some(version), None]
            .map(|version| constants_at(&setup(engine, "", version), &self.offsets));
        let mut slowdown = Slowdown::default();
        for (field, _) in VERSION_CLASSES {
            let member = members_of(field)[0];
            *field(&mut slowdown) = to_three_digits(own[member] / newest[member]);
        }
        slowdown
    }
}

fn setup(engine: &'static str, generation: &str, version: Option<EngineVersion>) -> Setup {
    Setup {
        engine,
        generation: generation.into(),
        version,
        start: constants_of(&Host::guessed()),
    }
}

fn offsets_of_each_constant(scope: Scope, share_of_spread: f64) -> Vec<Offset> {
    let offset = |(index, name): (usize, &&str)| {
        Offset::new(
            scope.clone(),
            vec![index],
            share_of_spread * spread_of(name),
        )
    };
    names().iter().enumerate().map(offset).collect()
}

fn offset_of_class((field, spread): VersionClass, scope: Scope) -> Offset {
    Offset::new(scope, members_of(field), spread)
}

/// The indices of the constants that a field of [`Slowdown`] multiplies.
fn members_of(field: fn(&mut Slowdown) -> &mut f64) -> Vec<usize> {
    let mut doubling = Slowdown::default();
    *field(&mut doubling) = 2.0;
    let before = constants_of(&Host::guessed());
    let after = constants_of(&Host::guessed().slowed(&doubling));
    (0..before.len())
        .filter(|&index| before[index] != after[index])
        .collect()
}
