//! Rotary angles. They are worked out on the host, so kernels need no trigonometry and know nothing of scaling.

use std::f64::consts::TAU;

use twinfer_model::{RopeScaling, Rotary};

use crate::error::{EngineError, Result};

/// A position has a time, a row and a column. For text all three are the same.
const AXES: usize = 3;
const TIME_AXIS: usize = 0;

/// Two values of a head that turn together.
struct RotatingPair {
    /// Radians per step of position.
    frequency: f32,
    axis: usize,
}

pub(crate) struct Rope {
    pairs: Vec<RotatingPair>,
}

impl Rope {
    pub(crate) fn new(rotary: &Rotary) -> Result<Self> {
        let mut pairs = Vec::new();
        for pair in 0..rotary.dims / 2 {
            pairs.push(RotatingPair {
                frequency: frequency(rotary, pair)? as f32,
                axis: axis(rotary, pair),
            });
        }
        Ok(Self { pairs })
    }

    /// For each position, the cosines and then the sines. The product is in float32, as it was in training.
    pub(crate) fn angles(&self, positions: &[[u32; AXES]]) -> Vec<f32> {
        let mut angles = Vec::with_capacity(positions.len() * 2 * self.pairs.len());
        for position in positions {
            let radians = |pair: &RotatingPair| position[pair.axis] as f32 * pair.frequency;
            angles.extend(self.pairs.iter().map(|pair| radians(pair).cos()));
            angles.extend(self.pairs.iter().map(|pair| radians(pair).sin()));
        }
        angles
    }
}

fn frequency(rotary: &Rotary, pair: usize) -> Result<f64> {
    let unscaled = rotary.theta.powf(-2.0 * pair as f64 / rotary.dims as f64);
    match &rotary.scaling {
        RopeScaling::None => Ok(unscaled),
        RopeScaling::Llama3 {
            factor,
            low,
            high,
            original_positions,
        } => {
            let turns_in_context = original_positions * unscaled / TAU;
            let kept = ((turns_in_context - low) / (high - low)).clamp(0.0, 1.0);
            Ok(unscaled * (kept + (1.0 - kept) / factor))
        }
        RopeScaling::Other(kind) => Err(EngineError::Unsupported(format!(
            "the rotary scaling `{kind}`"
        ))),
        other => Err(EngineError::Unsupported(format!(
            "the rotary scaling {other:?}"
        ))),
    }
}

/// Pairs take the axes in turn, until an axis has its section of them. Those left over turn with time.
fn axis(rotary: &Rotary, pair: usize) -> usize {
    let axis = pair % AXES;
    if pair / AXES < rotary.sections[axis] {
        axis
    } else {
        TIME_AXIS
    }
}
