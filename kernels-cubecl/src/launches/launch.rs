//! How one kernel is launched, and the arguments that many kernels take.

use cubecl::Compiler;
use cubecl::cuda::CudaCompiler;
use cubecl::prelude::*;
use twinfer_model::Dtype;
use twinfer_model::backend::{Buffer, Result, SequenceRange, View};

use crate::device::{CubeDevice, WordBuffer};
use crate::error::{fault, unsupported_dtype};
use crate::kernels::common::{FloatRowsLaunch, StepTablesLaunch};

pub(super) type FloatArray = Array<f32>;
pub(super) type WordArray = Array<u32>;

/// `launch!(device, Kernel, grid, units, [Type = argument, ...], comptime arguments...)` does what a kernel's own
/// `launch` does, but with the kernel in hand, so that its CUDA can be recorded instead.
///
/// No argument may return early, with `?` or otherwise: CubeCL gathers arguments in the thread's own storage, and
/// those of an abandoned launch would go to the next.
macro_rules! launch {
    ($device:expr, $kernel:ty, $grid:expr, $units:expr, [$($kind:ty = $value:expr),*] $(, $constant:expr)*) => {{
        let settings = KernelSettings::default()
            .cube_dim(CubeDim::new_1d($units as u32))
            .address_type(AddressType::U32);
        let mut launcher = KernelLauncher::<R>::new(settings.clone());
        launcher.with_scope(|scope| scope.device_properties($device.client.properties()));
        let kernel = <$kernel>::new(
            settings,
            $device.client.clone(),
            $(<$kind as LaunchArg>::register($value, &mut launcher),)*
            $($constant),*
        );
        let [x, y, z] = $grid.map(|count: usize| count as u32);
        match &$device.recorded_sources {
            Some(sources) => {
                let source = $crate::launches::launch::to_cuda(kernel.define());
                sources.lock().expect("no holder panics").push(source);
            }
            None => launcher.launch(CubeCount::Static(x, y, z), kernel, &$device.client),
        }
    }};
}
pub(super) use launch;

pub(super) fn to_cuda(definition: KernelDefinition) -> Result<String> {
    let compiled = CudaCompiler::default().compile(
        definition,
        &Default::default(),
        ExecutionMode::Checked,
        AddressType::U32.unsigned_type(),
    );
    Ok(compiled.map_err(fault)?.to_string())
}

/// Rows with no gaps between them.
pub(super) fn contiguous<R: Runtime>(buffer: &WordBuffer, width: usize) -> FloatRowsLaunch<R> {
    FloatRowsLaunch::new(buffer.array(), 0, width)
}

/// The kernels keep all activations in float32.
pub(super) fn require_float32(view: View) -> Result<()> {
    match view.dtype {
        Dtype::F32 => Ok(()),
        other => Err(unsupported_dtype("activations", other)),
    }
}

impl<R: Runtime> CubeDevice<R> {
    pub(super) fn array(&self, buffer: Buffer) -> ArrayArg<R> {
        self.buffers[buffer.0].array()
    }

    pub(super) fn rows(&self, view: View) -> Result<FloatRowsLaunch<R>> {
        require_float32(view)?;
        Ok(FloatRowsLaunch::new(
            self.array(view.buffer),
            view.offset,
            view.stride,
        ))
    }

    /// The step's tables, for the GDN layers of `group`.
    pub(super) fn gdn_tables(&self, range: SequenceRange, group: usize) -> StepTablesLaunch<R> {
        StepTablesLaunch::new(
            self.array(range.tables.rows),
            self.array(range.tables.sequences),
            range.tables.groups,
            group,
            range.first_sequence,
            range.first_row,
        )
    }

    /// The step's tables, for an attention layer, which reads no group.
    pub(super) fn attention_tables(&self, range: SequenceRange) -> StepTablesLaunch<R> {
        self.gdn_tables(range, 0)
    }
}
