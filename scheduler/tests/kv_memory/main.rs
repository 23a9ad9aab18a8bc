//! What the caches keep: the lower tiers, eviction policies, swaps and migrations.

mod driver;
mod eviction;
mod migration;
mod swapping;
mod tiers;
