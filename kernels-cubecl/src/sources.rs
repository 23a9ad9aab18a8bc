//! The CUDA that CubeCL generates, so that it can be compiled for a GPU that is not there.

use std::sync::{LazyLock, Mutex};

use cubecl::prelude::ComputeClient;
use twinfer_model::Dtype;
use twinfer_model::backend::{Backend, Call, Result};

use crate::emulated::{self, EmulatedRuntime, Execution};
use crate::open::on_emulator;
use crate::tuning::{CANDIDATES, Tuning};

/// The CUDA that CubeCL generates for a call on an H100, at every size that it may be tuned to. `prepare` sets the call
/// up on a backend that runs no kernel, so no device is needed.
pub fn cuda_sources(
    mode: Dtype,
    prepare: impl FnOnce(&mut dyn Backend) -> Result<Call>,
) -> Result<Vec<String>> {
    static CLIENT: LazyLock<Mutex<ComputeClient<EmulatedRuntime>>> =
        LazyLock::new(|| Mutex::new(emulated::new_client(Execution::Skip)));
    let client = CLIENT.lock().unwrap_or_else(|poison| poison.into_inner());
    let mut device = on_emulator(client.clone(), mode)?;
    let call = prepare(&mut device)?;
    emulated::take_sources(&device.client)?;
    for index in 0..CANDIDATES {
        device.tuner.tuning = Tuning::Fixed(index);
        device.run(&[call])?;
    }
    emulated::take_sources(&device.client)
}

#[cfg(test)]
mod tests {
    use twinfer_kernels_reference::conformance::tower_suite;

    use super::*;

    /// No `Call` launches these, so the test that compiles every call's kernels misses them.
    #[test]
    #[ignore = "needs NVRTC, and CUDA's headers under CUDA_PATH"]
    fn the_kernels_for_buffers_and_for_the_vision_tower_compile_for_an_h100() {
        let mut device = on_emulator(emulated::new_client(Execution::Skip), Dtype::Bf16).unwrap();
        device.upload(&[1, 2, 3, 4]).unwrap();
        let mut sources = emulated::take_sources(&device.client).unwrap();
        assert_eq!(sources.len(), 2);
        for case in tower_suite().iter().filter(|case| case.mode == Dtype::Bf16) {
            case.run(&mut device).unwrap();
        }
        sources.extend(emulated::take_sources(&device.client).unwrap());
        assert!(
            sources
                .iter()
                .any(|source| source.contains("tower_attention"))
        );
        let cuda_path = std::env::var("CUDA_PATH").unwrap();
        let include = format!("--include-path={cuda_path}/include");
        for source in sources {
            let compiled = twinfer_kernels_cuda::compile_for("sm_90a", &source, &[&include]);
            assert!(!compiled.unwrap().spills());
        }
    }
}
