//! An operation's time at a device's peak rates, and the peak rates that measured times imply.

use twinfer_model::Op;

use super::fit::Timing;
use super::work::Work;
use crate::device::Device;

/// One byte and one floating-point operation per microsecond, in the units of a datasheet.
const BYTE_PER_MICRO_IN_GB_PER_S: f64 = 1e-3;
const FLOP_PER_MICRO_IN_TFLOPS: f64 = 1e-6;
/// The least that a peak is scaled by, so that it stays positive when no timing shows it.
const MIN_PEAK_SCALE: f64 = 1e-8;

impl Device {
    /// The microseconds that `op` would take at the datasheet's peak bandwidth and throughput.
    pub fn roofline_micros(&self, op: &Op) -> f64 {
        Work::of(op, self).roofline()
    }

    /// The bytes that `op` must move through memory, and its floating-point operations.
    pub fn demands(&self, op: &Op) -> [f64; 2] {
        // On this device, times in microseconds equal bytes and operations.
        let unit_device = Self {
            memory_gb_per_s: BYTE_PER_MICRO_IN_GB_PER_S,
            bf16_tflops: FLOP_PER_MICRO_IN_TFLOPS,
            fp8_tflops: None,
            fp4_tflops: None,
            int8_tflops: None,
            ..self.clone()
        };
        let work = Work::of(op, &unit_device);
        [work.streaming + work.activations, work.compute]
    }

    /// A device called `name`, whose peak bandwidth and throughput are the best that any of `timings` reached.
    pub(crate) fn with_peaks_of(self, name: &str, timings: &[Timing]) -> Self {
        let mut device = Self {
            name: name.into(),
            generation: None,
            fp8_tflops: None,
            fp4_tflops: None,
            int8_tflops: None,
            ..self
        };
        let mut bandwidth_scale = MIN_PEAK_SCALE;
        let mut compute_scale = MIN_PEAK_SCALE;
        for timing in timings {
            let at_peak = Work::of(&timing.op, &device);
            bandwidth_scale = bandwidth_scale.max(at_peak.streaming / timing.micros);
            compute_scale = compute_scale.max(at_peak.compute / timing.micros);
        }
        device.memory_gb_per_s *= bandwidth_scale;
        device.bf16_tflops *= compute_scale;
        device
    }
}
