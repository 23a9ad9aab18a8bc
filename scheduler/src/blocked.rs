//! The answer of a checked move that cannot be made.

/// Why a move was not made. Nothing has changed for the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Blocked {
    /// The request is unknown, or the move does not apply to it now: it is in this step already,
    /// say, or its output is still in flight.
    NotEligible,
    /// The token budget, `max_num_batched_tokens`, leaves the request no chunk.
    Budget,
    /// No running slot is free: `max_num_seqs` requests are running.
    #[doc(alias = "max_num_seqs")]
    Seats,
    /// Too few KV cache blocks are free: on the GPU, or for a swap on the host.
    Memory,
    /// The request must wait for a copy to or from a lower tier. vLLM lets others overtake it.
    Copying,
}
