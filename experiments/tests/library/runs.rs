use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use twinfer::metrics::{Emitted, StepRecord};
use twinfer::scenario::{Length, WorkloadSettings};
use twinfer::validate::{Measurements, Metric};
use twinfer::workload::ArrivalList;
use twinfer::{
    App, Error, ErrorKind, Keep, ModelError, Observer, Policy, Rank, Registry, Request,
    RequestRecord, Router, RunOptions, Scenario, Slo, Summary, Workers,
};

use super::*;

#[test]
fn the_typed_summary_is_the_one_that_the_command_prints() {
    for name in ["qwen35-h100", "qwen35-h100-pd"] {
        let printed = App::new().call(["simulate", name]).unwrap();
        let run = twinfer::simulate(&Scenario::load(name).unwrap()).unwrap();
        assert_eq!(
            serde_json::from_value::<Summary>(printed).unwrap(),
            run.summary
        );
    }
}

#[test]
fn a_run_keeps_the_records_that_are_asked_for_and_they_add_up_to_its_summary() {
    let scenario = llama(30).build().unwrap();
    let run = twinfer::simulate(&scenario).unwrap();
    assert!(run.requests.iter().map(|request| request.id.0).eq(0..30));
    assert_eq!(run.steps.len() as u64, run.summary.steps);
    // A request's last token is sampled and never computed.
    let computed: u64 = run.steps.iter().map(|step| u64::from(step.tokens)).sum();
    assert_eq!(
        computed,
        run.summary.total_input_tokens + run.summary.total_output_tokens - 30
    );

    for (keep, requests) in [(Keep::Summary, 0), (Keep::Requests, 30)] {
        let lean = twinfer::simulate_with(&scenario, RunOptions::new().keep(keep)).unwrap();
        assert_eq!((lean.requests.len(), lean.steps.len()), (requests, 0));
        assert_eq!(lean.summary, run.summary);
    }
}

#[test]
fn a_scenario_built_from_types_is_the_one_that_the_file_gives() {
    let text = "model.name = 'qwen3-8b'\nhardware.gpu = 'h200'\nengine.max_num_seqs = 7\nengine.policy = 'priority'
[workload]\ninput_len = [10, 900]\nnum_prompts = 20\n[slo]\nttft_ms = 90\ntpot_ms = 9";
    let from_text = ScenarioBuilder::from_toml(text).unwrap().build().unwrap();

    let builder = ScenarioBuilder::new("qwen3-8b")
        .gpu("h200")
        .policy("priority");
    let mut engine = builder.build().unwrap().engine().clone();
    engine.max_num_seqs = 7;
    let mut workload = WorkloadSettings::default();
    workload.input_len = Some(Length::Range([10, 900]));
    workload.num_prompts = Some(20);
    let builder = builder
        .engine(&engine)
        .unwrap()
        .workload(&workload)
        .unwrap();
    let from_types = builder.slo(Slo::new(90.0, 9.0)).unwrap().build().unwrap();
    assert_eq!(from_types.to_toml().unwrap(), from_text.to_toml().unwrap());
}

#[test]
fn own_arrivals_and_an_own_step_cost_give_times_that_can_be_worked_out_by_hand() {
    let scenario = llama(1)
        .step_cost(|_| every_step_takes(10.0))
        .build()
        .unwrap();
    let mut arrivals =
        ArrivalList::from_iter([arrival(7, 1000.0, 20_000, 3), arrival(3, 0.0, 100, 5)]);
    let run = twinfer::simulate_with(&scenario, RunOptions::new().arrivals(&mut arrivals)).unwrap();
    let times =
        |request: &RequestRecord| (request.id.0, request.ttft_ms().unwrap(), request.e2el_ms());
    // The long prompt takes three steps of 8,192 tokens.
    assert_eq!(
        Vec::from_iter(run.requests.iter().map(times)),
        [(3, 10.0, 50.0), (7, 30.0, 50.0)]
    );
    let (_, role) = run.summary.roles().next().unwrap();
    assert_eq!(
        (role.step_time_shares().len(), role.extrapolated_share),
        (0, None)
    );
}

#[test]
fn an_observer_sees_every_record() {
    #[derive(Default, PartialEq, Debug)]
    struct Counts {
        steps: u64,
        tokens: u64,
        transfers: u64,
        ended: u64,
    }
    impl Observer for Counts {
        fn step(&mut self, _: &StepRecord) {
            self.steps += 1;
        }
        fn tokens(&mut self, emitted: &[Emitted]) {
            self.tokens += emitted
                .iter()
                .map(|each| u64::from(each.tokens))
                .sum::<u64>();
        }
        fn transfer(&mut self, _: &twinfer::metrics::TransferRecord) {
            self.transfers += 1;
        }
        fn ended(&mut self, _: &RequestRecord) {
            self.ended += 1;
        }
    }
    let split = llama(12)
        .set("prefill.replicas", 1)
        .unwrap()
        .set("decode.replicas", 1)
        .unwrap();
    let mut counts = Counts::default();
    let run = twinfer::simulate_with(
        &split.build().unwrap(),
        RunOptions::new().observer(&mut counts),
    )
    .unwrap();
    let expected = Counts {
        steps: run.summary.steps,
        tokens: 12 * 256,
        transfers: 12,
        ended: 12,
    };
    assert_eq!(counts, expected);
}

/// Serves requests in the order of a table.
struct ByTable(Arc<Vec<i32>>, i32);

