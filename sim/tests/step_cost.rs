//! A user's step cost in place of the cost model.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, mpsc};

use twinfer_model::{EngineSettings, ModelSpec, Preset, Shard};
use twinfer_scheduler::router::RoundRobin;
use twinfer_scheduler::{
    Arrival, Cluster, Config, Nanos, NewRequest, Observer, Policy, RequestId, RequestRecord,
    Scheduler, Step, StepCost, StepShape,
};
use twinfer_sim::{Links, Profile, Simulation, WorkerGroup};

const DENSE: &str = "llama-3.1-8b";
const MOE: &str = "qwen3-30b-a3b";
const OUTPUT_LEN: u32 = 5;

/// Every method has vLLM's behaviour.
struct DefaultPolicy;

impl Policy for DefaultPolicy {}

#[derive(Default)]
struct EndedRequests(Vec<RequestRecord>);

impl Observer for EndedRequests {
    fn ended(&mut self, record: &RequestRecord) {
        self.0.push(record.clone());
    }
}

/// A model on H100s under vLLM, whose profile has overheads that a custom cost must not inherit.
struct Deployment {
    model: ModelSpec,
    profile: Profile,
    settings: EngineSettings,
}

impl Deployment {
    fn of(model: &str) -> Self {
        let model = ModelSpec::preset(model, None).unwrap();
        let profile = Profile::built_in("h100").unwrap();
        let settings = EngineSettings::defaults(Preset::Vllm, &model, profile.memory.total());
        Self {
            model,
            profile,
            settings,
        }
    }

    fn scheduler(&self, policy: Box<dyn Policy>) -> Scheduler {
        let mut config = Config::new(16, 1000, 4096);
        config.async_scheduling =
            self.settings.async_scheduling && self.settings.pipeline_parallel_size == 1;
        Scheduler::new(config, policy).unwrap()
    }

    fn simulation(
        &self,
        schedulers: Vec<Scheduler>,
        cost: impl StepCost + Send + 'static,
    ) -> Simulation {
        let shard = Shard::new(&self.model, &self.settings).unwrap();
        let profile = Arc::new(self.profile.clone());
        let group =
            WorkerGroup::new(&shard, &self.settings, profile, 0).with_step_cost(Box::new(cost));
        let cluster = Cluster::new(schedulers, Box::new(RoundRobin::default()));
        Simulation::new(cluster, vec![group], Links::new(50.0, Nanos::ZERO))
    }

    /// Serves `requests` under the default policy, and returns their records in the order of their ids.
    fn serve(
        &self,
        cost: impl StepCost + Send + 'static,
        requests: &[NewRequest],
    ) -> Vec<RequestRecord> {
        let schedulers = (0..self.settings.data_parallel_size)
            .map(|_| self.scheduler(Box::new(DefaultPolicy)))
            .collect();
        run(&mut self.simulation(schedulers, cost), requests)
    }
}

fn run(simulation: &mut Simulation, requests: &[NewRequest]) -> Vec<RequestRecord> {
    for request in requests {
        simulation.submit(Arrival::new(request.clone()));
    }
    let mut ended = EndedRequests::default();
    simulation.advance(Nanos(u64::MAX), &mut ended);
    ended.0.sort_by_key(|record| record.id);
    ended.0
}

fn request(id: u64, arrival_ms: f64, prompt_len: u32) -> NewRequest {
    let arrival = Nanos::from_millis(arrival_ms);
    NewRequest::new(RequestId(id), arrival, prompt_len, OUTPUT_LEN)
}

fn ten_millis(_: &StepShape) -> Nanos {
    Nanos::from_millis(10.0)
}

fn a_milli_per_token(shape: &StepShape) -> Nanos {
    assert!(shape.tokens() > 0, "an idle rank has no step to price");
    Nanos::from_millis(shape.tokens().into())
}

#[test]
fn a_lone_request_takes_exactly_the_given_time_for_each_step() {
    for async_scheduling in [false, true] {
        // Ten milliseconds do not divide evenly among three stages.
        for stages in [1, 3] {
            let mut deployment = Deployment::of(DENSE);
            deployment.settings.async_scheduling = async_scheduling;
            deployment.settings.pipeline_parallel_size = stages;
            let records = deployment.serve(ten_millis, &[request(0, 7.0, 100)]);
            let case = format!("async {async_scheduling}, {stages} stages");
            assert_eq!(records[0].ttft_ms(), Some(10.0), "{case}");
            assert_eq!(records[0].tpot_ms(), Some(10.0), "{case}");
        }
    }
}

#[test]
fn a_step_enters_a_pipeline_once_the_step_before_has_left_the_first_stage() {
    let mut deployment = Deployment::of(DENSE);
    deployment.settings.pipeline_parallel_size = 2;
    let records = deployment.serve(ten_millis, &[request(0, 0.0, 100), request(1, 1.0, 100)]);
    assert_eq!(records[0].first_token, Some(Nanos::from_millis(10.0)));
    assert_eq!(records[1].first_token, Some(Nanos::from_millis(15.0)));
}

#[test]
fn data_parallel_ranks_take_the_time_of_the_slowest() {
    let mut deployment = Deployment::of(MOE);
    // The router gives each request a rank of its own, and leaves two ranks idle.
    deployment.settings.data_parallel_size = 4;
    let requests = [request(0, 0.0, 20), request(1, 0.0, 300)];
    let records = deployment.serve(a_milli_per_token, &requests);
    assert_eq!(records.len(), 2);
    for record in records {
        assert_eq!(record.ttft_ms(), Some(300.0));
        assert_eq!(record.tpot_ms(), Some(1.0));
    }
}

#[test]
fn a_policy_gets_its_estimates_from_the_given_cost() {
    /// Reports its estimate of every step that it plans.
    struct Estimating(mpsc::Sender<Nanos>);

    impl Policy for Estimating {
        fn plan(&mut self, step: &mut Step) {
            DefaultPolicy.plan(step);
            if !step.is_empty() {
                self.0.send(step.estimate(&step.shape())).unwrap();
            }
        }
    }

    let (sender, estimates) = mpsc::channel();
    let deployment = Deployment::of(DENSE);
    let scheduler = deployment.scheduler(Box::new(Estimating(sender)));
    let mut simulation = deployment.simulation(vec![scheduler], a_milli_per_token);
    run(&mut simulation, &[request(0, 0.0, 100)]);
    let estimates: Vec<f64> = estimates.try_iter().map(Nanos::millis).collect();
    assert_eq!(estimates, [100.0, 1.0, 1.0, 1.0, 1.0]);
}

/// The compiler makes this check. A custom cost need only be `Send`, and must not narrow what was released.
#[test]
fn a_worker_group_keeps_its_auto_traits() {
    fn is_shareable<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
    fn is_sendable<T: Send + Unpin>() {}
    is_shareable::<WorkerGroup>();
    is_sendable::<Simulation>();
}
