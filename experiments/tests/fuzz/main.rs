//! Damaged files and settings, fed to every reader. A reader must refuse its input with an error that names the place,
//! or else give something that can be planned and simulated. It must not panic, hang or take much memory.
//!
//! `PROPTEST_CASES` and `PROPTEST_RNG_SEED` give a longer run, or another.

mod damage;
mod harness;
mod imports;
mod measured;
mod models;
mod profiles;
mod recordings;
mod scenarios;
mod traces;

use std::alloc::System;

/// No input here is over 100 kB. An allocation past this aborts the tests, which leaves each reader's last input in
/// `target/tmp/fuzz`.
const MAX_HEAP_BYTES: usize = 1 << 30;

#[global_allocator]
static HEAP: cap::Cap<System> = cap::Cap::new(System, MAX_HEAP_BYTES);
