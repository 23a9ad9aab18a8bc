//! The `[hardware]` table.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use toml::Table;
use twinfer_scheduler::Nanos;
use twinfer_sim::{Links, Profile, Speedup};

use super::price::Price;
use crate::error::{Error, Locate, Result, require};
use crate::input::{Inputs, MAX_SETTINGS_MIB, absolute, check_keys, field_names, strict, suggest};
use crate::out_dir::PROFILE_FILE;

pub(crate) const DEFAULT_GPU: &str = "h100";
const MIN_TRANSFER_GB_PER_S: f64 = 1e-6;
const MAX_TRANSFER_LATENCY_MS: f64 = 1e6;
/// An HGX board has the first, and a tray of an NVL72 rack the second.
const GPUS_PER_BOARD: u32 = 8;
const GPUS_PER_TRAY: u32 = 4;
const MAX_GPUS_PER_NODE: u32 = 16;

/// The keys of `[hardware]` that `[prefill]` and `[decode]` may each have too.
pub(crate) const GPU_TYPE_KEYS: [&str; 2] = ["gpu", "price_per_gpu_hour"];

/// A worker group's GPUs.
#[derive(Clone, Debug)]
pub(crate) struct Hardware {
    pub(crate) profile: Arc<Profile>,
    pub(super) settings: HardwareSettings,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct HardwareSettings {
    #[serde(default = "default_gpu")]
    pub(super) gpu: String,
    price_per_gpu_hour: Option<Price>,
    speedup: Option<Speedup>,
    gpus_per_node: Option<u32>,
    linked_gpus: Option<u32>,
    link_gb_per_s: Option<f64>,
    network_gb_per_s: Option<f64>,
    pcie_gb_per_s: Option<f64>,
    host_gb_per_s: Option<f64>,
    host_tflops: Option<f64>,
    transfer_gb_per_s: Option<f64>,
    transfer_latency_ms: Option<f64>,
}

fn default_gpu() -> String {
    DEFAULT_GPU.into()
}

/// The profile of a built-in GPU, or the one in a file, or in the folder that `calibrate` wrote.
pub fn load_profile(gpu: &str) -> Result<Profile> {
    find_profile(gpu, &Inputs::default())
}

pub(crate) fn find_profile(gpu: &str, inputs: &Inputs) -> Result<Profile> {
    built_in_profile(gpu).map_or_else(|| read_profile(gpu, inputs), Ok)
}

/// A file of the same name goes first.
fn built_in_profile(gpu: &str) -> Option<Profile> {
    if Path::new(gpu).is_file() {
        return None;
    }
    Profile::built_in(gpu)
}

fn read_profile(gpu: &str, inputs: &Inputs) -> Result<Profile> {
    let path = Path::new(gpu);
    if !path.exists() {
        let advice = suggest(gpu, Profile::built_in_names());
        let message =
            format!("hardware.gpu: `{gpu}` is neither a file nor a built-in GPU; {advice}");
        return Err(Error::setting("hardware.gpu", message));
    }
    let file = if path.is_dir() {
        path.join(PROFILE_FILE)
    } else {
        path.into()
    };
    Profile::from_toml(&inputs.text(&file, MAX_SETTINGS_MIB)?).at(file.display())
}

impl Hardware {
    /// `table` has the keys of `[hardware]`.
    pub(super) fn load(table: &Table, inputs: &Inputs) -> Result<Self> {
        inputs.loaded(table, || {
            if let Some(speedup) = table.get("speedup").and_then(toml::Value::as_table) {
                check_keys("hardware.speedup", speedup, field_names::<Speedup>())?;
            }
            let mut settings: HardwareSettings = strict("hardware", table.clone())?;
            let profile = Arc::new(settings.load(inputs)?);
            Ok(Self { profile, settings })
        })
    }

    /// A built-in GPU, or the absolute path of a profile.
    pub(crate) fn gpu(&self) -> &str {
        &self.settings.gpu
    }

    pub(crate) fn price_per_gpu_hour(&self) -> Option<f64> {
        match self.settings.price_per_gpu_hour {
            Some(Price::OfAny(price)) => Some(price),
            _ => None,
        }
    }

