//! What a host in another language relies on. The Python package's tests go through all of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use toml::Table;
use twinfer::embedding::{self, JobRunner, Plugins, Signature, Stopped, Supervisor, abort};
use twinfer::{
    Eviction, Keep, Policy, Rank, Registry, Request, Router, ScenarioBuilder, Sweep, policy,
};

/// Has `shortest-prompt` under the name `hosted`.
#[derive(Default)]
struct Host {
    /// Stands for another process.
    runner: Option<JobRunner>,
    policies_made: AtomicUsize,
}

impl Plugins for Host {
    fn signature(&self, _: &str, name: &str) -> Result<Option<Signature>, String> {
        Ok((name == "hosted").then(Signature::default))
    }

    fn policy(&self, _: &str, _: &Table) -> Result<Box<dyn Policy>, String> {
        self.policies_made.fetch_add(1, Ordering::Relaxed);
        Ok(Box::new(policy::ShortestPrompt::default()))
    }

    fn router(&self, _: &str, _: &Table) -> Result<Box<dyn Router>, String> {
        Err("it is no router".into())
    }

    fn eviction(&self, _: &str, _: &Table) -> Result<Box<dyn Eviction>, String> {
        Err("it is no eviction policy".into())
    }

    fn delegate(&self, job: &str) -> Option<String> {
        Some(self.runner.as_ref()?.run(job).unwrap())
    }
}

fn scenario() -> ScenarioBuilder {
    let text = "model.name = 'llama-3.1-8b'\nslo = { ttft_ms = 300, tpot_ms = 20 }\n\
        workload = { input_len = [500, 3000], output_len = 16, num_prompts = 100, request_rate = 2.0 }\n\
        report.interval = false";
    ScenarioBuilder::from_toml(text).unwrap()
}

#[test]
fn a_search_whose_simulations_are_delegated_finds_the_same() {
    let elsewhere = Arc::new(Host::default());
    let runner = Some(JobRunner::new(embedding::registry(elsewhere.clone())));
    let host = Host {
        runner,
        ..Host::default()
    };
    let search = |scenario: ScenarioBuilder| {
        let sweep = Sweep::new(scenario)
            .search_gpus(2)
            .keep(Keep::Summary)
            .run()
            .unwrap();
        let runs = sweep
            .points
            .into_iter()
            .map(|point| Some(point.result.ok()?.runs));
        (Vec::from_iter(runs), sweep.pruned)
    };
    let hosted = search(
        scenario()
            .registry(&embedding::registry(Arc::new(host)))
            .policy("hosted"),
    );
    assert_eq!(hosted, search(scenario().policy("shortest-prompt")));
    assert!(elsewhere.policies_made.load(Ordering::Relaxed) > 10);
}

struct Aborting;

impl Policy for Aborting {
    fn rank(&self, _: &Request) -> Rank {
        abort(Box::new("the cause"))
    }
}

#[test]
fn an_abort_on_one_thread_ends_the_whole_sweep_with_its_cause() {
    let registry = Registry::new().policy_fn("aborting", || Aborting);
    let sweep = Sweep::new(scenario().registry(&registry))
        .axis("engine.policy", ["fcfs", "aborting"])
        .unwrap();
    let Err(Stopped(Some(cause))) = Supervisor::default().run(|| Ok(()), || sweep.run()) else {
        panic!("the sweep went on");
    };
    assert_eq!(cause.downcast_ref(), Some(&"the cause"));
    assert!(twinfer::simulate(&scenario().build().unwrap()).is_ok());
}
