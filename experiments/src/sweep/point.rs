//! One point of a sweep: its simulations, over seeds and loads.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow, bail};
use serde_json::{Map, Value, json};

use super::{Dial, Settings, Sweep};
use crate::scenario::Deployment;
use crate::workload::Workload;

/// Loads are tried on a ladder whose rungs are this far apart, or one user apart where that is more.
pub(super) const RUNG: f64 = 1.02;
/// The least and the most requests per second that are tried, and the most users.
const RATES: [f64; 2] = [1e-3, 1e6];
const MOST_USERS: f64 = 65536.0;

pub(super) struct Point {
    pub(super) settings: Settings,
    /// Or why it is infeasible.
    pub(super) result: Result<Simulated, String>,
}

pub(super) struct Simulated {
    /// Each figure is the mean over the seeds.
    pub(super) summary: Value,
    /// Half the width of each figure's 95% confidence interval, given several seeds.
    pub(super) ci95: Map<String, Value>,
    /// The share of requests that met the SLO.
    pub(super) attainment: Option<f64>,
    /// The most load that meets the SLO, where that was looked for and found. The summary is at that load.
    pub(super) max_load: Option<f64>,
}

pub(super) fn figure(summary: &Value, key: &str) -> f64 {
    summary[key].as_f64().unwrap_or(0.0)
}

/// The 97.5th percentile of Student's t. From five degrees of freedom the series is within 0.3%.
fn student(degrees: usize) -> f64 {
    let series = |n: f64| 1.96 + 2.372 / n + 2.822 / n.powi(2) + 2.556 / n.powi(3);
    [12.706, 4.303, 3.182, 2.776]
        .get(degrees - 1)
        .copied()
        .unwrap_or_else(|| series(degrees as f64))
}

impl Simulated {
    fn over_seeds(runs: &[Value]) -> Self {
        let (mut summary, mut ci95, count) = (runs[0].clone(), Map::new(), runs.len() as f64);
        for (key, value) in summary
            .as_object_mut()
            .into_iter()
            .flatten()
            .filter(|(_, value)| value.is_number() && count > 1.0)
        {
            let mean = runs.iter().map(|run| figure(run, key)).sum::<f64>() / count;
            let variance = runs
                .iter()
                .map(|run| (figure(run, key) - mean).powi(2))
                .sum::<f64>()
                / (count - 1.0);
            ci95.insert(
                key.clone(),
                json!(student(runs.len() - 1) * (variance / count).sqrt()),
            );
            if runs.iter().any(|run| run[key] != *value) {
                *value = mean.into();
            }
        }
        Self {
            attainment: summary["slo_attainment"].as_f64(),
            summary,
            ci95,
            max_load: None,
        }
    }
}

impl Dial {
    fn load(self, rung: i32) -> f64 {
        if self == Self::Users {
            RUNG.powi(rung).round()
        } else {
            RUNG.powi(rung)
        }
    }

    /// A trace keeps its pattern, and is played at this mean rate.
    fn turn(self, workload: &Workload, load: f64) -> Workload {
        let mut turned = workload.clone();
        let settings = &mut turned.settings;
        match (self, workload.trace_rate()) {
            (Self::Users, Some(_)) => {
                (settings.max_concurrency, settings.rate_multiplier) =
                    (Some(load as u32), Some(f64::MAX))
            }
            (Self::Users, None) => {
                (settings.max_concurrency, settings.request_rate) = (Some(load as u32), None)
            }
            (Self::Rate, Some(own)) => {
                (settings.max_concurrency, settings.rate_multiplier) = (None, Some(load / own))
            }
            (Self::Rate, None) => {
                (settings.max_concurrency, settings.rate_multiplier) = (None, None);
                (settings.num_prompts, settings.request_rate) = (Some(workload.len()), Some(load));
            }
        }
        turned
    }
}

