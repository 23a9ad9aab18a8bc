//! `run`, `compare` and `calibrate` with each worker in a process of its own.

use std::process::Stdio;

use super::real::checkpoint;
use super::*;

fn scenario(settings: &str) -> String {
    let model = checkpoint("moe-fp8");
    set(&format!(
        "model.name={model} workload.num_prompts=12 {settings}"
    ))
}

#[track_caller]
fn json_of(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Holds the folder of a run to what any run of these requests must have.
fn assert_is_a_whole_run(out: &Path, workers: &[&str]) {
    let rows = csv_rows(out.join("requests.csv"));
    let used = std::collections::BTreeSet::from_iter(rows.iter().map(|row| row["worker"].as_str()));
    assert_eq!(Vec::from_iter(used), workers);
    let parts = [
        "queue_ms",
        "prefill_ms",
        "decode_ms",
        "preempted_ms",
        "transfer_ms",
    ]
    .map(|name| column(&rows, name));
    for (index, latency) in column(&rows, "e2el_ms").into_iter().enumerate() {
        let sum: f64 = parts.iter().map(|part| part[index]).sum();
        assert!((sum - latency).abs() < 0.01, "{:?}", rows[index]);
    }
}

#[test]
fn replicas_in_processes_serve_the_workload_and_their_decisions_replay() {
    let folder = TempDir::new().unwrap();
    let settings = scenario("engine.replicas=2 hardware.gpu=h100");
    let report = json_of(&mut command(&format!(
        "compare {settings} --processes --out {}",
        folder.path().display()
    )));
    assert_eq!(report["decisions_identical"], true);
    for key in [
        "completed",
        "total_input_tokens",
        "total_output_tokens",
        "num_gpus",
    ] {
        assert_eq!(report["measured"][key], report["simulated"][key], "{key}");
    }
    assert_is_a_whole_run(folder.path(), &["0", "1"]);
}

#[test]
fn later_turns_hit_what_a_worker_in_a_process_has_answered() {
    let settings = set(&format!(
        "model.name={} workload.turns=3 workload.num_conversations=2 workload.input_len=20 workload.output_len=40",
        checkpoint("qwen3")
    ));
    let folder = TempDir::new().unwrap();
    let file = write(&folder, "a.toml", "");
    let apart = json_of(&mut command(&format!("run {file} {settings} --processes")));
    let together = json(&format!("run {file} {settings}"));
    assert!(number(&together["prefix_hit_rate"]) > 0.25);
    assert_eq!(apart["prefix_hit_rate"], together["prefix_hit_rate"]);
}

#[test]
fn a_worker_that_cannot_start_fails_the_run_with_its_cause() {
    let run = format!("run {}", scenario("engine.replicas=2"));
    assert_refused(
        &format!("{run} --launcher false"),
        &["worker 0", "has stopped"],
    );
    assert_refused(
        &format!("{run} --launcher no-such-launcher"),
        &["no-such-launcher"],
    );
    assert_refused(
        &format!("{run} --launcher env --launcher env --launcher env"),
        &["3 times", "2 workers"],
    );
    assert_refused(
        &format!("{run} --processes --set engine.backend=none"),
        &["`none`", "has stopped"],
    );
    assert_refused(
        &format!("{run} --processes --set engine.router=llumnix"),
        &["migrates"],
    );
}

#[test]
fn no_worker_outlives_a_run_that_is_killed() {
    let settings = scenario("engine.replicas=2 workload.request_rate=0.001");
    let mut run = command(&format!("run {settings} --processes"))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let children = format!("/proc/{0}/task/{0}/children", run.id());
    let mut workers = String::new();
    wait_until(|| {
        workers = std::fs::read_to_string(&children).unwrap();
        workers.split_whitespace().count() == 2
    });
    run.kill().and_then(|()| run.wait()).unwrap();
    for worker in workers.split_whitespace() {
        let status = || std::fs::read_to_string(format!("/proc/{worker}/status"));
        wait_until(|| status().map_or(true, |status| status.contains("State:\tZ")));
    }
}

#[cfg(feature = "nixl")]
mod split {
    use super::*;
    use crate::network::Network;

    const TWO_AND_TWO: &str = "prefill.replicas=2 decode.replicas=2 engine.router=round-robin";

    #[test]
    #[ignore = "needs NIXL"]
    fn compare_runs_two_prefill_and_two_decode_workers_on_four_hosts() {
        let network = Network::new(4);
        let folder = TempDir::new().unwrap();
        let settings = scenario(&format!(
            "{TWO_AND_TWO} hardware.gpu=h100 workload.images_per_prompt=[0,1] workload.image_size=64 engine.preset=sglang prefill.tensor_parallel_size=2"
        ));
        let mut compare = command(&format!(
            "compare {settings} --out {}",
            folder.path().display()
        ));
        for host in 0..4 {
            compare.args(["--launcher", &network.launcher(host)]);
        }
        let report = json_of(&mut compare);
        let [measured, simulated] = [&report["measured"], &report["simulated"]];
        assert_eq!(report["decisions_identical"], true);
        assert_eq!(
            [&measured["completed"], &measured["transfer"]["count"]],
            [12, 12]
        );
        assert_eq!(
            measured["total_output_tokens"],
            simulated["total_output_tokens"]
        );
        assert_is_a_whole_run(folder.path(), &["2", "3"]);
    }

    #[test]
    #[ignore = "needs NIXL, and Debian's slurmctld, slurmd and slurm-client"]
    fn run_starts_its_workers_through_slurm() {
        let folder = TempDir::new().unwrap();
        let (config, _daemons) = crate::slurm::start_cluster(&folder, 4);
        let mut run = command(&format!(
            "run {} --slurm --srun=--job-name=twins",
            scenario(TWO_AND_TWO)
        ));
        let summary = json_of(
            run.env("SLURM_CONF", config)
                .env("TWINFER_TRANSFER_HOST", "127.0.0.1"),
        );
        assert_eq!(
            [&summary["completed"], &summary["transfer"]["count"]],
            [12, 12]
        );
    }

    #[test]
    #[ignore = "needs NIXL"]
    fn calibrate_writes_the_link_into_a_profile_that_the_simulator_uses() {
        let folder = TempDir::new().unwrap();
        let out = folder.path().display();
        let settings = scenario(
            "prefill.replicas=1 decode.replicas=1 workload.input_len=200 workload.max_concurrency=1",
        );
        let link = &json_of(&mut command(&format!(
            "calibrate {settings} --processes --out {out}"
        )))["link"];
        let simulated = json(&format!(
            "simulate smollm2-cpu {settings} --set hardware.gpu={out} --set engine.dtype=bfloat16 --set engine.max_model_len=1024"
        ));
        let expected_ms =
            number(&link["latency_ms"]) + number(&link["bytes"]) / number(&link["gb_per_s"]) / 1e6;
        assert_near(&simulated["transfer"]["mean_ms"], expected_ms, 0.001);
    }
}
