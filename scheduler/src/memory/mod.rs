//! Which blocks each request holds. Allocation is all or nothing.

mod holding;
mod lineage;
mod pool;
mod prefix;
mod states;

pub(crate) use holding::Holding;
use lineage::Lineage;
use pool::Pool;
pub(crate) use prefix::Hit;
use states::State;

use crate::chunk::{boundary_before, saves_in_pass};
use crate::{BlockHash, Chunk, Config, Request, StateLayout};

/// Blocks that a move would take from the free ones.
#[derive(Clone, Copy)]
struct Need {
    kv: u32,
    state: u32,
}

pub(crate) struct Memory {
    config: Config,
    kv: Pool,
    /// The pool of states, where they have one of their own.
    slots: Option<Pool>,
    /// States published in the step being planned. They exist only once it has run.
    unwritten_states: Vec<BlockHash>,
    lineage: Lineage,
}

impl Memory {
    pub(crate) fn new(config: &Config) -> Self {
        let slots = if let StateLayout::Separate { slots } = config.state {
            Some(Pool::new(slots))
        } else {
            None
        };
        let kv = Pool::new(config.num_blocks);
        Self {
            config: config.clone(),
            kv,
            slots,
            unwritten_states: Vec::new(),
            lineage: Lineage::default(),
        }
    }

    pub(crate) fn free_blocks(&self) -> u32 {
        self.kv.free()
    }

    pub(crate) fn begin_step(&mut self) {
        self.unwritten_states.clear();
    }

    /// Whether an empty pool has room for a prompt.
    pub(crate) fn could_hold(&self, prompt_len: u32) -> bool {
        let need = Need {
            kv: self.kv_blocks_for(prompt_len),
            state: self.groups() + self.draft_blocks(),
        };
        self.covers(need, Pool::usable)
    }

    /// Gives a waiting request its hit and the blocks of its first chunk, if `spare` blocks then remain. Returns
    /// the number of states added.
    pub(crate) fn admit(
        &mut self,
        request: &mut Request,
        hit: Hit,
        chunk: Chunk,
        spare: u32,
    ) -> Option<u8> {
        if hit
            .state_hash
            .is_some_and(|hash| self.unwritten_states.contains(&hash))
        {
            return None;
        }
        let (revived_kv, revived_states) = (
            self.kv.count_free(&hit.kv),
            self.state_pool().count_free(&hit.states),
        );
        let fits = |end: u32, kv_blocks: u32| {
            let states = u32::from(self.new_states(request, None, chunk.start, end));
            let kv = (kv_blocks - hit.kv.len() as u32 + revived_kv).saturating_add(spare);
            self.covers(
                Need {
                    kv,
                    state: states * self.groups() + self.draft_blocks() + revived_states,
                },
                Pool::free,
            )
        };
        let (end, known) = (chunk.start + chunk.tokens, request.known());
        let whole_fits = !self.config.scheduler_reserve_full_isl
            || fits(known, known.div_ceil(self.config.block_size));
        if !(whole_fits && fits(end, self.kv_blocks_for(end))) {
            return None;
        }
        let mut holding = self.adopt(hit);
        holding.drafts = (0..self.draft_blocks())
            .map(|_| self.state_pool_mut().take())
            .collect();
        let new_states = self.new_states(request, None, chunk.start, end);
        self.allocate(request, &mut holding, chunk, new_states);
        request.holding = Some(Box::new(holding));
        Some(new_states)
    }

    /// Gives a waiting request room for a transferred prompt and for its first step, if `spare` blocks then remain.
    /// Returns the tokens that the prefix cache had; the state comes with the transfer, so they need none.
    pub(crate) fn reserve(&mut self, request: &mut Request, spare: u32) -> Option<u32> {
        let end = (request.prompt_len() + self.config.num_speculative_tokens)
            .min(self.config.max_model_len);
        let (hit, blocks) = (
            self.find_blocks(request.known(), |block| Some(request.hash(block))),
            self.kv_blocks_for(end),
        );
        let kv = (blocks - hit.kv.len() as u32 + self.kv.count_free(&hit.kv)).saturating_add(spare);
        if !self.covers(
            Need {
                kv,
                state: self.groups() + self.draft_blocks(),
            },
            Pool::free,
        ) {
            return None;
        }
        let mut holding = self.adopt(hit);
        holding.kv.resize_with(blocks as usize, || self.kv.take());
        holding.drafts = (0..self.draft_blocks())
            .map(|_| self.state_pool_mut().take())
            .collect();
        if self.groups() > 0 {
            let state = State {
                column: (end - 1) / self.config.block_size,
                on_boundary: false,
                in_pass: false,
            };
            holding.table.push(
                state,
                (0..self.groups()).map(|_| self.state_pool_mut().take()),
            );
        }
        Some(request.holding.insert(Box::new(holding)).published)
    }

    /// Gives a running request the blocks of its next chunk. Returns the number of states added.
    #[inline(always)]
    pub(crate) fn grow(&mut self, request: &mut Request, chunk: Chunk) -> Option<u8> {
        if chunk.start + chunk.tokens < request.holding.as_ref()?.quiet_until {
            return Some(0);
        }
        self.with_holding(request, |memory, request, holding| {
            memory.grow_across_blocks(request, holding, chunk)
        })?
    }

