//! The vision tower's operations besides its products. What they read is in float32, as a product may leave it.

use super::tensor::{Buffer, View};

/// What an [`AddBias`] does with `x + bias`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AfterBias {
    /// `out` gets it.
    Store,
    /// It is added to `out`.
    Accumulate,
    /// `out` gets its GELU.
    Gelu,
    /// `out` gets the approximation of that by `tanh`.
    GeluTanh,
}

#[doc(hidden)]
impl AfterBias {
    /// With `u = x (GELU_LINEAR + GELU_CUBIC x²)`, the approximation of GELU is `x σ(u)` (Hendrycks and Gimpel, 2016).
    pub const GELU_LINEAR: f32 = 1.595_769;
    /// See [`AfterBias::GELU_LINEAR`].
    pub const GELU_CUBIC: f32 = 0.044715 * Self::GELU_LINEAR;
}

/// `x` times the normal distribution's share below `x`.
#[doc(hidden)]
pub fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + libm::erff(x / std::f32::consts::SQRT_2))
}

/// Adds a float32 `bias` to each row of `x`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the call's comment covers them")]
pub struct AddBias {
    pub x: View,
    pub bias: Buffer,
    pub then: AfterBias,
    /// In the format of activations, or in float32.
    pub out: View,
    pub rows: usize,
}

impl AddBias {
    /// The call with these fields.
    pub fn new(x: View, bias: Buffer, then: AfterBias, out: View, rows: usize) -> Self {
        Self {
            x,
            bias,
            then,
            out,
            rows,
        }
    }
}

/// `out = (x - mean(x)) / deviation(x) * weight + bias`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the call's comment covers them")]
pub struct LayerNorm {
    pub x: View,
    /// The weight and then the bias, in float32.
    pub weight_and_bias: Buffer,
    /// What is added to the variance.
    pub eps: f32,
    pub out: View,
    pub rows: usize,
}

impl LayerNorm {
    /// The call with these fields.
    pub fn new(x: View, weight_and_bias: Buffer, eps: f32, out: View, rows: usize) -> Self {
        Self {
            x,
            weight_and_bias,
            eps,
            out,
            rows,
        }
    }
}

/// Turns the pairs `(j, j + dim / 2)` of each head of `x` in place. `angles` is as wide as a head, and has each row's
/// cosines and then its sines.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the call's comment covers them")]
pub struct Rotate {
    pub x: View,
    pub angles: View,
    pub rows: usize,
}

impl Rotate {
    /// The call with these fields.
    pub fn new(x: View, angles: View, rows: usize) -> Self {
        Self { x, angles, rows }
    }
}

/// Softmax attention of every row over every row, scaled by `1 / sqrt(dim)`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the call's comment covers them")]
pub struct FullAttention {
    /// All queries, all keys and all values.
    pub qkv: View,
    /// The size of a head, which is a multiple of 4.
    pub dim: usize,
    pub out: View,
    pub rows: usize,
}

impl FullAttention {
    /// The call with these fields.
    pub fn new(qkv: View, dim: usize, out: View, rows: usize) -> Self {
        Self {
            qkv,
            dim,
            out,
            rows,
        }
    }

    /// How many there are.
    pub fn heads(&self) -> usize {
        self.out.width / self.dim
    }

    /// The queries, the keys and the values of one head.
    pub fn head(&self, head: usize) -> [View; 3] {
        [0, 1, 2].map(|part| {
            self.qkv
                .columns(part * self.out.width + head * self.dim, self.dim)
        })
    }
}
