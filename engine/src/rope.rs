//! Rotary angles. They are worked out on the host, so kernels need no trigonometry and know nothing of scaling.

use std::f64::consts::TAU;

use twinfer_model::{RopeScaling, Rotary, Yarn};

use crate::error::{EngineError, Result};

/// A position has a time, a row and a column. For text all three are the same.
const AXES: usize = 3;
const TIME_AXIS: usize = 0;
/// In pairs: what transformers gives a blend that would begin where it ends.
const NARROWEST_BLEND: f64 = 0.001;

/// Two values of a head that turn together.
struct RotatingPair {
    /// Radians per step of position.
    frequency: f32,
    axis: usize,
}

pub(crate) struct Rope {
    pairs: Vec<RotatingPair>,
    /// Multiplies every cosine and sine, and so the rotating values of queries and keys.
    amplitude: f32,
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
        let amplitude = match rotary.scaling {
            RopeScaling::Yarn(yarn) => yarn.attention_factor as f32,
            _ => 1.0,
        };
        if !amplitude.is_finite() || pairs.iter().any(|pair| !pair.frequency.is_finite()) {
            return Err(EngineError::Unsupported(
                "rotary angles that are not finite; check rope_theta and the scaling's factor in config.json".into(),
            ));
        }
        Ok(Self { pairs, amplitude })
    }

    /// For each position, the cosines and then the sines. The product is in float32, as it was in training.
    pub(crate) fn angles(&self, positions: &[[u32; AXES]]) -> Vec<f32> {
        let mut angles = Vec::with_capacity(positions.len() * 2 * self.pairs.len());
        for position in positions {
            let radians = |pair: &RotatingPair| position[pair.axis] as f32 * pair.frequency;
            angles.extend(self.pairs.iter().map(|pair| radians(pair).cos()));
            angles.extend(self.pairs.iter().map(|pair| radians(pair).sin()));
        }
        for value in &mut angles {
            *value *= self.amplitude;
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
        RopeScaling::Yarn(yarn) => {
            let stretched = stretched_share(rotary, yarn, pair);
            Ok(unscaled * (1.0 - stretched + stretched / yarn.factor))
        }
        RopeScaling::Divisors(divisors) => Ok(unscaled / f64::from(divisors[pair])),
        RopeScaling::Other(kind) => Err(EngineError::Unsupported(format!(
            "the rotary scaling `{kind}`"
        ))),
        other => Err(EngineError::Unsupported(format!(
            "the rotary scaling {other:?}"
        ))),
    }
}

/// 0 for YaRN's fast pairs and 1 for its slow ones. Between them it is linear in the pair's number, and not in its
/// turns as in the paper, since that is how transformers has it and the models were trained.
fn stretched_share(rotary: &Rotary, yarn: &Yarn, pair: usize) -> f64 {
    let dims = rotary.dims as f64;
    let pair_with_turns = |turns: f64| {
        let positions_per_radian = yarn.original_positions / (turns * TAU);
        dims / 2.0 * positions_per_radian.ln() / rotary.theta.ln()
    };
    let mut first = pair_with_turns(yarn.beta_fast);
    let mut last = pair_with_turns(yarn.beta_slow);
    if yarn.truncate {
        first = first.floor();
        last = last.ceil();
    }
    let first = first.max(0.0);
    // The bound is the last value, not the last pair, so the blend may end beyond the pairs.
    let last = last.min(dims - 1.0);
    let width = if first == last {
        NARROWEST_BLEND
    } else {
        last - first
    };
    ((pair as f64 - first) / width).clamp(0.0, 1.0)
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
