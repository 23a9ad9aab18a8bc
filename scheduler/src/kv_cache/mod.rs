//! The KV cache manager: which blocks each request holds, and which of them others can reuse.
//!
//! Each file uses only those above it.
//!
//! | File | Job |
//! |---|---|
//! | `block_pool` | Reference counts, the free queue, and the map from hashes to blocks |
//! | `pools` | The attention pool and the state pool, which may be one |
//! | `conversations` | Which cached states a later turn has superseded |
//! | `manager` | [`KvCacheManager`] itself, and how many blocks a request needs |
//! | `windows` | What sliding-window layers hold, find and leave in the prefix cache |
//! | `lookup` | What a request finds in the prefix cache |
//! | `caching` | What a request leaves in the prefix cache |
//! | `allocate` | Giving a request its blocks, and freeing them |

mod allocate;
mod block_pool;
mod caching;
mod conversations;
mod lookup;
mod manager;
mod pools;
mod windows;

pub(crate) use manager::KvCacheManager;