    pub(super) fn gpus_per_node(&self) -> u32 {
        let usual = match self.profile.device.linked_gpus {
            linked @ GPUS_PER_TRAY..=GPUS_PER_BOARD => linked,
            ..GPUS_PER_TRAY => GPUS_PER_BOARD,
            _ => GPUS_PER_TRAY,
        };
        self.settings.gpus_per_node.unwrap_or(usual)
    }

    /// The links from prefill workers on `sender` to these GPUs. Unless their rate has been measured, KV caches cross
    /// the fast link if it joins all the `gpus`, and else the network.
    pub(super) fn transfer_links(&self, sender: &Self, gpus: u32) -> Links {
        let device = &self.profile.device;
        let device_gb_per_s = if self.is_like(sender) && gpus <= device.linked_gpus {
            device.link_gb_per_s
        } else {
            device
                .network_gb_per_s
                .min(sender.profile.device.network_gb_per_s)
        };
        let latency_micros = match self.settings.transfer_latency_ms {
            Some(ms) => 1e3 * ms,
            None => device.transfer_micros,
        };
        let gb_per_s = self.settings.transfer_gb_per_s.or(device.transfer_gb_per_s);
        Links::new(
            gb_per_s.unwrap_or(device_gb_per_s),
            Nanos::from_micros(latency_micros),
        )
    }

    /// Whether both have the same type of GPU, and so may share a node.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.profile.device.name == other.profile.device.name
    }
}

impl HardwareSettings {
    /// The GPU's profile, with this table's links and speed-ups. A path in `gpu` is made absolute, and a table of prices
    /// becomes this GPU's.
    fn load(&mut self, inputs: &Inputs) -> Result<Profile> {
        let given_name = self.gpu.clone();
        let mut profile = match built_in_profile(&self.gpu) {
            Some(profile) => profile,
            None => {
                let profile = read_profile(&self.gpu, inputs)?;
                self.gpu = absolute(&self.gpu)?;
                profile
            }
        };
        let device = &mut profile.device;
        device.linked_gpus = self.linked_gpus.unwrap_or(device.linked_gpus);
        device.link_gb_per_s = self.link_gb_per_s.unwrap_or(device.link_gb_per_s);
        device.network_gb_per_s = self.network_gb_per_s.unwrap_or(device.network_gb_per_s);
        device.pcie_gb_per_s = self.pcie_gb_per_s.unwrap_or(device.pcie_gb_per_s);
        device.host_gb_per_s = self.host_gb_per_s.or(device.host_gb_per_s);
        device.host_tflops = self.host_tflops.or(device.host_tflops);
        profile.speedup = self.speedup.unwrap_or_default();
        profile.validate().at("[hardware]")?;
        if let Some(price) = &mut self.price_per_gpu_hour {
            *price = Price::OfAny(price.of(&given_name, &profile.device.name)?);
        }
        require(
            (1..=MAX_GPUS_PER_NODE).contains(&self.gpus_per_node.unwrap_or(1)),
            "hardware.gpus_per_node",
            format_args!("must be from 1 to {MAX_GPUS_PER_NODE}"),
        )?;
        self.validate_transfers()?;
        Ok(profile)
    }

    /// Whether it changes a link between the GPUs of a worker.
    pub(super) fn changes_links(&self) -> bool {
        self.linked_gpus.is_some()
            || self.link_gb_per_s.is_some()
            || self.network_gb_per_s.is_some()
    }

    fn validate_transfers(&self) -> Result<()> {
        require(
            self.transfer_gb_per_s
                .is_none_or(|rate| rate >= MIN_TRANSFER_GB_PER_S),
            "hardware.transfer_gb_per_s",
            "must be above 0",
        )?;
        require(
            self.transfer_latency_ms
                .is_none_or(|ms| (0.0..=MAX_TRANSFER_LATENCY_MS).contains(&ms)),
            "hardware.transfer_latency_ms",
            "must be from 0 to a million",
        )
    }
}
