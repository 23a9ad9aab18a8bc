//! Rotary angles. They are worked out on the host, so kernels need no trigonometry and know nothing of scaling.

use std::f64::consts::TAU;

use twinfer_model::{RopeScaling, Rotary};

use crate::{EngineError, Result};

pub(crate) struct Rope {
    /// Each pair's frequency, and whether it turns with time, rows or columns.
    pairs: Vec<(f32, usize)>,
}

impl Rope {
    pub(crate) fn new(rotary: &Rotary) -> Result<Self> {
        let frequency = |pair: usize| {
            let plain = rotary.theta.powf(-2.0 * pair as f64 / rotary.dims as f64);
            match &rotary.scaling {
                RopeScaling::None => Ok(plain as f32),
                RopeScaling::Llama3 {
                    factor,
                    low,
                    high,
                    original_positions,
                } => {
                    let kept =
                        ((original_positions * plain / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    Ok((plain * (kept + (1.0 - kept) / factor)) as f32)
                }
                other => Err(EngineError::Unsupported(format!(
                    "the rotary scaling {other:?}"
                ))),
            }
        };
        let axis = |pair: usize| {
            if pair < 3 * rotary.sections[pair % 3] {
                pair % 3
            } else {
                0
            }
        };
        Ok(Self {
            pairs: (0..rotary.dims / 2)
                .map(|pair| Ok((frequency(pair)?, axis(pair))))
                .collect::<Result<_>>()?,
        })
    }

    /// For each position, the cosines and then the sines. The product is in float32, as it was in training.
    pub(crate) fn angles(&self, positions: &[[u32; 3]]) -> Vec<f32> {
        let mut angles = Vec::new();
        for position in positions {
            for function in [f32::cos, f32::sin] {
                angles.extend(
                    self.pairs
                        .iter()
                        .map(|&(frequency, axis)| function(position[axis] as f32 * frequency)),
                );
            }
        }
        angles
    }
}
