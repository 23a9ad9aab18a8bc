//! Tells the fronts that follow this worker its load, and what becomes of their requests. It runs on the twin's thread.

use axum::body::Bytes;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::UnboundedSender;
use twinfer_engine::{Token, Twin};
use twinfer_scheduler::{
    Cluster, Config, Load, Nanos, RequestId, RequestRecord, Role, TransferRecord,
};

use crate::protocol::{HEARTBEAT, Report, WorkerEvent};

#[derive(Default)]
pub(crate) struct Reporter {
    /// Each takes lines of JSON.
    fronts: Vec<UnboundedSender<Bytes>>,
    /// Whether the worker serves a measured run, whose front gets every record.
    is_measured: bool,
    is_leaving: bool,
    /// By the twin's own ids.
    front_ids: FxHashMap<RequestId, RequestId>,
    events: Vec<WorkerEvent>,
    last_load: Option<Load>,
    last_report: Nanos,
}

impl Reporter {
    pub(crate) fn new(is_measured: bool) -> Self {
        Self {
            is_measured,
            ..Self::default()
        }
    }

    pub(crate) fn add_front(&mut self, front: UnboundedSender<Bytes>, twin: &dyn Twin) {
        if self.is_leaving {
            return;
        }
        let first = Report {
            now: twin.now(),
            config: Some(config_of(twin.cluster_state())),
            load: Some(total_load(twin.cluster_state())),
            events: Vec::new(),
        };
        let _ = front.send(to_line(&first));
        self.fronts.push(front);
    }

    pub(crate) fn leave(&mut self) {
        self.is_leaving = true;
    }

    pub(crate) fn own_id(&self, front_id: RequestId) -> Option<RequestId> {
        let mut ids = self.front_ids.iter();
        ids.find(|(_, other)| **other == front_id)
            .map(|(&id, _)| id)
    }

    pub(crate) fn follow(&mut self, id: RequestId, front_id: RequestId) {
        self.front_ids.insert(id, front_id);
    }

    pub(crate) fn add_tokens(&mut self, tokens: &[Token]) {
        for of_request in tokens.chunk_by(|a, b| a.request == b.request) {
            let Some(&id) = self.front_ids.get(&of_request[0].request) else {
                continue;
            };
            let mut token_ids = Vec::new();
            if self.is_measured {
                token_ids.extend(of_request.iter().map(|token| token.id));
            }
            self.events.push(WorkerEvent::Tokens {
                id,
                count: of_request.len() as u32,
                token_ids,
            });
        }
    }

    pub(crate) fn add_transfer(&mut self, id: RequestId, record: TransferRecord) {
        if let Some(&id) = self.front_ids.get(&id) {
            self.events.push(WorkerEvent::Transfer(id, record));
        }
    }

    pub(crate) fn add_ended(&mut self, record: &RequestRecord) {
        if let Some(id) = self.front_ids.remove(&record.id) {
            let mut record = record.clone();
            record.id = id;
            self.events.push(WorkerEvent::Ended(record));
        }
    }

    pub(crate) fn add_if_measured(&mut self, event: impl FnOnce() -> WorkerEvent) {
        if self.is_measured {
            self.events.push(event());
        }
    }

    pub(crate) fn next_heartbeat(&self) -> Option<Nanos> {
        (!self.fronts.is_empty()).then(|| self.last_report + HEARTBEAT.into())
    }

    /// Sends a report, if there is news or a heartbeat is due.
    pub(crate) fn flush(&mut self, twin: &dyn Twin) {
        let events = std::mem::take(&mut self.events);
        let Some(heartbeat) = self.next_heartbeat() else {
            return;
        };
        let now = twin.now();
        let load = (!self.is_leaving).then(|| total_load(twin.cluster_state()));
        if events.is_empty() && load == self.last_load && now < heartbeat {
            return;
        }
        self.last_load = load;
        self.last_report = now;
        let line = to_line(&Report {
            now,
            config: None,
            load,
            events,
        });
        self.fronts.retain(|front| front.send(line.clone()).is_ok());
        if self.is_leaving && self.front_ids.is_empty() {
            self.fronts.clear();
        }
    }
}

fn to_line(report: &Report) -> Bytes {
    let mut line = serde_json::to_vec(report).expect("its keys are strings");
    line.push(b'\n');
    line.into()
}

/// To a front, a server with several workers of its own is one worker that serves whole requests.
fn config_of(cluster: &Cluster) -> Config {
    let mut config = cluster.scheduler(cluster.workers() - 1).config().clone();
    config.role = cluster.lone_role().unwrap_or(Role::Combined);
    config
}

/// The requests and the blocks of all workers.
pub(crate) fn total_load(cluster: &Cluster) -> Load {
    let mut total = cluster.scheduler(0).load();
    for worker in 1..cluster.workers() {
        let load = cluster.scheduler(worker).load();
        total.running += load.running;
        total.waiting += load.waiting;
        total.used_blocks = total.used_blocks.saturating_add(load.used_blocks);
        total.free_blocks = total.free_blocks.saturating_add(load.free_blocks);
    }
    total
}
