//! The real engine. A [`Runner`] holds one rank's share of a model on a backend and runs steps. A [`Worker`] has a
//! thread for each of its ranks, and an [`Engine`] feeds its workers the batches of a cluster's schedulers.
//!
//! An engine is one kind of [`Twin`], and [`play`] is the loop that passes requests to a twin and tokens back.
//!
//! A step passes through these files:
//!
//! | File | Thread | Job |
//! |---|---|---|
//! | `engine.rs` | The caller's | Asks a scheduler for a batch, and later reports the outcome |
//! | `scheduler_output.rs`, `rank_threads.rs` | Both | Carry the batch to each rank, and the tokens back |
//! | `rank.rs`, `request_state.rs` | A rank's | Fill in the token ids, and sample |
//! | `runner.rs`, `forward.rs` | A rank's | Write the input, and run the model's calls or replay their graph |
//! | `logit_exchange.rs` | A rank's | Finds the best token among the logits of all ranks |
//! | `logit_processor.rs`, `sampling.rs` | A rank's | Apply a request's biases, penalties and grammar, and draw a token |
//! | `logprobs.rs`, `prompt_logprobs.rs` | A rank's | Give the log probabilities of tokens, where they are wanted |
//! | `non_finite.rs` | A rank's | Says how NaN among the logits is found, which fails the request |
//! | `drafter.rs` | A rank's | Proposes the drafts that the next step verifies |
//!
//! Caches move through these:
//!
//! | Move | On the caller's thread | On a rank's |
//! |---|---|---|
//! | From a prefill to a decode worker, head by head | `open_transfers.rs` | `transfer.rs` |
//! | The same between two processes, where the server moves the bytes | `peer_transfers.rs`, `pool_layout.rs` | `transfer.rs` |
//! | To and from the host tier, or in a migration, page by page | `open_copies.rs` | `rank_copies.rs`, `pages.rs` |

mod activations;
mod calibrate;
mod collective;
mod drafter;
mod engine;
mod error;
mod forward;
mod grammar;
mod hashing;
mod host_experts;
mod loader;
mod logit_exchange;
mod logit_processor;
mod logprobs;
mod non_finite;
mod open_copies;
mod open_transfers;
mod pages;
mod peer_transfers;
mod piecewise;
mod plain_tensors;
mod play;
mod pool;
mod pool_layout;
mod prompt_logprobs;
mod rank;
mod rank_copies;
mod rank_threads;
mod request;
mod request_state;
mod rope;
mod runner;
mod sampling;
mod scheduler_output;
mod synthetic;
mod transcript;
mod transfer;
mod twin;
mod vision;
mod warm_up;
mod weights;
mod worker;

pub use calibrate::Calibration;
pub use collective::connect;
pub use engine::Engine;
pub use error::EngineError;
pub use grammar::{Grammar, GrammarError};
pub use loader::WeightSource;
pub use logprobs::{Logprobs, TokenLogprob};
pub use non_finite::is_model_failure;
pub use play::{RequestSource, play, play_arrivals};
pub use request::{Picture, Submission, Token};
pub use runner::{GraphReport, Runner};
pub use sampling::Sampling;
pub use transcript::Transcript;
pub use twin::{Twin, Waker};
pub use weights::check_supported;
pub use worker::Worker;

// For `twinfer-server` alone, and promised to nobody.
#[doc(hidden)]
pub use {
    pool_layout::{MemorySpan, PoolLayout, ReadPiece},
    transfer::CacheLocation,
};

/// Where weights come from.
#[deprecated(note = "use `WeightSource`")]
pub type Source<'a> = WeightSource<'a>;