impl Sweep<'_> {
    /// With `to_beat`, the most load is looked for only if the SLO holds at about that one. A fault in a point, even a
    /// panic in the user's policy, makes it infeasible and no more.
    pub(super) fn evaluate(&self, settings: Settings, to_beat: Option<f64>) -> Point {
        let attempt = || {
            let scenario = self.scenario(&settings)?;
            let (deployment, workload) = (scenario.deploy()?, scenario.load_workload()?);
            match self.grid.dial() {
                Some(dial) => self.most_load(&deployment, &workload, dial, to_beat),
                None => self.simulate(&deployment, &workload),
            }
        };
        let result = catch_unwind(AssertUnwindSafe(attempt))
            .unwrap_or_else(|_| Err(anyhow!("the simulation panicked")));
        Point {
            result: result.map_err(|error| format!("{error:#}")),
            settings,
        }
    }

    fn simulate(&self, deployment: &Deployment, workload: &Workload) -> Result<Simulated> {
        let with_seed = |nth: u32| {
            let (mut deployment, mut workload) = (deployment.clone(), workload.clone());
            workload.settings.seed =
                workload.settings.seed.wrapping_add(nth.into()) & i64::MAX as u64;
            let scenario = &mut deployment.scenario;
            scenario.workload = workload.settings.clone();
            let inputs = || {
                Ok((
                    scenario.to_toml()?,
                    format!("{:?}", (&scenario.spec, &scenario.profile)),
                    workload.fingerprint(),
                ))
            };
            let name = self.store.name(inputs)?;
            self.store.get_or(name, || {
                Ok(deployment
                    .simulate(&workload, self.plugins, &mut deployment.collector())?
                    .to_json())
            })
        };
        Ok(Simulated::over_seeds(
            &(0..self.grid.seeds)
                .map(with_seed)
                .collect::<Result<Vec<_>>>()?,
        ))
    }

    /// Doubles or halves the load until the SLO changes sides, and then bisects.
    fn most_load(
        &self,
        deployment: &Deployment,
        workload: &Workload,
        dial: Dial,
        to_beat: Option<f64>,
    ) -> Result<Simulated> {
        let rung = |load: f64| load.log(RUNG).round() as i32;
        let at = |rung: i32| self.simulate(deployment, &dial.turn(workload, dial.load(rung)));
        let meets = |run: &Simulated| {
            run.attainment
                .is_some_and(|share| share >= self.grid.attainment)
        };
        if let Some(run) = to_beat
            .map(|load| at(rung(load) - 2))
            .transpose()?
            .filter(|run| !meets(run))
        {
            return Ok(run);
        }
        let [least, most] = if dial == Dial::Users {
            [1.0, MOST_USERS]
        } else {
            RATES
        }
        .map(rung);
        let (mut held, mut broken, mut next) = (None::<(i32, Simulated)>, None, rung(8.0));
        loop {
            let run = at(next)?;
            if meets(&run) {
                held = Some((next, run));
            } else if next == least {
                let [ttft, tpot] =
                    ["median_ttft_ms", "median_tpot_ms"].map(|key| figure(&run.summary, key));
                bail!(
                    "it misses the SLO at any load: alone, a request has a TTFT of {ttft:.0} ms and a TPOT of {tpot:.1} ms"
                );
            } else {
                broken = Some(next);
            }
            let untried = |low: i32, high: i32| {
                Vec::from_iter((low + 1..high).filter(|&rung| {
                    dial.load(low) < dial.load(rung) && dial.load(rung) < dial.load(high)
                }))
            };
            next = match (&held, broken) {
                (Some((low, _)), Some(high)) => match untried(*low, high) {
                    rungs if rungs.is_empty() => break,
                    rungs => rungs[rungs.len() / 2],
                },
                (Some((low, _)), None) if *low == most => break,
                (Some((low, _)), None) => most.min(low + rung(2.0)),
                _ => least.max(next - rung(8.0)),
            };
        }
        let (rung, run) = held.expect("the loop ends only once a load has held");
        Ok(Simulated {
            max_load: Some(dial.load(rung)),
            ..run
        })
    }
}
