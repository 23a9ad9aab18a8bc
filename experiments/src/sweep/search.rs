//! The deployment of a given number of GPUs that takes the most load within the SLO.

use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use rayon::prelude::*;
use toml::Value;
use twinfer_scheduler::{Chunk, Role, StepCost, StepShape};
use twinfer_sim::acceptance_rates;

use super::grid::MOST_POINTS;
use super::{Dial, Findings, Point, Settings, Sweep};
use crate::scenario::{Deployment, Placed};

const DRAFTS: [u32; 3] = [0, 1, 3];
/// The most GPUs in a replica: a rack's worth.
const LARGEST_REPLICA: u32 = 64;
/// The most splits of the GPUs between two given kinds of replica.
const MOST_SPLITS: u32 = 16;
/// Candidates are simulated this many at a time, whatever the threads, so that these have no effect on the result.
const ROUND: usize = 8;
/// A run of limited length can take a little more than its steady rate, and the bound uses mean lengths.
const SLACK: f64 = 1.25;

#[derive(Clone, Copy)]
struct Layout {
    tp: u32,
    dp: u32,
    ep: bool,
}

impl Layout {
    fn gpus(self) -> u32 {
        self.tp * self.dp
    }

    fn settings(self, section: &str, gpus: u32) -> impl Iterator<Item = (String, Value)> {
        let values = [
            ("replicas", Value::from((gpus / self.gpus()).max(1))),
            ("tensor_parallel_size", self.tp.into()),
            ("data_parallel_size", self.dp.into()),
            ("enable_expert_parallel", self.ep.into()),
        ];
        values
            .into_iter()
            .map(move |(key, value)| (format!("{section}.{key}"), value))
    }
}

/// The most requests per second that a side could take, were every step as efficient as a step can be.
fn ceiling(
    deployment: &Deployment,
    placed: &Placed,
    lengths @ [input, output]: [u32; 2],
    attainment: f64,
) -> f64 {
    let (engine, mut pricer) = (&placed.side.engine, deployment.pricer(placed));
    let budget = engine.max_num_batched_tokens;
    let mut prefill = StepShape::default();
    (0..budget).step_by(input.max(1) as usize).for_each(|done| {
        prefill.push(
            Chunk {
                start: 0,
                tokens: input.clamp(1, budget - done),
            },
            1,
        )
    });
    let per_prompt = pricer.price(&prefill).device.secs() * f64::from(input) / f64::from(budget);

    let (rows, length) = (
        1 + engine.num_speculative_tokens,
        1.0 + acceptance_rates(engine).iter().sum::<f64>(),
    );
    let mut decoding = |requests: u32| {
        let mut shape = StepShape::default();
        (0..requests).for_each(|_| {
            shape.push(
                Chunk {
                    start: input,
                    tokens: rows,
                },
                rows,
            )
        });
        let step = pricer.step_time(&shape);
        let allowed = deployment
            .scenario
            .slo
            .tpot_ms
            .is_none_or(|tpot| requests == 1 || step.millis() <= SLACK * tpot * length);
        allowed.then(|| {
            step.secs() * f64::from(output.saturating_sub(1)) / length / f64::from(requests)
        })
    };
    let seats = placed.fit(lengths).0.requests.max(1);
    let sizes = std::iter::successors(Some(seats), |&size| (size > 1).then_some(size * 7 / 8));
    let per_output = sizes
        .filter_map(&mut decoding)
        .fold(f64::INFINITY, f64::min);
    let seconds = match placed.side.role {
        Role::Prefill => per_prompt,
        Role::Decode => per_output,
        // Decodes can ride along with prefills, so the two do not add up.
        _ => per_prompt.max(per_output),
    };
    SLACK / attainment * placed.workers() as f64 * f64::from(engine.pipeline_parallel_size)
        / seconds
}

