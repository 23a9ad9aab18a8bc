//! The simulator's own speed, from reading the scenario to the summary.

use criterion::{BenchmarkId, Criterion, Throughput};
use twinfer::App;

fn simulate(
    criterion: &mut Criterion,
    name: &str,
    scenario: &str,
    settings: &[&str],
    counts: [u64; 2],
) {
    let mut group = criterion.benchmark_group(name);
    for count in counts {
        let requests = format!("workload.num_prompts={count}");
        let options = settings
            .iter()
            .copied()
            .chain([requests.as_str()])
            .flat_map(|setting| ["--set", setting]);
        let args: Vec<&str> = ["simulate", scenario].into_iter().chain(options).collect();
        group
            .throughput(Throughput::Elements(count))
            .sample_size(10);
        group.bench_function(BenchmarkId::from_parameter(count), |bencher| {
            bencher.iter(|| App::new().call(&args).unwrap())
        });
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    simulate(
        &mut criterion,
        "llama8b",
        "llama8b-h100",
        &[],
        [10_000, 100_000],
    );
    simulate(
        &mut criterion,
        "qwen35",
        "qwen35-h100",
        &[],
        [1_000, 10_000],
    );
    for policy in ["fcfs", "priority", "sglang", "shortest-prompt"] {
        let choice = format!("engine.policy={policy}");
        let settings = [
            &choice,
            "workload.request_rate=inf",
            "workload.input_len=[64, 2048]",
            "workload.priorities=[0, 1, 2]",
        ];
        simulate(
            &mut criterion,
            &format!("all-queued/{policy}"),
            "llama8b-h100",
            &settings,
            [20_000, 200_000],
        );
    }
    criterion.final_summary();
}
