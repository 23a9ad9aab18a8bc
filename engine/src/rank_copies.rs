//! One rank's part in a copy: its shard of each block goes to or from host memory, or to the same rank of another
//! worker.

use std::sync::Arc;
use std::time::{Duration, Instant};

use twinfer_scheduler::{CacheCopy, CopyId, Tier};

use crate::error::{EngineError, Result};
use crate::rank::RankExecutor;
use crate::request_state::CachedRequestState;

/// What one rank has done for a copy.
#[derive(Clone, Copy)]
pub(crate) struct CopyReport {
    /// The worker that planned the copy.
    pub(crate) worker: usize,
    pub(crate) id: CopyId,
    pub(crate) rank: usize,
    /// When the last of the rank's steps before the copy ended.
    pub(crate) last_step_end: Option<Instant>,
    pub(crate) start: Instant,
    pub(crate) end: Instant,
    pub(crate) bytes: u64,
}

impl CopyReport {
    pub(crate) fn duration(&self) -> Duration {
        self.end - self.start
    }
}

/// What one rank has of a migrating request.
pub(crate) struct MigrantPart {
    /// The worker that the request leaves, and the rank there.
    pub(crate) sender: usize,
    pub(crate) rank: usize,
    /// `None` if the request has been cancelled.
    state: Option<CachedRequestState>,
    /// In the order of the copy's blocks.
    blocks: Vec<Vec<u8>>,
}

impl RankExecutor {
    /// Carries out a store, a load or a swap of the rank's own `worker`.
    pub(crate) fn copy_blocks(&mut self, worker: usize, copy: &CacheCopy) -> Result<CopyReport> {
        let start = Instant::now();
        for block in &copy.blocks {
            let (from, to) = (block.from.block, block.to.block);
            match (block.from.tier, block.to.tier) {
                (Tier::Gpu, Tier::Host) => {
                    let bytes = self.runner.read_block(block.kind, from.0)?;
                    self.host_blocks.insert(to, bytes);
                }
                (Tier::Host, Tier::Gpu) => {
                    let bytes = self.host_blocks.get(&from);
                    let bytes = bytes.expect("a block is stored before it is loaded");
                    self.runner.write_block(block.kind, to.0, bytes)?;
                }
                _ => unreachable!("`Engine::new` refuses a storage tier"),
            }
        }
        let fills_the_requests_blocks = copy.spares.is_some();
        if fills_the_requests_blocks {
            self.requests.get_mut(copy.request).forget_drafts();
        }
        self.report(worker, copy, start)
    }

    /// The rank keeps the request too, which goes on here if the other worker does not take it after all.
    pub(crate) fn export_migrant(
        &mut self,
        [sender, receiver]: [usize; 2],
        copy: &CacheCopy,
    ) -> Result<(MigrantPart, CopyReport)> {
        let start = Instant::now();
        let mut blocks = Vec::with_capacity(copy.blocks.len());
        for block in &copy.blocks {
            blocks.push(self.runner.read_block(block.kind, block.from.block.0)?);
        }
        let part = MigrantPart {
            sender,
            rank: self.runner.rank,
            state: self.requests.find(copy.request).cloned(),
            blocks,
        };
        Ok((part, self.report(receiver, copy, start)?))
    }

    /// `parts` are those of all ranks of the other worker, in order.
    pub(crate) fn import_migrant(
        &mut self,
        worker: usize,
        copy: &CacheCopy,
        parts: &[MigrantPart],
    ) -> Result<CopyReport> {
        let start = Instant::now();
        if parts.len() != self.runner.shard.ranks {
            let migration = "a migration between workers that differ in their ranks";
            return Err(EngineError::Unsupported(migration.into()));
        }
        let part = &parts[self.runner.rank];
        for (block, bytes) in copy.blocks.iter().zip(&part.blocks) {
            self.runner
                .write_block(block.kind, block.to.block.0, bytes)?;
        }
        if let Some(state) = &part.state {
            self.take_over(state);
        }
        self.report(worker, copy, start)
    }

    /// A request that was cancelled on its way has left the rank, and its id may be another's by now.
    fn take_over(&mut self, migrant: &CachedRequestState) {
        let known = self.requests.find(migrant.request.id);
        if known.is_some_and(|known| Arc::ptr_eq(&known.request, &migrant.request)) {
            let mut state = migrant.clone();
            state.forget_drafts();
            self.requests.insert(state);
        }
    }

    /// Waits for the device, since a write may return before it has taken effect.
    fn report(&mut self, worker: usize, copy: &CacheCopy, start: Instant) -> Result<CopyReport> {
        self.runner.wait_for_device()?;
        let pool = &self.runner.pool;
        let sizes = copy.blocks.iter().map(|block| pool.block_bytes(block.kind));
        Ok(CopyReport {
            worker,
            id: copy.id,
            rank: self.runner.rank,
            last_step_end: self.last_step_end,
            start,
            end: Instant::now(),
            bytes: sizes.sum::<usize>() as u64,
        })
    }
}
