//! A policy of your own, in a program that has every `twinfer` command:
//!
//! ```sh
//! cargo run --release --example aging -- simulate --set engine.policy=aging --set policy.nanos_per_token=100000
//! ```

use std::process::ExitCode;

use serde::Deserialize;
use twinfer::{Nanos, Policy, Rank, Request};

/// Short prompts first, but a long one is overtaken only for so long.
#[derive(Deserialize)]
struct Aging {
    nanos_per_token: u64,
}

impl Policy for Aging {
    fn rank(&self, request: &Request) -> Rank {
        Rank::from(request.arrival() + Nanos(self.nanos_per_token) * request.prompt_len())
    }
}

fn main() -> ExitCode {
    twinfer::App::new().policy::<Aging>("aging").run()
}
