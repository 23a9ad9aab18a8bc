//! The guard against a policy that makes no progress: when the scheduler takes over, and what it
//! then does.

use crate::blocked::Blocked;
use crate::policy::Fcfs;
use crate::record::Refusal;
use crate::request::Request;
use crate::request_table::RequestTable;
use crate::steady_decodes::Selection;
use crate::step::Step;
use crate::units::Nanos;

/// After this many steps that preempt or idle with no token coming out, the scheduler takes over
/// until one does.
const MAX_STALLED_STEPS: u32 = 1024;
/// The longest that a policy may leave the device idle with work waiting and no token coming out:
/// one minute.
pub(crate) const MAX_IDLE: Nanos = Nanos(60_000_000_000);

/// What has happened since a token last came out.
#[derive(Default)]
pub(crate) struct StallDetector {
    /// Steps that preempted or idled.
    stalled_steps: u32,
    idle_since: Option<Nanos>,
    /// The end of the last idle time that was granted.
    wake_at: Nanos,
}

impl StallDetector {
    pub(crate) fn reset(&mut self) {
        *self = Self::default();
    }

    pub(crate) fn is_stalled(&self, now: Nanos) -> bool {
        let has_idled_too_long = self.idle_since.is_some_and(|since| now >= since + MAX_IDLE);
        self.stalled_steps >= MAX_STALLED_STEPS || has_idled_too_long
    }

    pub(crate) fn count_stalled_step(&mut self) {
        self.stalled_steps = self.stalled_steps.saturating_add(1);
    }

    /// Notes a policy's wish to idle, and returns the time until which it may.
    pub(crate) fn grant_idle(&mut self, now: Nanos, until: Nanos) -> Nanos {
        // A policy that an arrival woke early is only going back to sleep.
        let was_woken_early = now < self.wake_at;
        if !was_woken_early {
            self.count_stalled_step();
        }
        let idle_since = *self.idle_since.get_or_insert(now);
        self.wake_at = until.min(idle_since + MAX_IDLE);
        self.wake_at
    }
}

/// Fills an empty step first come, first served, and refuses what can never run. No batch or copy may
/// be in flight. Returns whether there was work that `fcfs` would have found without a refusal.
pub(crate) fn force_progress(step: &mut Step) -> bool {
    step.table.catch_up(Selection::All);
    let ended_before = step.table.ended.len();
    let in_transfer_before = step.table.num_in_transfer;
    fill_or_refuse(step);
    let found_work = !step.is_empty()
        || step.table.num_in_transfer > in_transfer_before
        || !step.table.copies.is_empty();
    found_work && step.table.ended.len() == ended_before
}

fn fill_or_refuse(step: &mut Step) {
    while step.is_empty() && step.table.copies.is_empty() && has_schedulable_requests(step.table) {
        step.table.kv_cache.begin_step();
        step.table.start_received_requests(step.now());
        if step.admit_loaded().is_err() && step.table.running.is_empty() {
            // The end of a transfer may free the blocks that a loaded request lacks. If there is
            // none to wait for, the loaded requests hold each other up, and one must make way.
            if step.table.num_in_transfer > 0 {
                return;
            }
            while step.table.has_free_running_slot()
                && let Some(index) = step.table.next_loaded()
            {
                step.table.start_loaded(index, step.now());
            }
        }
        step.advance_running(&Fcfs::default());
        if has_block_holders(step.table) || !step.table.copies.is_empty() {
            continue;
        }
        let Some(id) = step.head().map(Request::id) else {
            continue;
        };
        let refusal = match step.admit(id, u32::MAX) {
            Ok(_) => continue,
            // The end of a transfer may free the blocks that the request lacks.
            Err(_) if step.table.num_in_transfer > 0 => return,
            Err(Blocked::Budget) => Refusal::OverBudget,
            Err(_) => Refusal::OutgrewPool,
        };
        if let Some(index) = step.table.index_of(id) {
            step.refuse(index, refusal);
        }
    }
}

fn has_schedulable_requests(table: &RequestTable) -> bool {
    has_block_holders(table) || !table.waiting.is_empty()
}

fn has_block_holders(table: &RequestTable) -> bool {
    !table.running.is_empty() || !table.finished_receiving.is_empty() || !table.loading.is_empty()
}
