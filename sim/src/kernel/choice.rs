//! Which of a profile's kernel models prices a kernel.

use twinfer_model::WeightFormat;

use super::kernel_model::{KernelModel, unmeasured_micros};
use super::kind::Kernel;
use super::work::Work;
use crate::device::Device;
use crate::profile::Profile;

/// The place in `profile` of the model for `kernel` at one [size](Work::size); `None` if it has nothing like it. The
/// number format counts for most, then the nearest size, then the engine.
pub(crate) fn choose_model(
    profile: &Profile,
    engine: &str,
    kernel: Kernel,
    size: u32,
) -> Option<usize> {
    let models = profile.laws.iter().enumerate();
    let candidates = models.filter(|(_, model)| kernel.resembles(model.kernel));
    let best = candidates.min_by_key(|(_, model)| {
        (
            format_distance(&profile.device, kernel, model.kernel),
            model.size.abs_diff(size),
            model.engine != engine,
        )
    });
    best.map(|(index, _)| index)
}

/// How poorly the model of `measured` stands for `wanted`; 0 if it is that kernel's own.
fn format_distance(device: &Device, wanted: Kernel, measured: Kernel) -> usize {
    use WeightFormat::{Bf16, Fp8, Fp8Block, Int4};
    let Some((format, measured_format)) = wanted.weight_format().zip(measured.weight_format())
    else {
        return usize::from(wanted != measured);
    };
    // Engines run all widened formats with the kernels that they have for INT4 (Marlin).
    let best_first: &[WeightFormat] = if device.is_said_to_lack(format) {
        // Any model for the format itself is that of the GPU which this one is like.
        &[Int4, Bf16]
    } else if device.widens(format) {
        &[format, Int4, Bf16]
    } else {
        &[format, Fp8, Fp8Block, Bf16]
    };
    let place = best_first
        .iter()
        .position(|&other| other == measured_format);
    place.unwrap_or(best_first.len())
}

/// The time of `work` as a benchmark of that one kernel would show it.
#[inline]
pub(crate) fn micros_alone(work: &Work, model: Option<&KernelModel>, device: &Device) -> f64 {
    match model {
        Some(model) => model.micros(work),
        None => unmeasured_micros(work, device),
    }
}
