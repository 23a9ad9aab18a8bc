//! Fits engines' overheads to measured serving.
//!
//! The unknowns are the logarithms of the constants of [`Host`]: for each engine a part that all GPUs share, and for
//! each GPU a small part of its own. Each round simulates every case with each constant nudged, and then solves the
//! linear problem. Errors count by their size and not their square, so a run with unknown flags cannot bend the fit.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rayon::prelude::*;
use twinfer_sim::Host;

use super::Case;
use crate::registry::Plugins;
use crate::report::progress_bar;

const ROUNDS: usize = 6;
/// Slopes are measured in every other round, and on runs of at most this many requests for each client.
const BRIEF: u64 = 3;
/// The change of a logarithm by which slopes are measured. Step counts are whole, so a small one would see only noise.
const NUDGE: f64 = 0.2;
/// How much an error in TTFT, TPOT and throughput counts. TTFT depends most on how the client was run.
const WEIGHTS: [f64; 3] = [0.35, 1.0, 0.5];
/// Errors below this count by their square.
const SMALL_ERROR: f64 = 0.03;
/// How firmly the shared part and a GPU's own are held near zero, for a time and for a factor.
const STIFFNESS: [[f64; 2]; 2] = [[0.15, 0.6], [1.5, 8.0]];

/// The shared part, then the part of each GPU. An engine has one for each constant.
type Parts = Vec<Vec<f64>>;

/// One figure of a case: its log error, and how that changes with each constant.
#[derive(Clone)]
struct Line {
    case: usize,
    metric: usize,
    error: f64,
    slopes: Vec<f64>,
}

pub(crate) struct Fit<'a> {
    cases: Vec<&'a Case>,
    from_scratch: bool,
    names: Vec<String>,
    gpus: Vec<&'a str>,
    parts: BTreeMap<&'static str, Parts>,
    /// The last linear problem, and the point around which it holds.
    lines: Vec<Line>,
    around: BTreeMap<&'static str, Parts>,
}

impl<'a> Fit<'a> {
    /// It starts from each profile's own constants, or `from_scratch` from guesses.
    pub(crate) fn new(cases: Vec<&'a Case>, from_scratch: bool, plugins: &Plugins) -> Result<Self> {
        ensure!(
            cases
                .iter()
                .any(|case| case.figures.iter().any(Option::is_some)),
            "no row can be simulated and has a measured figure; `twinfer validate` says why"
        );
        let names: Vec<String> = toml::Table::try_from(Host::default())?
            .keys()
            .cloned()
            .collect();
        let mut gpus: Vec<&str> = cases.iter().map(|case| case.gpu.as_str()).collect();
        gpus.sort_unstable();
        gpus.dedup();
        let parts = cases
            .iter()
            .map(|case| (case.engine(), vec![vec![0.0; names.len()]; 1 + gpus.len()]))
            .collect();
        let mut fit = Self {
            cases,
            from_scratch,
            names,
            gpus,
            parts,
            lines: Vec::new(),
            around: BTreeMap::new(),
        };
        let bar = progress_bar((ROUNDS * fit.cases.len()) as u64, "rows fitted");
        for round in 0..ROUNDS {
            let old = |case: usize| {
                fit.lines
                    .iter()
                    .filter(|line| line.case == case && round % 2 == 1)
                    .collect::<Vec<_>>()
            };
            let lines = (0..fit.cases.len())
                .into_par_iter()
                .with_max_len(1)
                .map(|case| fit.linearize(case, &old(case), plugins));
            fit.lines = lines
                .inspect(|_| bar.inc(1))
                .collect::<Result<Vec<_>>>()?
                .into_iter()
                .flatten()
                .collect();
            fit.around = fit.parts.clone();
            fit.parts = fit
                .around
                .keys()
                .map(|&engine| (engine, fit.solve(engine, |_| true)))
                .collect();
        }
        Ok(fit)
    }

    fn own_part(&self, case: &Case) -> usize {
        1 + self.gpus.partition_point(|&gpu| gpu < case.gpu.as_str())
    }

    fn host(&self, case: &Case, parts: &Parts, nudged: Option<usize>) -> Host {
        let start = if self.from_scratch {
            Host::guessed()
        } else {
            case.deployment.scenario.profile.host(case.engine())
        };
        let mut table = toml::Table::try_from(start).expect("the constants are numbers");
        for (index, (_, value)) in table.iter_mut().enumerate() {
            let change = parts[0][index]
                + parts[self.own_part(case)][index]
                + NUDGE * f64::from(nudged == Some(index));
            let exact = value.as_float().unwrap_or_default() * change.exp();
            *value = format!("{exact:.2e}").parse().unwrap_or(exact).into();
        }
        table.try_into().expect("the keys are the same")
    }

