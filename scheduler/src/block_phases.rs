//! When [steady requests](crate::steady_decodes) need new blocks. Each grows by one token a round, so it
//! needs one in every round of the same phase, and there are as many phases as a block has tokens.

/// With no phases, requests are caught up for each block instead.
#[derive(Default)]
pub(crate) struct BlockPhases {
    /// The requests that need a block in each phase.
    counts: Vec<u32>,
    /// The phase of the next round.
    next: usize,
}

impl BlockPhases {
    pub(crate) fn new(block_size: u32) -> Self {
        Self {
            counts: vec![0; block_size as usize],
            next: 0,
        }
    }

    #[inline]
    pub(crate) fn is_in_use(&self) -> bool {
        !self.counts.is_empty()
    }

    /// Counts a request that has this `context` now.
    pub(crate) fn add(&mut self, context: u32) {
        if let Some(phase) = self.phase_of(context) {
            self.counts[phase] += 1;
        }
    }

    pub(crate) fn remove(&mut self, context: u32) {
        if let Some(phase) = self.phase_of(context) {
            self.counts[phase] -= 1;
        }
    }

    /// Whether a request with this `context` needs a block in the next round.
    pub(crate) fn is_next(&self, context: u32) -> bool {
        self.phase_of(context) == Some(self.next)
    }

    #[inline]
    pub(crate) fn blocks_for_next_round(&self) -> u32 {
        self.counts.get(self.next).copied().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn advance(&mut self) {
        self.next += 1;
        if self.next >= self.counts.len() {
            self.next = 0;
        }
    }

    fn phase_of(&self, context: u32) -> Option<usize> {
        let block_size = self.counts.len() as u32;
        let room_in_last_block = context.checked_next_multiple_of(block_size)? - context;
        Some(((self.next as u32 + room_in_last_block) % block_size) as usize)
    }
}
