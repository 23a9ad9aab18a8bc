//! The time of a typical step under any constants.
//!
//! Each part of a step's price is linear in them, so pricing it once more for each constant is enough.

use twinfer_sim::{CostModel, Host, StepPrice};

use super::constants::{add_multiple, host_with, names};
use super::step_mix::StepMix;
use crate::scenario::Deployment;

/// The share by which a constant, or the speed of a whole deployment, is changed to see its effect.
pub(super) const NUDGE: f64 = 0.2;

/// Microseconds that are linear in the constants.
#[derive(Clone)]
pub(super) struct Linear {
    fixed: f64,
    pub(super) per_unit: Vec<f64>,
}

impl Linear {
    pub(super) fn zero() -> Self {
        Self {
            fixed: 0.0,
            per_unit: vec![0.0; names().len()],
        }
    }

    pub(super) fn at(&self, constants: &[f64]) -> f64 {
        let terms = self.per_unit.iter().zip(constants);
        self.fixed
            + terms
                .map(|(per_unit, constant)| per_unit * constant)
                .sum::<f64>()
    }

    pub(super) fn add(&mut self, other: &Self, times: f64) {
        self.fixed += times * other.fixed;
        add_multiple(&mut self.per_unit, &other.per_unit, times);
    }
}

/// The time of a typical step: the longer of what the device and what the host's launches need.
pub(super) struct StepTime {
    device_bound: Linear,
    launch_bound: Linear,
    pub(super) streaming: Linear,
}

impl StepTime {
    pub(super) fn binding(&self, constants: &[f64]) -> &Linear {
        if self.device_bound.at(constants) >= self.launch_bound.at(constants) {
            &self.device_bound
        } else {
            &self.launch_bound
        }
    }
}

/// Prices each typical step under `constants`, and again with each of them nudged.
pub(super) fn step_times(
    deployment: &Deployment,
    mix: &StepMix,
    constants: &[f64],
) -> Vec<StepTime> {
    let groups = &deployment.groups;
    let cost_models: Vec<CostModel> = groups
        .iter()
        .map(|group| deployment.cost_model(group))
        .collect();
    let prices_under = |host: Host| -> Vec<StepPrice> {
        let with_host = |model: &CostModel| model.clone().with_host(host.clone());
        let mut models: Vec<CostModel> = cost_models.iter().map(with_host).collect();
        let steps = mix.typical_steps.iter();
        steps
            .map(|step| models[step.group].price(&step.shape))
            .collect()
    };
    let prices = prices_under(host_with(constants));
    let mut nudged_prices = Vec::new();
    for index in 0..constants.len() {
        let mut nudged = constants.to_vec();
        nudged[index] *= 1.0 + NUDGE;
        nudged_prices.push(prices_under(host_with(&nudged)));
    }

    let mut times = Vec::new();
    for (index, step) in mix.typical_steps.iter().enumerate() {
        let linear = |part: fn(&StepPrice) -> f64| {
            let micros = part(&prices[index]);
            let mut linear = Linear::zero();
            for (constant, nudged) in nudged_prices.iter().enumerate() {
                let change = part(&nudged[index]) - micros;
                if change != 0.0 {
                    linear.per_unit[constant] = change / (NUDGE * constants[constant]);
                }
            }
            linear.fixed = micros - linear.at(constants);
            linear
        };
        let device_bound = if groups[step.group].settings.engine.async_scheduling {
            linear(|price| price.device.micros())
        } else {
            linear(|price| (price.host + price.device).micros())
        };
        times.push(StepTime {
            device_bound,
            launch_bound: linear(|price| (price.host + price.launch).micros()),
            streaming: linear(|price| price.streaming.micros()),
        });
    }
    times
}
