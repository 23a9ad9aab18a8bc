//! YaRN's parameters, with the defaults of `_compute_yarn_parameters` in transformers.

use super::keys::Keys;
use crate::{ModelError, Yarn};

const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";
const DEFAULT_BETA_FAST: f64 = 32.0;
const DEFAULT_BETA_SLOW: f64 = 1.0;
/// How the attention factor grows with the logarithm of the stretch.
const SHARPENING_SLOPE: f64 = 0.1;

/// `keys` are the config's own, and `rope` its rotary ones.
pub(super) fn yarn(keys: &Keys, rope: &Keys) -> Result<Yarn, ModelError> {
    let positions: f64 = keys.need("max_position_embeddings")?;
    let original_positions = match keys.get(ORIGINAL_POSITIONS)? {
        Some(beside_the_table) => beside_the_table,
        None => rope.get_or(ORIGINAL_POSITIONS, positions)?,
    };
    let factor = rope.get_or("factor", positions / original_positions)?;
    Ok(Yarn {
        factor,
        original_positions,
        beta_fast: unless_zero(rope, "beta_fast")?.unwrap_or(DEFAULT_BETA_FAST),
        beta_slow: unless_zero(rope, "beta_slow")?.unwrap_or(DEFAULT_BETA_SLOW),
        truncate: rope.get_or("truncate", true)?,
        attention_factor: attention_factor(rope, factor)?,
    })
}

fn attention_factor(rope: &Keys, factor: f64) -> Result<f64, ModelError> {
    if let Some(stated) = rope.get("attention_factor")? {
        return Ok(stated);
    }
    let sharpening = |mscale: f64| 1.0 + SHARPENING_SLOPE * mscale * factor.max(1.0).ln();
    let of_rotating_values = unless_zero(rope, "mscale")?;
    let of_all_values = unless_zero(rope, "mscale_all_dim")?;
    Ok(match (of_rotating_values, of_all_values) {
        (Some(rotating), Some(all)) => sharpening(rotating) / sharpening(all),
        _ => sharpening(1.0),
    })
}

/// Python takes a zero for a key that is left out.
fn unless_zero(rope: &Keys, key: &str) -> Result<Option<f64>, ModelError> {
    Ok(rope.get(key)?.filter(|&value| value != 0.0))
}
