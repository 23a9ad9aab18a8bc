//! The prefix cache: what a request finds in it, and what it leaves there.

use super::states::{State, state_key};
use super::{Holding, Memory};
use crate::chunk::boundary_before;
use crate::{BlockHash, BlockId, NewRequest, Request, Role};

/// The cached blocks from which a waiting request could resume.
#[derive(Default)]
pub(crate) struct Hit {
    pub(crate) tokens: u32,
    /// Where its attention blocks stop matching, if that is past the last saved state; else 0.
    pub(crate) junction: u32,
    pub(super) kv: Vec<BlockId>,
    pub(super) states: Vec<BlockId>,
    pub(super) state_hash: Option<BlockHash>,
}

impl Memory {
    /// The leading attention blocks that are cached, of a request of `tokens`. They leave a token to compute.
    pub(super) fn find_blocks(&self, tokens: u32, hash: impl Fn(u32) -> Option<BlockHash>) -> Hit {
        let size = self.config.block_size;
        let blocks = if self.config.enable_prefix_caching {
            tokens.saturating_sub(1) / size
        } else {
            0
        };
        let kv: Vec<BlockId> = (0..blocks)
            .map_while(|block| self.kv.find(hash(block)?))
            .collect();
        Hit {
            tokens: kv.len() as u32 * size,
            kv,
            ..Hit::default()
        }
    }

    /// The tokens that a request from outside would find, short of the blocks that are `unwritten`.
    pub(crate) fn peek(&self, request: &NewRequest, unwritten: impl Fn(BlockId) -> bool) -> u32 {
        let hashes = request.hashes.as_deref().map_or(&[][..], Vec::as_slice);
        let found = self
            .find_blocks(request.prompt_len, |block| {
                hashes.get(block as usize).copied()
            })
            .kv;
        let written = found.iter().take_while(|&&block| !unwritten(block)).count();
        let needs_state = self.config.saves_states() && self.config.role != Role::Decode;
        let last = hashes[..written]
            .iter()
            .rposition(|&hash| !needs_state || self.find_state(hash).is_some());
        last.map_or(0, |block| (block as u32 + 1) * self.config.block_size)
    }

    /// The longest cached prefix. A hybrid also needs the state at exactly its end.
    pub(crate) fn find_hit(&self, request: &Request) -> Hit {
        let (mut hit, size) = (
            self.find_blocks(request.known(), |block| Some(request.hash(block))),
            self.config.block_size,
        );
        if self.config.saves_states() {
            let matched = hit.kv.len() as u32;
            let saved = (0..matched)
                .rev()
                .find_map(|block| Some((block, self.find_state(request.hash(block))?)));
            hit.kv
                .truncate(saved.as_ref().map_or(0, |(block, _)| *block as usize + 1));
            hit.junction = if matched as usize > hit.kv.len() {
                matched * size
            } else {
                0
            };
            if let Some((block, states)) = saved {
                (hit.states, hit.state_hash) = (states, Some(request.hash(block)));
            }
        }
        hit.tokens = hit.kv.len() as u32 * size;
        hit
    }

    fn find_state(&self, hash: BlockHash) -> Option<Vec<BlockId>> {
        (0..self.groups() as usize)
            .map(|group| self.state_pool().find(state_key(hash, group)))
            .collect()
    }

    pub(super) fn adopt(&mut self, hit: Hit) -> Holding {
        let mut holding = Holding {
            junction: hit.junction,
            published: hit.tokens,
            ..Holding::default()
        };
        hit.kv.iter().for_each(|&id| self.kv.share(id));
        hit.states
            .iter()
            .for_each(|&id| self.state_pool_mut().share(id));
        if hit.state_hash.is_some() {
            let state = State {
                column: hit.kv.len() as u32 - 1,
                on_boundary: true,
                in_pass: false,
            };
            holding.table.push(state, hit.states.into_iter());
        }
        (holding.kv, holding.resumed_from) = (hit.kv, hit.state_hash);
        holding
    }

    /// Publishes the blocks that a completed step filled with tokens that were unknown when it was planned.
    #[inline]
    pub(crate) fn publish_processed(&mut self, request: &mut Request) {
        let processed = request.computed - request.in_flight;
        let filled = |holding: &Holding| processed >= holding.published + self.config.block_size;
        if self.config.enable_prefix_caching && request.holding.as_deref().is_some_and(filled) {
            let tokens = processed.min(request.known());
            self.with_holding(request, |memory, request, holding| {
                memory.publish_up_to(request, holding, tokens)
            });
        }
    }

