use std::sync::mpsc::{Sender, channel};

use twinfer_scheduler::router::{LeastLoaded, Llumnix};
use twinfer_scheduler::*;

use crate::driver::{Driver, config};

/// Routes a request to the worker of its id's parity, and keeps trying one move.
struct Mover {
    id: u64,
    results: Sender<Result<(), Blocked>>,
}

impl Router for Mover {
    fn route(&mut self, request: &NewRequest, _: &Workers) -> usize {
        request.id.0 as usize % 2
    }

    fn rebalance_interval(&self) -> Option<Nanos> {
        Some(Nanos::ZERO)
    }

    fn rebalance(&mut self, moves: &mut Rebalance) {
        let _ = self.results.send(moves.migrate(RequestId(self.id), 0, 1));
    }
}

#[test]
fn a_running_request_takes_its_kv_and_its_state_along() {
    let mut config = config(20, 0);
    config.state = StateLayout::Shared { groups: 3 };
    config.enable_prefix_caching = false;
    let (results, _) = channel();
    let mut driver = Driver::with_workers(config, 2, Mover { id: 0, results });
    driver.add(1, 50, 10);
    driver.finish();

    assert_eq!(driver.sizes(CopyKind::Migration { from: 0 }), [4 + 3]);
    assert_eq!(driver.num_computed, 59);
    let record = &driver.ended[&0];
    assert_eq!((record.worker, record.migrations), (Some(1), 1));
    assert_eq!((record.output_len, &record.ending), (10, &Ending::Length));
    assert!(record.time_split.transfer > Nanos::ZERO);
}

#[test]
fn a_waiting_request_moves_without_blocks() {
    let mut config = config(20, 0);
    config.max_num_seqs = 1;
    let (results, _) = channel();
    let mut driver = Driver::with_workers(config, 2, Mover { id: 2, results });
    for (text, max_tokens) in [(1, 100), (2, 1), (3, 5)] {
        driver.add(text, 20, max_tokens);
    }
    driver.finish();
    assert_eq!(driver.sizes(CopyKind::Migration { from: 0 }), [0]);
    assert!(driver.ended[&2].end < driver.ended[&0].end);
}

#[test]
fn a_move_to_a_worker_without_room_is_refused_until_there_is_some() {
    for (max_num_seqs, reason) in [(1, Blocked::Seats), (9, Blocked::Memory)] {
        let mut config = config(10, 0);
        config.max_num_seqs = max_num_seqs;
        let (results, received) = channel();
        let mut driver = Driver::with_workers(config, 2, Mover { id: 2, results });
        driver.add(1, 5, 1);
        driver.add(2, 140, 8);
        driver.round();
        driver.add(3, 50, 20);
        driver.finish();
        let mut results: Vec<_> = received.try_iter().collect();
        results.dedup();
        let unknown = Err(Blocked::NotEligible);
        assert_eq!(results, [unknown, Err(reason), Ok(()), unknown]);
    }
}

#[test]
fn llumnix_moves_a_request_before_its_worker_must_preempt() {
    fn counts(router: impl Router + 'static) -> [u32; 2] {
        let mut driver = Driver::with_workers(config(40, 0), 2, router);
        // The two long answers land on one worker.
        for (text, max_tokens) in [(1, 500), (2, 5), (3, 500), (4, 5)] {
            driver.add(text, 20, max_tokens);
        }
        driver.finish();
        let records = || driver.ended.values();
        [
            records().map(|record| record.preemptions).sum(),
            records().map(|record| record.migrations).sum(),
        ]
    }
    assert_eq!(counts(LeastLoaded::default()), [1, 0]);
    assert_eq!(counts(Llumnix::default()), [0, 1]);
}
