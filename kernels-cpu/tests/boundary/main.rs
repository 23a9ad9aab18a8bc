//! Whatever safe code passes to a CPU backend, the answer is a result or an error that says what is wrong.

mod mutated;
mod refused;
mod step;