    /// Takes everything from a request. `finished` says that it ran to its end.
    pub(crate) fn release(&mut self, request: &mut Request, finished: bool) {
        let Some(mut holding) = request.holding.take() else {
            return;
        };
        self.publish_decode_state(request, &mut holding);
        if finished {
            self.end_turn(request, &holding);
        } else {
            self.publish_private(request, &holding);
        }
        holding
            .table
            .release_before(u32::MAX, self.state_pool_mut());
        holding
            .drafts
            .iter()
            .for_each(|&id| self.state_pool_mut().release(id));
        // The GDN groups come first in vLLM's order, so a request's states are evicted before its attention blocks.
        holding.kv.iter().rev().for_each(|&id| self.kv.release(id));
    }

    /// Checks the pools against what the requests hold.
    pub(crate) fn audit<'a>(
        &self,
        requests: impl Iterator<Item = &'a Request> + Clone,
    ) -> Result<(), String> {
        let holdings = requests.filter_map(|request| request.holding.as_deref());
        let kv = holdings.clone().flat_map(|holding| &holding.kv).copied();
        let states = holdings
            .flat_map(|holding| holding.table.all_blocks().iter().chain(&holding.drafts))
            .copied();
        match &self.slots {
            Some(slots) => self.kv.audit(kv).and(slots.audit(states)),
            None => self.kv.audit(kv.chain(states)),
        }
    }

    fn with_holding<T>(
        &mut self,
        request: &mut Request,
        work: impl FnOnce(&mut Self, &Request, &mut Holding) -> T,
    ) -> Option<T> {
        let mut holding = request.holding.take()?;
        let result = work(self, request, &mut holding);
        request.holding = Some(holding);
        Some(result)
    }

    #[inline(never)]
    fn grow_across_blocks(
        &mut self,
        request: &Request,
        holding: &mut Holding,
        chunk: Chunk,
    ) -> Option<u8> {
        let end = chunk.start + chunk.tokens;
        if self.config.saves_states() {
            let processed = request.computed - request.in_flight;
            let oldest_needed = match self.decode_state(request, holding) {
                Some(index) => holding.table.states[index].column,
                None => processed.saturating_sub(1) / self.config.block_size,
            };
            holding
                .table
                .release_before(oldest_needed, self.state_pool_mut());
        }
        let new_states = self.new_states(request, holding.table.states.last(), chunk.start, end);
        let kv = self
            .kv_blocks_for(end)
            .saturating_sub(holding.kv.len() as u32);
        if !self.covers(
            Need {
                kv,
                state: u32::from(new_states) * self.groups(),
            },
            Pool::free,
        ) {
            return None;
        }
        self.allocate(request, holding, chunk, new_states);
        Some(new_states)
    }

    /// States that a chunk adds: with prefix caching the state moves on when the chunk ends in a new block, and a
    /// second one may be saved on the way.
    fn new_states(&self, request: &Request, live: Option<&State>, start: u32, end: u32) -> u8 {
        let config = &self.config;
        if !config.saves_states() {
            return u8::from(live.is_none() && self.groups() > 0);
        }
        if live.is_some_and(|state| (end - 1) / config.block_size <= state.column) {
            return 0;
        }
        let snapshot = !request.decoding
            && saves_in_pass(config, request, start, end, boundary_before(config, end));
        1 + u8::from(snapshot)
    }

    fn allocate(&mut self, request: &Request, holding: &mut Holding, chunk: Chunk, new_states: u8) {
        let (size, end) = (self.config.block_size, chunk.start + chunk.tokens);
        for _ in holding.kv.len() as u32..self.kv_blocks_for(end) {
            holding.kv.push(self.kv.take());
        }
        if let Some(live) = holding.table.states.last_mut() {
            let position = if new_states > 0 { chunk.start } else { end };
            live.on_boundary = position == (live.column + 1) * size;
        }
        for behind in (0..u32::from(new_states)).rev() {
            let in_pass = behind > 0;
            let state = State {
                column: (end - 1) / size - behind,
                on_boundary: in_pass || end % size == 0,
                in_pass,
            };
            holding.table.push(
                state,
                (0..self.groups()).map(|_| self.state_pool_mut().take()),
            );
        }
        self.publish_up_to(request, holding, end.min(request.known()));

        let processed = chunk.start - request.in_flight;
        let inside_one_block = !processed.is_multiple_of(size) && processed / size == end / size;
        let next_boundary = (end / size + 1) * size;
        let quiet_until = next_boundary.saturating_sub(self.config.num_speculative_tokens);
        holding.quiet_until = if inside_one_block { quiet_until } else { 0 };
    }

    /// Attention blocks for `tokens`, and for the positions that the drafter writes after them.
    fn kv_blocks_for(&self, tokens: u32) -> u32 {
        (tokens + self.config.num_speculative_tokens)
            .min(self.config.max_model_len)
            .div_ceil(self.config.block_size)
    }

    fn groups(&self) -> u32 {
        self.config.state.groups()
    }

    fn draft_blocks(&self) -> u32 {
        self.groups() * self.config.num_speculative_tokens
    }

    fn covers(&self, need: Need, room: fn(&Pool) -> u32) -> bool {
        match &self.slots {
            Some(slots) => need.kv <= room(&self.kv) && need.state <= room(slots),
            None => need.kv.saturating_add(need.state) <= room(&self.kv),
        }
    }

    fn state_pool(&self) -> &Pool {
        self.slots.as_ref().unwrap_or(&self.kv)
    }

    fn state_pool_mut(&mut self) -> &mut Pool {
        self.slots.as_mut().unwrap_or(&mut self.kv)
    }
}