impl Policy for ByTable {
    fn rank(&self, request: &Request) -> Rank {
        Rank::from(self.1 * self.0[request.id().0 as usize])
    }
}

fn order_of_first_tokens(builder: ScenarioBuilder) -> Vec<u64> {
    let builder = builder.set("engine.max_num_seqs", 1).unwrap();
    let scenario = builder
        .step_cost(|_| every_step_takes(1.0))
        .build()
        .unwrap();
    let mut arrivals: ArrivalList = (0..4).map(|id| arrival(id, 0.0, 10, 2)).collect();
    let run = twinfer::simulate_with(&scenario, RunOptions::new().arrivals(&mut arrivals));
    let mut requests = run.unwrap().requests;
    requests.sort_by_key(|request| request.first_token);
    requests.iter().map(|request| request.id.0).collect()
}

#[test]
fn a_policy_from_a_closure_carries_its_data_and_may_take_parameters() {
    #[derive(serde::Deserialize)]
    struct Direction {
        sign: i32,
    }
    let table = Arc::new(vec![2, 0, 3, 1]);
    let same_table = table.clone();
    let registry = Registry::new()
        .policy_fn("table", move || ByTable(table.clone(), 1))
        .policy_with("signed", move |given: Direction| {
            ByTable(same_table.clone(), given.sign)
        });
    let with = |policy: &str| llama(1).registry(&registry).policy(policy);

    assert_eq!(order_of_first_tokens(with("table")), [1, 3, 0, 2]);
    assert_eq!(
        order_of_first_tokens(with("signed").set("policy.sign", -1).unwrap()),
        [2, 0, 3, 1]
    );
    for (policy, words) in [
        ("table", "unknown key `policy.sgn`"),
        ("signed", "did you mean `sign`"),
    ] {
        let error = with(policy)
            .set("policy.sgn", 1)
            .unwrap()
            .build()
            .unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_router_from_a_closure_works_in_the_commands_too() {
    struct Last(Arc<AtomicUsize>);
    impl Router for Last {
        fn route(&mut self, _: &NewRequest, workers: &Workers) -> usize {
            self.0.fetch_add(1, Ordering::Relaxed);
            workers.count() - 1
        }
    }
    let routed = Arc::new(AtomicUsize::new(0));
    let counter = routed.clone();
    let registry = Registry::new().router_fn("last", move || Last(counter.clone()));
    let builder = llama(5)
        .registry(&registry)
        .router("last")
        .set("engine.replicas", 3)
        .unwrap();
    let run = twinfer::simulate(&builder.build().unwrap()).unwrap();
    assert!(!run.steps.is_empty() && run.steps.iter().all(|step| step.worker == 2));

    let line = "simulate llama8b-h100 --set workload.num_prompts=7 --set engine.router=last";
    App::with_registry(registry).call(line.split(' ')).unwrap();
    assert_eq!(routed.load(Ordering::Relaxed), 5 + 7);
}

#[test]
fn errors_can_be_told_apart_without_their_text() {
    let simulate = |builder: twinfer::Result<ScenarioBuilder>| -> Error {
        builder
            .and_then(|builder| twinfer::simulate(&builder.build()?))
            .unwrap_err()
    };
    let error = simulate(llama(1).set("engine.max_num_seq", 4));
    assert!(
        matches!(error.kind(), ErrorKind::UnknownKey { key, .. } if key == "engine.max_num_seq")
    );
    let error = simulate(llama(1).set("workload.input_len", 0));
    assert!(matches!(error.kind(), ErrorKind::Setting { key, .. } if key == "workload.input_len"));
    let error = simulate(llama(1).set("engine.max_num_seqs", "many"));
    assert!(matches!(error.kind(), ErrorKind::Setting { key, .. } if key == "engine.max_num_seqs"));
    let error = simulate(llama(1).set("engine.tensor_parallel_size", 3));
    assert!(matches!(
        error.kind(),
        ErrorKind::Model(ModelError::Indivisible { ranks: 3, .. })
    ));
    let error = simulate(llama(1).set("workload.trace", "missing.csv"));
    assert!(matches!(error.kind(), ErrorKind::Io { path, .. } if path.ends_with("missing.csv")));
    let error = simulate(ScenarioBuilder::from_toml("[model"));
    assert!(matches!(error.kind(), ErrorKind::Malformed(_)));
}

#[test]
fn a_validation_has_each_prediction_beside_its_measurement() {
    let measurements = Measurements::built_in()
        .set("workload.num_prompts", 3)
        .unwrap();
    let validation = measurements.validate();
    let (_, first) = validation.predictions().next().unwrap();
    let tpot = first.comparison(Metric::Tpot).unwrap();
    assert_eq!((tpot.key, tpot.measured), ("median_tpot_ms", 9.407));
    assert_eq!(tpot.predicted, first.run.summary.median_tpot_ms);
    assert_eq!(
        (first.run.requests.len(), first.comparison(Metric::Ttft)),
        (3, None)
    );
    assert_eq!(
        validation.groups()[0].errors(Metric::Tpot).unwrap().rows,
        validation.rows.len()
    );
}

#[cfg(not(feature = "engine"))]
#[test]
fn a_build_without_the_engine_names_the_feature_that_it_lacks() {
    let refusal = |line: &str| App::new().call(line.split(' ')).unwrap_err().to_string();
    assert!(refusal("serve --model x --port 1").contains("feature `engine`"));
    assert!(refusal("plan --set model.name=some/model").contains("feature `hub`"));
}
