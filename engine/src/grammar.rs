//! What holds an answer to a form, such as a JSON schema.

use std::error::Error;
use std::fmt::Debug;
use std::panic::RefUnwindSafe;

/// Why a [`Grammar`] cannot go on. It fails that one request.
pub type GrammarError = Box<dyn Error + Send + Sync>;

/// Says which tokens may follow those that it has accepted.
///
/// Each rank has a fork of its own, so all forks must decide alike. A fork accepts only tokens that are final, and is
/// asked for the next mask after that, so it never has to take a rejected draft back.
pub trait Grammar: Debug + Send + Sync + RefUnwindSafe {
    /// A copy in the same state, which shares nothing that changes.
    fn fork(&self) -> Box<dyn Grammar>;

    /// Sets the logit of each token that may not come next to minus infinity.
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), GrammarError>;

    /// Moves past a token that the latest mask allowed.
    fn accept(&mut self, token: u32) -> Result<(), GrammarError>;

    /// Whether nothing may follow, which ends the request as a stop token does.
    fn is_complete(&self) -> bool;
}

impl Clone for Box<dyn Grammar> {
    fn clone(&self) -> Self {
        self.fork()
    }
}
