//! An eviction policy and a choice of whom to swap, in a program that has every `twinfer` command:
//!
//! ```sh
//! cargo run --release --example kv_memory -- simulate --set engine.eviction=heads-first --set eviction.tokens=2000
//! ```

use std::process::ExitCode;

use serde::Deserialize;
use twinfer::{CachedBlock, Eviction, Policy, PreemptionMode, Request, StateCandidate, Step};

/// Keeps the start of every prompt, where system prompts are, ahead of the rest.
#[derive(Deserialize)]
struct HeadsFirst {
    tokens: u32,
}

impl Eviction for HeadsFirst {
    fn score(&mut self, block: &CachedBlock) -> f64 {
        if block.end <= self.tokens { 1.0 } else { 0.0 }
    }

    fn keeps_state(&mut self, state: &StateCandidate) -> bool {
        state.is_kept_by_default || state.position <= self.tokens
    }
}

/// Swaps only the victims that would take long to compute again.
#[derive(Deserialize)]
struct SwapLong {
    min_tokens: u32,
}

impl Policy for SwapLong {
    fn preemption_mode(&self, victim: &Request, _: &Step) -> PreemptionMode {
        if victim.computed() >= self.min_tokens {
            PreemptionMode::Swap
        } else {
            PreemptionMode::Recompute
        }
    }
}

fn main() -> ExitCode {
    twinfer::App::new()
        .eviction::<HeadsFirst>("heads-first")
        .policy::<SwapLong>("swap-long")
        .run()
}
