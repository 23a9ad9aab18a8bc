//! A model of the copies between tiers and workers, as slow as their contract allows: a copy wipes
//! its destination when it begins, and reads its source only when it ends or is flushed.

use std::collections::HashMap;

use rand::RngExt;
use rand_pcg::Pcg64;
use twinfer_scheduler::*;

use crate::device::{Content, Device};

struct OpenCopy {
    worker: usize,
    copy: CacheCopy,
    /// What its sources held when it began; `None` once it has been carried out.
    sources: Option<Vec<Content>>,
}

#[derive(Default)]
pub(crate) struct CopyEngine {
    /// Empty if only the copies' ends are of interest, and not what they move.
    pub(crate) devices: Vec<Device>,
    pub(crate) storage_is_shared: bool,
    /// The blocks of the lower tiers, by the worker that they belong to.
    lower_tiers: HashMap<(usize, Place), Content>,
    open: Vec<OpenCopy>,
    /// Each kind of copy that has begun.
    pub(crate) kinds: Vec<CopyKind>,
}

impl CopyEngine {
    pub(crate) fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    /// The request of the open copy that began last.
    pub(crate) fn latest_request(&self) -> Option<RequestId> {
        self.open.last().map(|open| open.copy.request)
    }

    /// All of a plan that precedes its batch.
    pub(crate) fn before_batch(&mut self, worker: usize, plan: &CopyPlan) {
        self.begin(worker, &plan.before_batch);
        for id in &plan.flushed {
            let is_it = |open: &OpenCopy| open.worker == worker && open.copy.id == *id;
            self.carry_out(self.open.iter().position(is_it).expect("it is open"));
        }
        self.begin(worker, &plan.loads);
    }

    pub(crate) fn begin(&mut self, worker: usize, copies: &[CacheCopy]) {
        for copy in copies {
            self.kinds.push(copy.kind);
            let mut sources = Vec::new();
            if let Some(device) = self.devices.get_mut(worker) {
                if copy.spares.is_some() {
                    device.forget_drafts(copy.request);
                }
                for block in &copy.blocks {
                    sources.push(self.source(worker, copy.kind, block).clone());
                    self.content(worker, block.kind, block.to).clear();
                }
            }
            self.open.push(OpenCopy {
                worker,
                copy: copy.clone(),
                sources: Some(sources),
            });
        }
    }

    /// Ends any open copy, and returns its worker and its id.
    pub(crate) fn end_one(&mut self, rng: &mut Pcg64) -> Option<(usize, CopyId)> {
        if self.open.is_empty() {
            return None;
        }
        let position = rng.random_range(0..self.open.len());
        self.carry_out(position);
        let open = self.open.remove(position);
        Some((open.worker, open.copy.id))
    }

    fn carry_out(&mut self, position: usize) {
        let open = &mut self.open[position];
        let Some(sources) = open.sources.take() else {
            return;
        };
        let (worker, copy) = (open.worker, open.copy.clone());
        for (block, at_first) in copy.blocks.iter().zip(sources) {
            let content = self.source(worker, copy.kind, block).clone();
            // A migration's source is let go of if its request is cancelled.
            if !matches!(copy.kind, CopyKind::Migration { .. }) {
                assert_eq!(content, at_first, "a block changed under a copy");
            }
            let destination = self.content(worker, block.kind, block.to);
            assert!(destination.is_empty(), "a copy's block has another owner");
            *destination = content;
        }
    }

    fn source(&mut self, worker: usize, kind: CopyKind, block: &BlockCopy) -> &mut Content {
        let owner = match kind {
            CopyKind::Migration { from } => from,
            _ => worker,
        };
        self.content(owner, block.kind, block.from)
    }

    fn content(&mut self, worker: usize, kind: BlockKind, place: Place) -> &mut Content {
        let owner = match place.tier {
            Tier::Gpu => return self.devices[worker].block(kind, place.block),
            Tier::Storage if self.storage_is_shared => 0,
            _ => worker,
        };
        self.lower_tiers.entry((owner, place)).or_default()
    }
}
