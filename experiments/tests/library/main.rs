//! The library, as programs call it. All but `twins` also run without the default features.

mod capacity;
mod embedding;
mod evictions;
mod layout;
mod policies;
mod released;
mod runs;
mod skipping;
mod sweeps;
#[cfg(feature = "engine")]
mod twins;

use twinfer::workload::Arrival;
use twinfer::{Nanos, NewRequest, RequestId, ScenarioBuilder, StepShape};

fn llama(requests: u32) -> ScenarioBuilder {
    let scenario = ScenarioBuilder::load("llama8b-h100").unwrap();
    scenario.set("workload.num_prompts", requests).unwrap()
}

fn arrival(id: u64, at_ms: f64, prompt_len: u32, output_len: u32) -> Arrival {
    let at = Nanos::from_millis(at_ms);
    Arrival::new(NewRequest::new(RequestId(id), at, prompt_len, output_len))
}

fn every_step_takes(ms: f64) -> impl FnMut(&StepShape) -> Nanos + use<> {
    move |_| Nanos::from_millis(ms)
}
