//! The kernels. Those outside [`tensor_cores`] compute in float32. They assume no more of a plane than that it has at least
//! eight units, and need at most 32 KiB of shared memory at the sizes that they are launched with.
#![allow(
    clippy::too_many_arguments,
    clippy::collapsible_if,
    clippy::manual_div_ceil,
    clippy::manual_is_multiple_of,
    reason = "CubeCL's subset of Rust"
)]
#![allow(unreachable_pub, reason = "CubeCL's macros make public items")]

pub(crate) mod attention;
pub(crate) mod blocks;
pub(crate) mod common;
pub(crate) mod gdn;
pub(crate) mod gdn_conv;
pub(crate) mod gdn_decode;
pub(crate) mod gdn_prefill;
pub(crate) mod gdn_segments;
pub(crate) mod gemm;
pub(crate) mod kv_cache;
pub(crate) mod packing;
pub(crate) mod pointwise;
pub(crate) mod queries;
pub(crate) mod routing;
pub(crate) mod rows;
pub(crate) mod tensor_cores;
pub(crate) mod tiles;
pub(crate) mod tower;