    /// The lines of a case, with the slopes of the `old` ones if there are any.
    fn linearize(&self, index: usize, old: &[&Line], plugins: &Plugins) -> Result<Vec<Line>> {
        let (case, mut brief) = (self.cases[index], self.cases[index].clone());
        let spec = &case.deployment.scenario.spec;
        let errors = |case: &Case, nudged: Option<usize>| {
            let summary = case.predict(
                Some(self.host(case, &self.parts[case.engine()], nudged)),
                plugins,
            )?;
            anyhow::Ok(
                case.ratios(&summary)
                    .map(|ratio| ratio.filter(|&ratio| ratio > 0.0).map(f64::ln)),
            )
        };
        let whole = errors(case, None)?;
        if !old.is_empty() {
            return Ok(old
                .iter()
                .map(|&line| Line {
                    error: whole[line.metric].unwrap_or(0.0),
                    ..line.clone()
                })
                .collect());
        }
        let clients = case
            .workload
            .settings
            .max_concurrency
            .map_or(u64::MAX, |clients| BRIEF * u64::from(clients));
        brief.workload.settings.num_prompts = Some(case.workload.len().min(clients));
        let base = errors(&brief, None)?;
        let matters = |name: &str| match name {
            "gdn_prefill_micros" => spec.gdn.is_some(),
            "routing_factor" | "shared_expert_factor" => spec.moe.is_some(),
            _ => name != "graph_micros",
        };
        let nudged = self.names.iter().enumerate().map(|(index, name)| {
            if matters(name) {
                errors(&brief, Some(index))
            } else {
                Ok(base)
            }
        });
        let nudged = nudged.collect::<Result<Vec<_>>>()?;
        let line = |metric: usize| {
            let error = base[metric]?;
            let slopes = nudged
                .iter()
                .map(|errors| (errors[metric].unwrap_or(error) - error) / NUDGE)
                .collect();
            Some(Line {
                case: index,
                metric,
                error: whole[metric]?,
                slopes,
            })
        };
        Ok((0..3).filter_map(line).collect())
    }

    /// Reweighted least squares, one unknown at a time, on the cases that are `kept`.
    fn solve(&self, engine: &str, kept: impl Fn(&Case) -> bool) -> Parts {
        let lines = self
            .lines
            .iter()
            .map(|line| (line, self.cases[line.case]))
            .filter(|(_, case)| case.engine() == engine && kept(case));
        let mut lines: Vec<(&Line, usize, f64)> = lines
            .map(|(line, case)| (line, self.own_part(case), line.error))
            .collect();
        let (around, mut parts) = (&self.around[engine], self.around[engine].clone());
        for (part, constant) in (0..300)
            .flat_map(|_| 0..around.len())
            .flat_map(|part| (0..self.names.len()).map(move |constant| (part, constant)))
        {
            let stiffness =
                STIFFNESS[usize::from(self.names[constant].ends_with("factor"))][part.min(1)];
            let (mut pull, mut mass) = (stiffness * parts[part][constant], stiffness);
            for (line, _, error) in lines.iter().filter(|line| part == 0 || line.1 == part) {
                let (weight, slope) = (
                    WEIGHTS[line.metric] / error.abs().max(SMALL_ERROR),
                    line.slopes[constant],
                );
                (pull, mass) = (pull + weight * slope * error, mass + weight * slope * slope);
            }
            // The slopes hold only near where they were measured.
            let moved = (parts[part][constant] - pull / mass)
                .clamp(around[part][constant] - 0.6, around[part][constant] + 0.6);
            let change = moved - std::mem::replace(&mut parts[part][constant], moved);
            lines
                .iter_mut()
                .filter(|line| part == 0 || line.1 == part)
                .for_each(|(line, _, error)| *error += change * line.slopes[constant]);
        }
        parts
    }

    /// For each deployment, the constants that the last round gives without it.
    pub(super) fn left_out(&self) -> BTreeMap<String, Host> {
        let deployments: BTreeMap<String, &Case> = self
            .cases
            .iter()
            .map(|&case| (case.deployment_name(), case))
            .collect();
        let without = |(name, case): (String, &Case)| {
            let parts = self.solve(case.engine(), |other| other.deployment_name() != name);
            (name, self.host(case, &parts, None))
        };
        deployments.into_par_iter().map(without).collect()
    }

    /// For each GPU, its profile with the fitted constants. An engine that has no rows on it gets the shared part.
    pub(crate) fn profiles(&self, source: &str) -> BTreeMap<&'a str, twinfer_sim::Profile> {
        let mut profiles = BTreeMap::new();
        for case in &self.cases {
            let profile = profiles
                .entry(case.gpu.as_str())
                .or_insert_with(|| twinfer_sim::Profile::clone(&case.deployment.scenario.profile));
            for (&engine, parts) in self
                .parts
                .iter()
                .filter(|&(&engine, _)| self.from_scratch || engine == case.engine())
            {
                profile
                    .host
                    .insert(engine.into(), self.host(case, parts, None));
            }
            profile.sources.insert(
                "host".into(),
                format!("Fitted by `twinfer calibrate --measured` to {source}."),
            );
        }
        profiles
    }
}
