//! The blocks that a prefill worker holds for a decode worker, and what happens when they are not read.

use std::thread;

use serde_json::json;

use super::front::{greedy, start_front, tokens_from};
use super::serve::{Server, finish};
use super::split_workers::{
    COMPUTED_TOKENS, FAILED_READS, READ_TOKENS, hybrid_cases, model, on_loopback, prefilled,
    start_worker,
};
use super::*;

#[test]
#[ignore = "needs NIXL"]
fn a_cache_that_is_gone_or_another_prompts_is_computed_again() {
    let prefill = on_loopback("prefill", &format!("{} --lease 4", model("moe-fp8")));
    let decode = on_loopback("decode", &model("moe-fp8"));
    let cases = hybrid_cases();
    let body_of = |case: usize| greedy(&cases[case]["input_ids"], 24);

    let mut swapped = prefilled(&prefill, &greedy(&Value::from_iter(0..65), 24));
    swapped["prompt"] = cases[4]["input_ids"].clone();
    assert_eq!(tokens_from(&decode, &swapped), cases[4]["greedy"]);
    prefill.wait_for("kv_cache_usage_perc", 0.0);

    let late = prefilled(&prefill, &body_of(5));
    assert!(prefill.metric("kv_cache_usage_perc") > 0.0);
    prefill.wait_for("kv_cache_usage_perc", 0.0);
    assert_eq!(prefill.metric("nixl_num_kv_expired_reqs_total"), 1.0);
    assert_eq!(tokens_from(&decode, &late), cases[5]["greedy"]);

    let orphaned = prefilled(&prefill, &body_of(3));
    drop(prefill);
    assert_eq!(tokens_from(&decode, &orphaned), cases[3]["greedy"]);
    assert_eq!(
        [FAILED_READS, READ_TOKENS].map(|name| decode.metric(name)),
        [3.0, 0.0]
    );
    assert_eq!(decode.metric(COMPUTED_TOKENS), 65.0 + 200.0 + 64.0);
    decode.wait_for("kv_cache_usage_perc", 0.0);
}

#[test]
#[ignore = "needs NIXL"]
fn a_lease_lasts_while_its_request_waits_and_ends_when_that_is_cancelled() {
    let prefill = on_loopback("prefill", &format!("{} --lease 2", model("moe-fp8")));
    let decode = on_loopback("decode", &format!("{} --max-num-seqs 1", model("moe-fp8")));
    let front = start_front(
        command(""),
        "",
        &[("prefill", &prefill), ("decode", &decode)],
    );
    let blocker = decode.begin(&super::serve::endless());
    decode.wait_for("num_requests_running", 1.0);
    let case = &hybrid_cases()[4];
    let [patient, impatient] = [(); 2].map(|()| front.begin(&greedy(&case["input_ids"], 24)));
    decode.wait_for("num_requests_waiting", 2.0);
    drop(impatient);
    prefill.wait_for("num_requests_waiting", 1.0);

    // Three leases that nobody renews run out meanwhile, one after another.
    for expired in 1..=3 {
        prefilled(&prefill, &greedy(&json!([1, 2, 3]), 1));
        prefill.wait_for("nixl_num_kv_expired_reqs_total", expired.into());
    }
    drop(blocker);
    let answer: Value = serde_json::from_str(&finish(patient).1).unwrap();
    assert_eq!(answer["choices"][0]["token_ids"], case["greedy"]);
    assert_eq!(
        [FAILED_READS, READ_TOKENS].map(|name| decode.metric(name)),
        [0.0, 64.0]
    );
    prefill.wait_for("kv_cache_usage_perc", 0.0);
    assert_eq!(prefill.metric("nixl_num_kv_expired_reqs_total"), 3.0);
}

fn over_tcp(role: &str, options: &str) -> Server {
    let mut program = command("");
    program.env("UCX_TLS", "tcp,self");
    start_worker(
        program,
        &format!("--port 0 --role {role} {} {options}", model("moe-fp8")),
    )
}

#[test]
#[ignore = "needs NIXL, and a host without RDMA"]
fn a_read_that_stalls_writes_nothing_later_and_spares_the_prefill_worker() {
    let prefill = over_tcp("prefill", "--lease 90");
    let decode = over_tcp("decode", "--max-num-seqs 1 --no-enable-prefix-caching");
    let cases = hybrid_cases();
    let [short, long] = [4, 5].map(|case| greedy(&cases[case]["input_ids"], 24));
    tokens_from(&decode, &prefilled(&prefill, &short));
    let long_answer = greedy(&cases[4]["input_ids"], 2000);
    let expected = tokens_from(&decode, &long_answer);

    let blocker = decode.begin(&super::serve::endless());
    decode.wait_for("num_requests_running", 1.0);
    let stalled = decode.begin(&prefilled(&prefill, &long));
    decode.wait_for("num_requests_waiting", 1.0);
    // This takes far longer than the claim of the lease, which must come before the stop.
    tokens_from(&prefill, &greedy(&cases[4]["input_ids"], 500));
    prefill.signal("STOP");
    drop(blocker);
    let answer: Value = serde_json::from_str(&finish(stalled).1).unwrap();
    assert_eq!(answer["choices"][0]["token_ids"], cases[5]["greedy"]);
    assert_eq!(decode.metric(FAILED_READS), 1.0);

    // This request has the blocks that the read was for.
    let running = decode.begin(&long_answer);
    decode.wait_for("num_requests_running", 1.0);
    prefill.signal("CONT");
    let answer: Value = serde_json::from_str(&finish(running).1).unwrap();
    assert_eq!(answer["choices"][0]["token_ids"], expected);
    assert_eq!(
        tokens_from(&decode, &prefilled(&prefill, &short)),
        cases[4]["greedy"]
    );
    assert_eq!(decode.metric(READ_TOKENS), 2.0 * 64.0);
}

#[test]
#[ignore = "needs NIXL"]
fn a_request_that_is_larger_than_the_prefill_pool_waits_for_no_lease() {
    let prefill = on_loopback(
        "prefill",
        &(model("llama") + " --set engine.num_gpu_blocks_override=8 --lease 20"),
    );
    let decode = on_loopback("decode", &model("llama"));
    let front = start_front(
        command(""),
        "",
        &[("prefill", &prefill), ("decode", &decode)],
    );
    let prompts = Value::from_iter((0..16).map(|first| Value::from_iter(first..first + 70)));
    let (status, answer) = front.post(&greedy(&prompts, 2));
    assert_eq!(
        (status, answer["choices"].as_array().map(Vec::len)),
        (200, Some(16)),
        "{answer}"
    );
    assert_eq!(prefill.metric("nixl_num_kv_expired_reqs_total"), 0.0);
    assert_eq!(decode.metric(READ_TOKENS), 69.0);
}

#[test]
#[ignore = "needs NIXL"]
fn no_lease_outlasts_a_client_that_hangs_up_at_any_moment() {
    let prefill = on_loopback("prefill", &(model("moe-fp8") + " --lease 3600"));
    let decode = on_loopback("decode", &model("moe-fp8"));
    let front = start_front(
        command(""),
        "",
        &[("prefill", &prefill), ("decode", &decode)],
    );
    let body = greedy(&json!([1, 2, 3, 4, 5]), 1000);
    for turn in 0..300 {
        let _stream = front.begin(&body);
        thread::sleep(std::time::Duration::from_micros(40 * turn));
    }
    for worker in [&prefill, &decode] {
        worker.wait_for("kv_cache_usage_perc", 0.0);
    }
    assert!(prefill.metric("request_success_total") > 0.0);
}
