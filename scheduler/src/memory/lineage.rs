use rustc_hash::FxHashMap;

use crate::BlockHash;

#[derive(Clone, Copy, PartialEq)]
enum Tip {
    /// The first turn of a conversation.
    First,
    /// A turn that resumed from this state.
    After(BlockHash),
    /// A later turn has resumed from it; it stays in case that turn is retried.
    Fallback,
}

/// Follows conversations through the states that each turn resumes from and leaves, to find the states that are two
/// turns old. vLLM 0.35 evicts those first.
#[derive(Default)]
pub(super) struct Lineage {
    tips: FxHashMap<BlockHash, Tip>,
}

impl Lineage {
    /// Several conversations pass through `junction`, so it belongs to none of them.
    pub(super) fn mark_shared(&mut self, junction: BlockHash) {
        self.tips.remove(&junction);
    }

    /// Notes a finished turn, and returns the state that it made obsolete.
    pub(super) fn finish_turn(
        &mut self,
        resumed_from: Option<BlockHash>,
        left: BlockHash,
    ) -> Option<BlockHash> {
        let parent = resumed_from.and_then(|hash| Some((hash, self.tips.remove(&hash)?)));
        let Some((parent, kind)) = parent.filter(|&(_, kind)| kind != Tip::Fallback) else {
            self.tips.insert(left, Tip::First);
            return None;
        };
        self.tips.insert(parent, Tip::Fallback);
        self.tips.insert(left, Tip::After(parent));
        let Tip::After(grandparent) = kind else {
            return None;
        };
        self.tips
            .remove(&grandparent)
            .filter(|&kind| kind != Tip::First)
            .map(|_| grandparent)
    }

    /// Forgets evicted states once there are more than `limit` entries.
    pub(super) fn prune(&mut self, limit: u32, is_cached: impl Fn(BlockHash) -> bool) {
        if self.tips.len() > limit as usize {
            self.tips.retain(|&hash, _| is_cached(hash));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_third_turn_makes_the_first_obsolete() {
        let mut lineage = Lineage::default();
        let [a, b, c] = [1, 2, 3].map(BlockHash);
        assert_eq!(lineage.finish_turn(None, a), None);
        assert_eq!(lineage.finish_turn(Some(a), b), None);
        assert_eq!(lineage.finish_turn(Some(b), c), Some(a));
    }
}
