//! A study as a program: a policy that carries data is registered by a closure, swept against `fcfs`, and judged
//! request by request. It needs none of twinfer's features.
//!
//! ```sh
//! cargo run --release --no-default-features --example predictor
//! ```

use std::sync::Arc;

use twinfer::metrics::Stats;
use twinfer::{Policy, Rank, Registry, Request, ScenarioBuilder, Sweep};

/// Stands for a trained model of how long a request keeps the GPU.
struct Predictor {
    micros_per_prompt_token: f64,
}

/// The shortest predicted job goes first.
struct ShortestPredicted(Arc<Predictor>);

impl Policy for ShortestPredicted {
    fn rank(&self, request: &Request) -> Rank {
        let micros = self.0.micros_per_prompt_token * f64::from(request.prompt_len());
        Rank::from(micros as u64)
    }
}

fn main() -> twinfer::Result<()> {
    let predictor = Arc::new(Predictor {
        micros_per_prompt_token: 30.0,
    });
    let registry =
        Registry::new().policy_fn("predicted", move || ShortestPredicted(predictor.clone()));

    let scenario = ScenarioBuilder::new("llama-3.1-8b")
        .registry(&registry)
        .set("workload.input_len", [100, 12_000])?
        .set("workload.request_rate", 6.0)?
        .set("workload.num_prompts", 300)?;
    let sweep = Sweep::new(scenario)
        .axis("engine.policy", ["fcfs", "predicted"])?
        .run()?;

    for point in sweep.points {
        let run = &point.result?.runs[0];
        let short = run.requests.iter().filter(|each| each.prompt_len < 2000);
        let ttft = Stats::of(short.filter_map(|each| each.ttft_ms()));
        let policy = &point.settings["engine.policy"];
        println!("{policy}: short prompts wait {:.0} ms", ttft.median);
    }
    Ok(())
}
