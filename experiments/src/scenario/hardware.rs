//! The `[hardware]` table.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use twinfer_scheduler::Nanos;
use twinfer_sim::{Device, Links, Profile};

use super::anchor;
use crate::input::{SETTINGS_MIB, choices, read_text};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Hardware {
    #[serde(default = "h100")]
    gpu: String,
    linked_gpus: Option<u32>,
    link_gb_per_s: Option<f64>,
    network_gb_per_s: Option<f64>,
    pcie_gb_per_s: Option<f64>,
    transfer_gb_per_s: Option<f64>,
    transfer_latency_ms: Option<f64>,
}

fn h100() -> String {
    "h100".into()
}

/// A built-in GPU, or a profile's file or folder.
pub(crate) fn load_profile(gpu: &str) -> Result<Profile> {
    let path = Path::new(gpu);
    match Profile::built_in(gpu) {
        Some(profile) if !path.is_file() => Ok(profile),
        _ if path.exists() => {
            let file = if path.is_dir() {
                path.join("profile.toml")
            } else {
                path.into()
            };
            Profile::from_toml(&read_text(&file, SETTINGS_MIB)?)
                .with_context(|| file.display().to_string())
        }
        _ => bail!(
            "hardware.gpu: `{gpu}` is neither a file nor a built-in GPU; {}",
            choices(gpu, Profile::built_in_names())
        ),
    }
}

impl Hardware {
    pub(super) fn load(&mut self) -> Result<Profile> {
        let mut profile = load_profile(&self.gpu)?;
        if Path::new(&self.gpu).is_file() || Profile::built_in(&self.gpu).is_none() {
            anchor(&mut self.gpu)?;
        }
        let device = &mut profile.device;
        device.linked_gpus = self.linked_gpus.unwrap_or(device.linked_gpus);
        device.link_gb_per_s = self.link_gb_per_s.unwrap_or(device.link_gb_per_s);
        device.network_gb_per_s = self.network_gb_per_s.unwrap_or(device.network_gb_per_s);
        device.pcie_gb_per_s = self.pcie_gb_per_s.unwrap_or(device.pcie_gb_per_s);
        profile.validate().context("[hardware]")?;
        ensure!(
            self.transfer_gb_per_s.is_none_or(|rate| rate >= 1e-6),
            "hardware.transfer_gb_per_s must be above 0"
        );
        ensure!(
            self.transfer_latency_ms
                .is_none_or(|ms| (0.0..=1e6).contains(&ms)),
            "hardware.transfer_latency_ms must be from 0 to a million"
        );
        Ok(profile)
    }

    /// Caches cross the fast link if it joins all the `gpus`, and else the network.
    pub(super) fn links(&self, device: &Device, gpus: u32) -> Links {
        let usual = if gpus <= device.linked_gpus {
            device.link_gb_per_s
        } else {
            device.network_gb_per_s
        };
        let latency = self
            .transfer_latency_ms
            .map_or(device.transfer_micros, |ms| 1e3 * ms);
        Links::new(
            self.transfer_gb_per_s.unwrap_or(usual),
            Nanos::from_micros(latency),
        )
    }
}
