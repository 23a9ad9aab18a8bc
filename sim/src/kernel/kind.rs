//! The kinds of kernel, as profiles and reports name them.

use std::fmt;

use serde::{Deserialize, Serialize};
use twinfer_model::{Dtype, Pointwise, WeightFormat};

/// The operations that one kernel model describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is named after its `Op` or `Operation`")]
pub enum Kernel {
    Gemm(WeightFormat),
    Experts(WeightFormat),
    AttentionDecode(Dtype),
    AttentionPrefill(Dtype),
    Conv,
    GdnDecode,
    GdnPrefill,
    Pointwise(Pointwise),
    AllReduce,
    AllGather,
    AllToAll,
    HostRead,
    MlaDecode(Dtype),
    MlaPrefill(Dtype),
    MlaAbsorb,
    HostExperts(WeightFormat),
}

impl Kernel {
    pub(crate) fn is_collective(self) -> bool {
        matches!(self, Self::AllReduce | Self::AllGather | Self::AllToAll)
    }

    pub(crate) fn weight_format(self) -> Option<WeightFormat> {
        match self {
            Self::Gemm(format) | Self::Experts(format) | Self::HostExperts(format) => Some(format),
            _ => None,
        }
    }

    /// Whether the kernel model of `other` can stand in for this one's: they differ at most in number format.
    pub(crate) fn resembles(self, other: Self) -> bool {
        match self {
            Self::Pointwise(_) => self == other,
            _ => std::mem::discriminant(&self) == std::mem::discriminant(&other),
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Gemm(format) => write!(f, "GEMM, {format}"),
            Self::Experts(format) => write!(f, "routed experts, {format}"),
            Self::HostExperts(format) => write!(f, "routed experts on the host, {format}"),
            Self::AttentionDecode(cache) => write!(f, "attention decode, {cache}"),
            Self::AttentionPrefill(cache) => write!(f, "attention prefill, {cache}"),
            Self::Conv => f.write_str("GDN convolution"),
            Self::GdnDecode => f.write_str("GDN decode"),
            Self::GdnPrefill => f.write_str("GDN prefill"),
            Self::Pointwise(kind) => kind.serialize(f),
            Self::AllReduce => f.write_str("all-reduce"),
            Self::AllGather => f.write_str("all-gather"),
            Self::AllToAll => f.write_str("all-to-all"),
            Self::HostRead => f.write_str("reading host memory"),
            Self::MlaDecode(cache) => write!(f, "MLA decode, {cache}"),
            Self::MlaPrefill(cache) => write!(f, "MLA prefill, {cache}"),
            Self::MlaAbsorb => f.write_str("MLA absorption"),
        }
    }
}
