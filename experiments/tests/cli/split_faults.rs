//! Two prefill and two decode workers under load, while workers die and a link is cut.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use super::front::{greedy, is_up};
use super::serve::{Server, chunks};
use super::split_workers::{FAILED_READS, READ_TOKENS, TwoAndTwo, hybrid_cases, model};
use super::*;

const NUM_CLIENTS: usize = 6;
const LONGEST_CASES: [usize; 4] = [2, 3, 4, 5];

/// Clients that stream one answer after another. An answer that ends without an error must be the right one.
#[derive(Default)]
struct Load {
    num_sent: AtomicUsize,
    num_answered: AtomicUsize,
    errors: Mutex<Vec<String>>,
    is_over: AtomicBool,
}

impl Load {
    fn be_a_client(&self, front: &Server) {
        let cases = hybrid_cases();
        while !self.is_over.load(Relaxed) {
            let number = self.num_sent.fetch_add(1, Relaxed);
            let case = &cases[LONGEST_CASES[number % LONGEST_CASES.len()]];
            let mut body = greedy(&case["input_ids"], 24);
            body["stream"] = true.into();
            // No prefix hit may spare a transfer.
            body["cache_salt"] = number.to_string().into();
            match streamed_tokens(front, &body) {
                Ok(tokens) => {
                    assert_eq!(tokens, case["greedy"]);
                    self.num_answered.fetch_add(1, Relaxed);
                }
                Err(error) => self.errors.lock().unwrap().push(error),
            }
        }
    }

    /// Waits for a few rounds of answers, and returns the errors since it was last called.
    fn errors_after_a_while(&self) -> Vec<String> {
        let enough = self.num_answered.load(Relaxed) + 4 * NUM_CLIENTS;
        wait_until(|| self.num_answered.load(Relaxed) >= enough);
        std::mem::take(&mut self.errors.lock().unwrap())
    }
}

/// Lets the clients go when the test ends, however it ends.
struct EndOf<'a>(&'a Load);

impl Drop for EndOf<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Relaxed);
    }
}

fn streamed_tokens(front: &Server, body: &Value) -> Result<Value, String> {
    let stream = front.begin(body);
    let mut head = [0; "HTTP/1.0 200".len()];
    stream.peek(&mut head).unwrap();
    if !head.ends_with(b"200") {
        return Err(super::serve::finish(stream).1);
    }
    let mut tokens = Vec::new();
    for event in chunks(stream) {
        let new = event["choices"][0]["token_ids"].as_array();
        tokens.extend(new.ok_or_else(|| event["error"].to_string())?.clone());
    }
    Ok(tokens.into())
}

#[test]
#[ignore = "needs NIXL"]
fn every_request_ends_and_every_pool_empties_though_workers_die_and_a_link_is_cut() {
    let split = TwoAndTwo::start(&model("moe-fp8"), "--lease 3", "");
    let TwoAndTwo {
        front,
        workers,
        network,
        ..
    } = &split;
    if network.has_namespaces() {
        // Reads are then under way most of the time, and so at each fault.
        for prefill in 0..2 {
            network.slow_down(prefill, "40mbit");
        }
    }
    let load = Load::default();
    let no_errors: [&str; 0] = [];
    let replacements = thread::scope(|scope| {
        let _end = EndOf(&load);
        for _ in 0..NUM_CLIENTS {
            scope.spawn(|| load.be_a_client(front));
        }
        assert_eq!(load.errors_after_a_while(), no_errors);

        workers[0].signal("KILL");
        wait_until(|| !is_up(front, &workers[0]));
        assert_eq!(
            load.errors_after_a_while(),
            no_errors,
            "a prefill worker has no streams"
        );

        wait_until(|| workers[2].metric("num_requests_running") > 0.0);
        // UCX aborts a prefill worker that comes to a read after its reader has gone, as the manual says. So the reads
        // that are on their way get there first.
        workers[2].signal("STOP");
        thread::sleep(Duration::from_millis(500));
        workers[2].signal("KILL");
        let errors = load.errors_after_a_while();
        assert!(errors.len() <= NUM_CLIENTS, "{errors:?}");
        assert!(
            errors
                .iter()
                .all(|error| error.contains("the decode worker has failed")),
            "{errors:?}"
        );

        // One worker of each role is left. On loopback there is no link between them, so one stands still.
        let set_cut = |is_cut| match network.has_namespaces() {
            true => network.set_cut(1, 3, is_cut),
            false => workers[1].signal(if is_cut { "STOP" } else { "CONT" }),
        };
        let computed_again =
            || workers[3].metric(FAILED_READS) + front.sum_of("twinfer:failed_prefills_total");
        let before = computed_again();
        set_cut(true);
        wait_until(|| computed_again() >= before + NUM_CLIENTS as f64);
        set_cut(false);
        let read = workers[3].metric(READ_TOKENS);
        wait_until(|| workers[3].metric(READ_TOKENS) > read);
        assert_eq!(
            load.errors_after_a_while(),
            no_errors,
            "a cut costs only time"
        );

        let replacements = [0, 2].map(|host| split.start_again(host));
        wait_until(|| {
            replacements[0].metric("prompt_tokens_total") > 0.0
                && replacements[1].metric(READ_TOKENS) > 0.0
        });
        assert_eq!(load.errors_after_a_while(), no_errors);
        replacements
    });

    assert_eq!(*load.errors.lock().unwrap(), no_errors);
    for worker in [&replacements[0], &workers[1], &replacements[1], &workers[3]] {
        for gauge in [
            "kv_cache_usage_perc",
            "num_requests_running",
            "num_requests_waiting",
        ] {
            worker.wait_for(gauge, 0.0);
        }
    }
    eprintln!(
        "{} requests, {} answered",
        load.num_sent.into_inner(),
        load.num_answered.into_inner()
    );
}
