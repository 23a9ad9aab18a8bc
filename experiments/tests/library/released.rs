//! What the first release let a program do with this crate. cargo-semver-checks cannot follow the items that are
//! re-exported from the scheduler, so they are used here by their released paths.

use std::panic::{RefUnwindSafe, UnwindSafe};

use twinfer::policy::{DelayedPrefill, Fcfs, Priority, Sglang, ShortestPrompt, SloAware};
use twinfer::router::{LeastLoaded, PowerOfTwo, PrefixAware, RoundRobin};
use twinfer::{
    App, Blocked, Chunk, Config, Load, Nanos, NewRequest, Policy, Rank, Request, RequestId, Router,
    Step, StepShape, Workers,
};

#[derive(serde::Deserialize)]
struct OneAtATime;

impl Policy for OneAtATime {
    fn rank(&self, request: &Request) -> Rank {
        Rank::from(request.arrival() + Nanos(1))
    }

    fn plan(&mut self, step: &mut Step) {
        let config: &Config = step.config();
        assert!(config.max_num_seqs > 1);
        step.advance_running(self);
        let head: Option<RequestId> = step.head().map(Request::id);
        if let Some(id) = head
            && step.running().len() == 0
        {
            let mut shape = StepShape::default();
            shape.push(
                Chunk {
                    start: 0,
                    tokens: 1,
                },
                1,
            );
            assert!(step.estimate(&shape) > Nanos::ZERO);
            assert_ne!(step.admit(id, u32::MAX), Err(Blocked::Seats));
        }
    }
}

#[derive(serde::Deserialize)]
struct Emptiest;

impl Router for Emptiest {
    fn route(&mut self, _: &NewRequest, workers: &Workers) -> usize {
        let requests = |load: Load| load.running + load.waiting;
        (0..workers.count())
            .min_by_key(|&worker| requests(workers.load(worker)))
            .unwrap()
    }
}

#[test]
fn a_program_of_the_first_release_runs() {
    let app = App::new()
        .policy::<OneAtATime>("one")
        .policy::<DelayedPrefill>("a")
        .policy::<Fcfs>("b")
        .policy::<Priority>("c")
        .policy::<Sglang>("d")
        .policy::<ShortestPrompt>("e")
        .policy::<SloAware>("f")
        .router::<Emptiest>("emptiest")
        .router::<LeastLoaded>("g")
        .router::<PowerOfTwo>("h")
        .router::<PrefixAware>("i")
        .router::<RoundRobin>("j");
    let line = "simulate llama8b-h100 --set workload.num_prompts=9 --set engine.replicas=2 --set engine.policy=one --set engine.router=emptiest";
    let summary: anyhow::Result<serde_json::Value> = app.call(line.split(' '));
    let summary = summary.unwrap();
    assert_eq!([&summary["completed"], &summary["peak_running"]], [9, 1]);
}

#[test]
fn an_app_keeps_its_auto_traits_and_its_errors_their_types() {
    fn shareable<T: Default + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() -> T {
        T::default()
    }
    let app: App = shareable();
    let too_small = app
        .call([
            "plan",
            "qwen35-h100-pd",
            "--set",
            "decode.tensor_parallel_size=1",
        ])
        .unwrap_err();
    assert!(format!("{too_small:#}").starts_with("[decode]: the model does not fit"));
    assert!(
        too_small
            .downcast_ref::<twinfer_model::ModelError>()
            .is_some()
    );
    assert!(app.call(["plan", "--odd"]).unwrap_err().is::<clap::Error>());
}
