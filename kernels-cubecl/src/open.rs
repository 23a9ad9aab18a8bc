//! Finding a device. CubeCL panics where there is none, so each runtime's own library is asked first.

use std::path::Path;
use std::sync::LazyLock;

use cubecl::Compiler;
use cubecl::cuda::{CudaCompiler, CudaRuntime};
use cubecl::features::MmaConfig;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;
use cubecl::wgpu::{Vulkan, WgpuDevice, WgpuRuntime};
use twinfer_model::backend::{Backend, BackendError, BackendInfo, Call, Result};
use twinfer_model::{Bytes, Dtype};

use crate::Tuning;
use crate::backend::{Cube, fault};

/// Earlier versions of Mesa's lavapipe end a loop after about 65,000 iterations, and say nothing.
const OLDEST_MESA: u32 = 25;

/// CubeCL on the CUDA GPU if there is one, and else on the system's Vulkan device.
pub fn open(mode: Dtype) -> Result<Box<dyn Backend>> {
    // SAFETY: it only tries to load the library.
    let context = unsafe { cudarc::driver::sys::is_culib_present() }
        .then(|| cudarc::driver::CudaContext::new(0).ok())
        .flatten();
    let Some(context) = context else {
        return Ok(Box::new(on_vulkan(mode)?));
    };
    // SAFETY: as above.
    if !unsafe { cudarc::nvrtc::sys::is_culib_present() }
        || cubecl::cuda::install::cuda_path().is_none()
    {
        return Err(BackendError::Unavailable(
            "CubeCL's CUDA runtime needs libnvrtc and the toolkit's headers; set CUDA_PATH".into(),
        ));
    }
    let mut info = BackendInfo::new(
        format!("{}, CubeCL on CUDA", context.name().map_err(fault)?),
        Dtype::F32,
    );
    info.gpu_memory = Some(Bytes(context.total_mem().map_err(fault)? as u64));
    Ok(Box::new(on(
        CudaRuntime::client(&Default::default()),
        info,
        mode,
    )?))
}

fn on<R: Runtime>(client: ComputeClient<R>, info: BackendInfo, mode: Dtype) -> Result<Cube<R>> {
    let (hardware, features) = (&client.properties().hardware, client.features());
    // CubeCL does not list plane operations for a software device, where they work all the same.
    if hardware.plane_size_min < 8 {
        return Err(BackendError::Unavailable(format!(
            "{} has planes of fewer than 8 units",
            info.device
        )));
    }
    let [narrow, wide] = [FloatKind::BF16, FloatKind::F32].map(|kind| ElemType::Float(kind).into());
    let tile = MmaConfig {
        a_type: narrow,
        b_type: narrow,
        cd_type: wide,
        m: 16,
        n: 16,
        k: 16,
    };
    let tensor_cores = mode != Dtype::F32
        && features.matmul.cmma.contains(&tile)
        && [hardware.plane_size_min, hardware.plane_size_max] == [32; 2];
    Ok(Cube::new(client, info, tensor_cores))
}

fn on_vulkan(mode: Dtype) -> Result<Cube<WgpuRuntime>> {
    static ADAPTER: LazyLock<Option<wgpu::AdapterInfo>> = LazyLock::new(|| {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends: wgpu::Backends::VULKAN,
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        });
        let present =
            !cubecl::future::block_on(instance.enumerate_adapters(wgpu::Backends::VULKAN))
                .is_empty();
        present.then(|| {
            cubecl::wgpu::init_setup::<Vulkan>(&WgpuDevice::DefaultDevice, Default::default())
                .adapter
                .get_info()
        })
    });
    let advice = format!(
        "install a GPU's driver, or Mesa {OLDEST_MESA} or later (mesa-vulkan-drivers) to run on the CPU"
    );
    let adapter = ADAPTER.as_ref().ok_or_else(|| {
        BackendError::Unavailable(format!(
            "the backend `cubecl` found neither CUDA nor a Vulkan device; {advice}"
        ))
    })?;
    let software = adapter.device_type == wgpu::DeviceType::Cpu;
    if software && is_old_mesa(&adapter.driver_info) {
        return Err(BackendError::Unavailable(format!(
            "lavapipe from {} gives wrong results in long loops; {advice}",
            adapter.driver_info
        )));
    }
    let name = format!(
        "{}, CubeCL on Vulkan{}",
        adapter.name,
        if software { " on the CPU" } else { "" }
    );
    let cube = on(
        WgpuRuntime::client(&WgpuDevice::DefaultDevice),
        BackendInfo::new(name, Dtype::F32),
        mode,
    )?;
    // A software device is there to check results, and timing would make that several times slower.
    Ok(Cube {
        tuning: if software {
            Tuning::Usual
        } else {
            Tuning::Timed
        },
        ..cube
    })
}

/// CubeCL on the system's Vulkan device, with this `tuning`. Timed choices are kept in `folder`.
pub fn open_on_vulkan(mode: Dtype, tuning: Tuning, folder: &Path) -> Result<Box<dyn Backend>> {
    Ok(Box::new(Cube {
        tuning,
        tuning_folder: folder.into(),
        ..on_vulkan(mode)?
    }))
}

fn is_old_mesa(driver: &str) -> bool {
    driver
        .strip_prefix("Mesa ")
        .and_then(|version| version.split('.').next()?.parse::<u32>().ok())
        .is_some_and(|major| major < OLDEST_MESA)
}

/// The CUDA that CubeCL generates for a call on a GPU with tensor cores. `prepare` sets the call up on a Vulkan device,
/// so no GPU is needed.
pub fn cuda_sources(
    mode: Dtype,
    prepare: impl FnOnce(&mut dyn Backend) -> Result<Call>,
) -> Result<Vec<String>> {
    let mut cube = on_vulkan(mode)?;
    let call = prepare(&mut cube)?;
    (cube.tensor_cores, cube.sources) = (mode != Dtype::F32, Some(Default::default()));
    let note = || {
        (0..3).try_for_each(|index| {
            cube.tuning = Tuning::Fixed(index);
            cube.launch(&call)
        })
    };
    // CubeCL gathers arguments in a thread's own storage, where those of a kernel that is never launched would stay.
    std::thread::scope(|scope| scope.spawn(note).join())
        .map_err(|_| fault("a kernel cannot be generated"))??;
    cube.sources
        .into_iter()
        .flat_map(|noted| noted.into_inner().expect("no holder panics"))
        .collect()
}

pub(crate) fn to_cuda(definition: KernelDefinition) -> Result<String> {
    let compiled = CudaCompiler::default().compile(
        definition,
        &Default::default(),
        ExecutionMode::Checked,
        AddressType::U32.unsigned_type(),
    );
    compiled.map(|kernel| kernel.to_string()).map_err(fault)
}

#[cfg(test)]
mod tests {
    #[test]
    fn debian_bookworms_own_lavapipe_is_recognised() {
        let drivers = [
            "Mesa 22.3.6 (LLVM 15.0.6)",
            "Mesa 25.0.7-2~bpo12+1 (LLVM 15.0.6)",
            "SwiftShader",
        ];
        assert_eq!(drivers.map(super::is_old_mesa), [true, false, false]);
    }
}