    /// Publishes the full blocks among the first `tokens`, and the states worth keeping: where the same prompt, a
    /// longer one, or another branch of the junction would resume.
    pub(super) fn publish_up_to(&mut self, request: &Request, holding: &mut Holding, tokens: u32) {
        if !self.config.enable_prefix_caching {
            return;
        }
        let size = self.config.block_size;
        while holding.published + size <= tokens {
            let block = holding.published / size;
            holding.published += size;
            match request.shared_hash(block) {
                Some(hash) => self.kv.publish(holding.kv[block as usize], hash),
                None => self.kv.keep(holding.kv[block as usize]),
            }
            let Some(index) = holding.table.find(block) else {
                continue;
            };
            let (state, position) = (holding.table.states[index], holding.published);
            let wanted = position == boundary_before(&self.config, request.prompt_len())
                || position == holding.junction
                || (position == request.prompt_len() && !state.in_pass);
            if wanted && state.on_boundary {
                self.publish_state(request, holding, index);
            }
        }
    }

    /// Only the request itself can hit a block that has no hash, and only after a preemption.
    pub(super) fn publish_private(&mut self, request: &Request, holding: &Holding) {
        for (block, &id) in (0..).zip(&holding.kv) {
            if self.kv.is_private(id) {
                self.kv.publish(id, request.hash(block));
            }
        }
    }

    fn publish_state(&mut self, request: &Request, holding: &mut Holding, index: usize) {
        let hash = request.hash(holding.table.states[index].column);
        holding.table.publish(index, hash, self.state_pool_mut());
        holding.tip = Some(hash);
        self.unwritten_states.push(hash);
    }

    /// The state at the last boundary that decoding has passed, from which the next turn of a conversation resumes.
    /// Drafts step over boundaries, so with them there is none.
    pub(super) fn decode_state(&self, request: &Request, holding: &Holding) -> Option<usize> {
        let size = self.config.block_size;
        let column = ((request.computed - request.in_flight) / size).checked_sub(1)?;
        let wanted =
            self.config.num_speculative_tokens == 0 && column >= request.prompt_len() / size;
        holding
            .table
            .find(column)
            .filter(|&index| wanted && holding.table.states[index].on_boundary)
    }

    pub(super) fn publish_decode_state(&mut self, request: &Request, holding: &mut Holding) {
        if let Some(index) = self
            .decode_state(request, holding)
            .filter(|_| self.config.saves_states())
        {
            holding.table.publish(
                index,
                request.hash(holding.table.states[index].column),
                self.state_pool_mut(),
            );
            holding.tip = Some(request.hash(holding.table.states[index].column));
        }
    }

    /// Withdraws what a request published for a chunk from `start` that will not run after all.
    pub(crate) fn unpublish_from(&mut self, request: &Request, start: u32) {
        let Some(holding) = request
            .holding
            .as_deref()
            .filter(|_| !self.config.keep_unwritten_blocks)
        else {
            return;
        };
        let first = start / self.config.block_size;
        holding.kv[first as usize..]
            .iter()
            .for_each(|&id| self.kv.unpublish(id));
        for (index, _) in holding
            .table
            .states
            .iter()
            .enumerate()
            .filter(|(_, state)| state.column >= first)
        {
            holding
                .table
                .blocks(index)
                .iter()
                .for_each(|&id| self.state_pool_mut().unpublish(id));
        }
    }

    pub(super) fn end_turn(&mut self, request: &Request, holding: &Holding) {
        let junction = (holding.junction > 0)
            .then(|| request.hash(holding.junction / self.config.block_size - 1));
        junction
            .into_iter()
            .for_each(|hash| self.lineage.mark_shared(hash));
        let Some(tip) = holding
            .tip
            .filter(|&tip| Some(tip) != holding.resumed_from && Some(tip) != junction)
        else {
            return;
        };
        let obsolete = self
            .lineage
            .finish_turn(holding.resumed_from, tip)
            .and_then(|hash| self.find_state(hash));
        obsolete
            .into_iter()
            .flatten()
            .for_each(|id| self.state_pool_mut().demote(id));
        let pool = self.slots.as_ref().unwrap_or(&self.kv);
        self.lineage.prune(pool.usable().saturating_mul(2), |hash| {
            pool.find(state_key(hash, 0)).is_some()
        });
    }
}
