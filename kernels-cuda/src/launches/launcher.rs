//! What every operation's launch code needs: the device's addresses for a call's buffers, and a list to add to.

use twinfer_model::backend::{AllReduce, Buffer, KvCache, Result, SequenceRange, View};

use crate::arguments::{Address, Argument, DevicePages, DeviceView, arguments};
use crate::device::{CudaDevice, DeviceAllReduce, KernelLaunch, Properties, StreamWork};
use crate::format::NumberFormat;
use crate::memory::Allocations;
use crate::sources::Module;

/// Gathers the launches of one call.
pub(crate) struct Launcher<'a> {
    /// Whether the call may use `wgmma`, if its layout allows.
    pub(crate) allows_wgmma: bool,
    /// The format of activations.
    pub(crate) mode: NumberFormat,
    pub(crate) properties: &'a Properties,
    pub(crate) device: &'a mut dyn CudaDevice,
    pub(crate) allocations: &'a mut Allocations,
    pub(crate) work: &'a mut Vec<StreamWork>,
}

impl Launcher<'_> {
    pub(super) fn push(&mut self, launch: KernelLaunch) {
        self.work.push(StreamWork::Kernel(launch));
    }

    pub(super) fn all_reduce(&mut self, call: &AllReduce) -> Result<()> {
        let numbers = DeviceAllReduce {
            from: self.view(call.x)?.start,
            to: self.view(call.out)?.start,
            count: call.rows * call.x.width,
            dtype: call.x.dtype,
        };
        self.work.push(StreamWork::AllReduce(numbers));
        Ok(())
    }

    pub(super) fn address(&self, buffer: Buffer) -> Address {
        self.allocations.address(buffer)
    }

    pub(super) fn view(&self, view: View) -> Result<DeviceView> {
        let format = NumberFormat::of_activations(view.dtype)?;
        Ok(DeviceView {
            start: self.address(view.buffer).plus(view.offset * format.width()),
            stride: view.stride,
            width: view.width,
            format,
        })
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
        self.allocations.scratch(self.device, sizes)
    }

    /// Whether the device has the shared memory that `module` needs.
    pub(super) fn fits(&self, module: &Module) -> bool {
        module.shared_bytes <= self.properties.max_shared_bytes
    }
}
