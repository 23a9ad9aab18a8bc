//! The KV cache manager: which blocks each request holds, and which of them others can reuse.
//!
//! Each file uses only those above it.
//!
//! | File | Job |
//! |---|---|
//! | `scored_blocks` | The order of eviction under a policy other than LRU |
//! | `watched_prefix` | The cached prefix of a request that waits for memory |
//! | `block_pool` | Reference counts, the free queue, and the map from hashes to blocks |
//! | `pools` | The attention pool and the state pool, which may be one |
//! | `conversations` | Which cached states a later turn has superseded |
//! | `manager` | [`KvCacheManager`] itself, and how many blocks a request needs |
//! | `windows` | What sliding-window layers hold, find and leave in the prefix cache |
//! | `lookup` | What a request finds in the prefix cache |
//! | `caching` | What a request leaves in the prefix cache |
//! | `free` | Freeing a request's blocks |
//! | `allocate` | Giving a request its blocks |
//! | `steady` | The blocks of requests that are skipped over |
//! | `restore` | The blocks of a cache that is copied to the GPU |
//! | `offers` | The blocks that a host tier may store |

mod allocate;
mod block_pool;
mod caching;
mod conversations;
mod free;
mod lookup;
mod manager;
mod offers;
mod pools;
mod restore;
mod scored_blocks;
mod steady;
mod watched_prefix;
mod windows;

pub(crate) use lookup::CacheHit;
pub(crate) use manager::{CachedStateBlock, KvCacheManager, Misfit};
pub(crate) use pools::{BlockCount, GpuBlock};
pub(crate) use restore::Headroom;
