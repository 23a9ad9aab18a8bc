//! `price_per_gpu_hour`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use twinfer_sim::Profile;

use crate::error::{Error, Result, require};

const KEY: &str = "hardware.price_per_gpu_hour";
const VALID_PRICES: Range<f64> = 1e-9..1e12;

/// In any currency.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "expected a number, or a table such as { h100 = 2.5, h200 = 3.5 }"
)]
pub(super) enum Price {
    OfAny(f64),
    ByGpu(BTreeMap<String, f64>),
}

impl Price {
    /// That of the GPU which `hardware.gpu` names as `gpu`. A profile has that of its own path, or else that of the
    /// built-in GPU whose `device` name it has.
    pub(super) fn of(&self, gpu: &str, device: &str) -> Result<f64> {
        let price = match self {
            Self::OfAny(price) => *price,
            Self::ByGpu(prices) => {
                let is_own = |(name, _): &(&String, &f64)| Path::new(gpu).ends_with(name);
                let is_of_device = |(name, _): &(&String, &f64)| {
                    Profile::built_in(name).is_some_and(|profile| profile.device.name == device)
                };
                let found = prices
                    .iter()
                    .find(is_own)
                    .or_else(|| prices.iter().find(is_of_device));
                let missing =
                    || Error::setting(KEY, format!("{KEY} has no price for `{gpu}`; add one"));
                *found.ok_or_else(missing)?.1
            }
        };
        require(VALID_PRICES.contains(&price), KEY, "must be above 0")?;
        Ok(price)
    }
}