impl Sweep<'_> {
    /// Each point of the grid under each layout, combined and split, with and without drafts.
    pub(super) fn candidates(&self, gpus: u32) -> Result<Vec<Settings>> {
        let mut all = Vec::new();
        for point in &self.grid.points {
            let Ok(scenario) = self.scenario(point) else {
                all.push(point.clone());
                continue;
            };
            let (spec, budget) = (
                &scenario.spec,
                gpus / scenario.engine().pipeline_parallel_size.max(1),
            );
            let powers = || {
                (0..)
                    .map(|power| 1 << power)
                    .take_while(|&size| size <= budget.clamp(1, LARGEST_REPLICA))
            };
            let shapes = powers().flat_map(|tp| {
                powers().flat_map(move |dp| [false, true].map(|ep| Layout { tp, dp, ep }))
            });
            let sensible = |layout: &Layout| {
                if layout.ep {
                    spec.moe.is_some() && layout.gpus() > 1
                } else {
                    layout.dp == 1
                }
            };
            let layouts: Vec<Layout> = shapes
                .filter(|layout| powers().any(|size| size == layout.gpus()))
                .filter(sensible)
                .collect();
            for drafts in DRAFTS
                .into_iter()
                .filter(|&drafts| drafts == 0 || spec.mtp_layers > 0)
            {
                let with = |own: &mut dyn Iterator<Item = (String, Value)>| -> Settings {
                    own.chain([("engine.num_speculative_tokens".into(), drafts.into())])
                        .chain(point.clone())
                        .collect()
                };
                let combined: Vec<Settings> = layouts
                    .iter()
                    .map(|layout| with(&mut layout.settings("engine", budget)))
                    .collect();
                // A layout that does not fit is listed once, and not in every pair.
                let fits = |settings| {
                    self.scenario(settings)
                        .and_then(|scenario| scenario.deploy())
                        .is_ok()
                };
                let fitting: Vec<Layout> = layouts
                    .iter()
                    .zip(&combined)
                    .filter(|(_, settings)| fits(settings))
                    .map(|(layout, _)| *layout)
                    .collect();
                all.extend(combined);
                for (prefill, decode) in fitting
                    .iter()
                    .flat_map(|prefill| fitting.iter().map(move |decode| (prefill, decode)))
                {
                    let unit = prefill.gpus().max(decode.gpus());
                    for share in (unit..=budget - unit)
                        .step_by((unit * (budget / unit).div_ceil(MOST_SPLITS)).max(1) as usize)
                    {
                        all.push(with(
                            &mut prefill
                                .settings("prefill", share)
                                .chain(decode.settings("decode", budget - share)),
                        ));
                    }
                }
            }
            ensure!(
                all.len() <= MOST_POINTS,
                "the search has over {MOST_POINTS} candidates; sweep fewer values beside it"
            );
        }
        let mut seen = std::collections::HashSet::new();
        all.retain(|settings| seen.insert(sorted_text(settings)));
        Ok(all)
    }

    /// A load that the candidate cannot exceed. There is none where prefixes may be cached, or for users, whose number
    /// depends on latency too.
    fn bound(&self, settings: &Settings) -> Result<f64> {
        let scenario = self.scenario(settings)?;
        let (deployment, workload) = (scenario.deploy()?, &scenario.workload);
        if self.grid.dial() != Some(Dial::Rate)
            || workload.trace.is_some()
            || workload.prefix_len.is_some()
        {
            return Ok(f64::MAX);
        }
        let lengths = scenario.load_workload()?.mean_lengths();
        let ceilings = deployment
            .sides
            .iter()
            .map(|placed| ceiling(&deployment, placed, lengths, self.grid.attainment));
        Ok(ceilings.fold(f64::MAX, f64::min))
    }

    /// Branch and bound: the most promising go first, and those whose bound is below the best so far are passed over.
    pub(super) fn search(&self, candidates: Vec<Settings>, bar: &ProgressBar) -> Findings {
        // What cannot be bounded is evaluated, which says what is wrong with it.
        let bounded = |(index, settings): (usize, Settings)| {
            (
                self.bound(&settings).unwrap_or(f64::INFINITY),
                index,
                settings,
            )
        };
        let mut queue: Vec<_> = candidates
            .into_par_iter()
            .enumerate()
            .map(bounded)
            .collect();
        queue.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut points, mut pruned, mut best) =
            (Vec::<(usize, Point)>::new(), Vec::new(), None::<f64>);
        for round in queue.chunks(ROUND) {
            let (hopeful, hopeless): (Vec<_>, Vec<_>) = round
                .iter()
                .cloned()
                .partition(|each| best.is_none_or(|best| each.0 >= best));
            pruned.extend(hopeless.into_iter().map(|(_, _, settings)| settings));
            let evaluated: Vec<_> = hopeful
                .into_par_iter()
                .map(|(_, index, settings)| (index, self.evaluate(settings, best)))
                .collect();
            best = evaluated
                .iter()
                .filter_map(|(_, point)| point.result.as_ref().ok()?.max_load)
                .chain(best)
                .reduce(f64::max);
            points.extend(evaluated);
            bar.inc(round.len() as u64);
        }
        points.sort_by_key(|&(index, _)| index);
        Findings {
            points: points.into_iter().map(|(_, point)| point).collect(),
            pruned,
        }
    }
}

fn sorted_text(settings: &Settings) -> Vec<String> {
    let mut lines: Vec<String> = settings
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    lines.sort();
    lines
}
