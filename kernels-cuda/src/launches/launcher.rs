//! What every operation's launch code needs: the device's addresses for a call's buffers, and a list to add to.

use twinfer_model::backend::{
    AllReduce, BackendError, Buffer, KvCache, Matrix, Norm, Result, SequenceRange, View,
};

use super::gemm_plan::{GemmKernel, GemmPlan, GemmShape, TunedPlans};
use crate::arguments::{Address, Argument, DevicePages, DeviceView, arguments};
use crate::device::{CudaDevice, DeviceAllReduce, KernelLaunch, Properties, StreamWork};
use crate::fast_paths::{FastPath, FastPaths};
use crate::format::{NumberFormat, WORD_BYTES};
use crate::memory::{Allocations, DeviceMatrix};
use crate::overrides::KernelSources;
use crate::sources::Module;

/// Gathers the launches of a list of calls.
pub(crate) struct Launcher<'a> {
    /// The format of activations.
    pub(crate) mode: NumberFormat,
    pub(crate) properties: &'a Properties,
    pub(crate) device: &'a mut dyn CudaDevice,
    pub(crate) allocations: &'a mut Allocations,
    pub(crate) sources: &'a KernelSources,
    pub(crate) paths: &'a mut FastPaths,
    pub(crate) tuned: &'a TunedPlans,
    pub(crate) work: Vec<StreamWork>,
    /// The call behind the last item of `work`, if that is a norm.
    pub(crate) last_norm: Option<Norm>,
}

impl Launcher<'_> {
    pub(super) fn push(&mut self, mut launch: KernelLaunch) {
        launch.overlaps_previous = self.properties.has_wgmma
            && self
                .sources
                .waits_for_previous_kernel(&launch.module, launch.kernel)
            && self.allows(FastPath::Overlap);
        self.push_work(StreamWork::Kernel(launch));
    }

    fn push_work(&mut self, item: StreamWork) {
        self.work.push(item);
        self.last_norm = None;
    }

    pub(super) fn allows(&mut self, path: FastPath) -> bool {
        self.paths.allows(path)
    }

    /// The plan of a product on tensor cores: the tuned one, or else the likely fastest. `allows_wgmma` says whether
    /// the product may run on `wgmma` with so many panels.
    pub(super) fn plan(
        &mut self,
        shape: GemmShape,
        allows_wgmma: impl Fn(&mut Self, usize) -> bool,
    ) -> GemmPlan {
        let insists = self.paths.insists_on_wgmma();
        let mut plans = Vec::new();
        if !insists && self.paths.trial_run.is_none() {
            plans.extend(self.tuned.get(&shape));
        }
        if insists || shape.prefers_wgmma() {
            plans.extend(shape.wgmma_plans(self.properties));
        }
        let is_allowed = |plan: &GemmPlan| match plan.kernel {
            GemmKernel::Wgmma { panels } => allows_wgmma(self, panels),
            GemmKernel::Plain | GemmKernel::Mma(_) => true,
        };
        let allowed = plans.into_iter().find(is_allowed);
        allowed.unwrap_or_else(|| shape.mma_plan(self.properties))
    }

    pub(super) fn all_reduce(&mut self, call: &AllReduce) -> Result<()> {
        let numbers = DeviceAllReduce {
            from: self.view(call.x)?.start,
            to: self.view(call.out)?.start,
            count: call.rows * call.x.width,
            dtype: call.x.dtype,
        };
        self.push_work(StreamWork::AllReduce(numbers));
        Ok(())
    }

    pub(super) fn address(&self, buffer: Buffer) -> Address {
        self.allocations.address(buffer)
    }

    pub(super) fn matrix(&self, matrix: Matrix) -> DeviceMatrix {
        self.allocations.matrices[matrix.id]
    }

    /// Only `gemm.cu` and `gemm_plain.cu` multiply by such a matrix.
    pub(super) fn is_quantized(&self, matrix: Matrix) -> bool {
        self.matrix(matrix).is_quantized
    }

    /// [`DeviceView::is_aligned`]. A view in a format that no kernel takes is not.
    pub(super) fn is_aligned(&self, view: View) -> bool {
        self.view(view).is_ok_and(|view| view.is_aligned())
    }

    /// A view in the backend's format for activations, or in float32.
    pub(super) fn view(&self, view: View) -> Result<DeviceView> {
        let format = NumberFormat::of_activations(view.dtype)?;
        Ok(DeviceView {
            start: self.address(view.buffer).plus(view.offset * format.width()),
            stride: view.stride,
            width: view.width,
            format,
        })
    }

    /// A view that a kernel is compiled to find in the backend's format for activations.
    pub(super) fn activations(&self, view: View) -> Result<DeviceView> {
        self.view_in(self.mode, view)
    }

    /// A view that a kernel is compiled to find in float32.
    pub(super) fn float_view(&self, view: View) -> Result<DeviceView> {
        self.view_in(NumberFormat::F32, view)
    }

    fn view_in(&self, format: NumberFormat, view: View) -> Result<DeviceView> {
        if view.dtype != format.dtype() {
            return Err(BackendError::Unsupported(format!(
                "no CUDA kernel takes activations in {} where the call has them in {}",
                view.dtype,
                format.dtype()
            )));
        }
        self.view(view)
    }

    /// A buffer that holds rows of float32, such as a norm's weight.
    pub(super) fn floats(&self, buffer: Buffer, width: usize) -> DeviceView {
        DeviceView::contiguous(self.address(buffer), NumberFormat::F32, width)
    }

    pub(super) fn kv_pages(&self, cache: KvCache) -> Result<DevicePages> {
        Ok(DevicePages {
            start: self.address(cache.buffer),
            page_bytes: cache.page_bytes,
            format: NumberFormat::of_kv_cache(cache.dtype)?,
            block_size: cache.block_size,
        })
    }

    /// A kernel's `Tables`, for the GDN layers of `group`.
    pub(super) fn gdn_tables(&self, range: SequenceRange, group: usize) -> Argument {
        let tables = range.tables;
        Argument::from_fields(&arguments![
            self.address(tables.rows),
            self.address(tables.sequences),
            self.address(tables.blocks),
            tables.groups,
            group,
            range.first_sequence,
            range.first_row
        ])
    }

    /// A kernel's `Tables`, for an attention layer, which reads no group.
    pub(super) fn attention_tables(&self, range: SequenceRange) -> Argument {
        self.gdn_tables(range, 0)
    }

    /// Regions of these sizes in bytes, which the next call will reuse.
    pub(super) fn scratch<const N: usize>(&mut self, sizes: [usize; N]) -> Result<[Address; N]> {
        self.allocations.call_scratch.regions(self.device, sizes)
    }

    /// The same for a single matrix product, beside those of its call.
    pub(super) fn product_scratch<const N: usize>(
        &mut self,
        sizes: [usize; N],
    ) -> Result<[Address; N]> {
        self.allocations.product_scratch.regions(self.device, sizes)
    }

    /// So many counters for `arrivals.cuh`. Every kernel finds them at 0, and leaves them so.
    pub(super) fn counters(&mut self, count: usize) -> Result<Address> {
        let [start] = self
            .allocations
            .counters
            .regions(self.device, [count * WORD_BYTES])?;
        Ok(start)
    }

    /// Whether the device has the shared memory that `module` needs.
    pub(super) fn fits(&self, module: &Module) -> bool {
        module.shared_bytes <= self.properties.max_shared_bytes
    }
}
