//! Keyed hashes of what clients send.
//!
//! The prefix cache and the encoder cache take equal hashes for equal content. A client that could compute a hash
//! could craft a collision, and so read from another client's prompt or plant a false cache entry for it. Every hash
//! is therefore std's SipHash under a key that is drawn once for each process.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::sync::LazyLock;

use twinfer_scheduler::{BlockHash, Config};

static SECRET_KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// Goes before a picture's hash. No token has this value, so no run of tokens can pass for a picture.
const PICTURE_MARK: u64 = u64::MAX;
/// The same for a salt.
const SALT_MARK: u64 = u64::MAX - 1;

pub(crate) fn keyed_hash(content: impl Hash) -> BlockHash {
    BlockHash(SECRET_KEY.hash_one(content))
}

/// Where in a sequence the blocks' hashes are taken. Each is that of the whole sequence up to there.
#[derive(Clone, Copy)]
pub(crate) struct HashSpacing {
    pub(crate) block_size: u32,
    /// See [`Config::hash_lookahead`].
    pub(crate) lookahead: u32,
}

impl HashSpacing {
    pub(crate) fn of(config: &Config) -> Self {
        Self {
            block_size: config.block_size,
            lookahead: config.hash_lookahead(),
        }
    }

    pub(crate) fn has_hash_after(self, num_tokens: usize) -> bool {
        let block_end = num_tokens.saturating_sub(self.lookahead as usize);
        block_end > 0 && block_end.is_multiple_of(self.block_size as usize)
    }
}

/// Hashes a sequence as it grows.
#[derive(Clone)]
pub(crate) struct PrefixHasher(DefaultHasher);

impl PrefixHasher {
    pub(crate) fn new() -> Self {
        Self(SECRET_KEY.build_hasher())
    }

    pub(crate) fn push_token(&mut self, token: u32) {
        self.0.write_u64(token.into());
    }

    pub(crate) fn push_picture(&mut self, hash: BlockHash) {
        self.0.write_u64(PICTURE_MARK);
        self.0.write_u64(hash.0);
    }

    /// Sets the sequence apart from all that have another salt, or none.
    pub(crate) fn push_salt(&mut self, salt: impl Hash) {
        self.0.write_u64(SALT_MARK);
        self.0.write_u64(keyed_hash(salt).0);
    }

    /// The hash of everything so far.
    pub(crate) fn hash(&self) -> BlockHash {
        BlockHash(self.0.finish())
    }
}
