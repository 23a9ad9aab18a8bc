//! Finds the cached states that are two turns of a conversation old. vLLM 0.35 evicts those first
//! (`_deprioritize_superseded_state`).

use rustc_hash::FxHashMap;

use crate::units::BlockHash;

/// The place in its conversation of the state that a turn left.
#[derive(Clone, Copy)]
enum TurnState {
    /// Left by the first turn.
    First,
    /// Left by a turn that resumed from this earlier state.
    After(BlockHash),
    /// A later turn has resumed from the state, which stays in case that turn is retried.
    Extended,
}

/// Follows conversations through the states that each turn resumes from and leaves.
#[derive(Default)]
pub(super) struct ConversationTracker {
    states: FxHashMap<BlockHash, TurnState>,
}

impl ConversationTracker {
    /// Several conversations pass through `state`, so it belongs to none of them.
    pub(super) fn mark_shared(&mut self, state: BlockHash) {
        self.states.remove(&state);
    }

    /// Notes a finished turn that left `last_state`, and returns the state that it superseded.
    pub(super) fn finish_turn(
        &mut self,
        resumed_from: Option<BlockHash>,
        last_state: BlockHash,
    ) -> Option<BlockHash> {
        let parent_state = resumed_from.and_then(|parent| self.states.remove(&parent));
        let continues = matches!(parent_state, Some(TurnState::First | TurnState::After(_)));
        if !continues {
            self.states.insert(last_state, TurnState::First);
            return None;
        }
        let parent = resumed_from?;
        self.states.insert(parent, TurnState::Extended);
        self.states.insert(last_state, TurnState::After(parent));

        let Some(TurnState::After(grandparent)) = parent_state else {
            return None;
        };
        match self.states.remove(&grandparent)? {
            // Another conversation has since begun with the same state.
            TurnState::First => None,
            TurnState::After(_) | TurnState::Extended => Some(grandparent),
        }
    }

    /// Forgets evicted states once there are more than `limit` entries.
    pub(super) fn prune(&mut self, limit: u32, is_cached: impl Fn(BlockHash) -> bool) {
        if self.states.len() > limit as usize {
            self.states.retain(|&hash, _| is_cached(hash));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_third_turn_supersedes_the_first() {
        let mut tracker = ConversationTracker::default();
        let [first, second, third] = [1, 2, 3].map(BlockHash);
        assert_eq!(tracker.finish_turn(None, first), None);
        assert_eq!(tracker.finish_turn(Some(first), second), None);
        assert_eq!(tracker.finish_turn(Some(second), third), Some(first));
    }
}
