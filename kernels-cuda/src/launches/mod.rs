//! From calls to kernel launches: which kernel, how it is specialised, its grid and its arguments.

mod attention;
mod gdn;
mod gemm;
mod pointwise;

pub(crate) use gemm::waves;
use twinfer_model::backend::{AllReduce, Buffer, Call, Part, Result, View};

use crate::arguments::{Address, Argument, Rows, arguments};
use crate::device::{Launch, Sum, Work};
use crate::{Cuda, Module};

pub(crate) struct Launcher<'a> {
    cuda: &'a mut Cuda,
    pub(crate) work: Vec<Work>,
}

fn module(file: &'static str, macros: &[(&'static str, usize)], shared_bytes: usize) -> Module {
    Module {
        file,
        macros: macros.into(),
        shared_bytes,
    }
}

impl<'a> Launcher<'a> {
    pub(crate) fn new(cuda: &'a mut Cuda) -> Self {
        Self {
            cuda,
            work: Vec::new(),
        }
    }

    pub(crate) fn add(&mut self, call: &Call) -> Result<()> {
        let wgmma = self.cuda.allows_wgmma(call);
        match *call {
            Call::Embed(call) => self.embed(call),
            Call::Norm(call) => self.norm(call),
            Call::Rotary(call) => self.rotary(call),
            Call::Conv(call) => self.conv(call),
            Call::GatedNorm(call) => self.gated_norm(call),
            Call::Gate(call) => self.gate(call),
            Call::Select(call) => self.select(call),
            Call::Argmax(call) => self.argmax(call),
            Call::Gemm(call) => self.gemm(call, wgmma)?,
            Call::Attend(call) => self.attend(call, wgmma)?,
            Call::Delta(call) => self.delta(call)?,
            Call::Experts(call) => self.experts(call, wgmma)?,
            Call::AllReduce(AllReduce { x, out, rows, .. }) => {
                let (from, to) = (self.rows(x).start, self.rows(out).start);
                self.work.push(Work::Sum(Sum {
                    from,
                    to,
                    count: rows * x.width,
                    dtype: x.dtype,
                }));
            }
        }
        Ok(())
    }

    fn launch(
        &mut self,
        module: Module,
        kernel: &'static str,
        grid: [usize; 3],
        threads: usize,
        arguments: &[Argument],
    ) {
        let shared_bytes = module.shared_bytes;
        self.work.push(Work::Kernel(Launch {
            module,
            kernel,
            grid,
            threads,
            shared_bytes,
            arguments: arguments.into(),
        }));
    }

    /// The last launch needs less shared memory than its module's largest kernel, so more of its blocks fit.
    fn sharing_only(&mut self, bytes: usize) {
        if let Some(Work::Kernel(launch)) = self.work.last_mut() {
            launch.shared_bytes = bytes;
        }
    }

    fn address(&self, buffer: Buffer) -> Address {
        self.cuda.buffers[buffer.0].0
    }

    fn rows(
        &self,
        View {
            buffer,
            dtype,
            offset,
            stride,
            width,
        }: View,
    ) -> Rows {
        Rows {
            start: self.address(buffer).plus(offset * dtype.width()),
            stride,
            width,
            dtype,
        }
    }

    /// A `Tables`, for the GDN layers of `group`.
    fn tables(
        &self,
        Part {
            tables,
            first_sequence,
            first_row,
            ..
        }: Part,
        group: usize,
    ) -> Argument {
        let [rows, sequences, blocks] =
            [tables.rows, tables.sequences, tables.blocks].map(|buffer| self.address(buffer));
        Argument::join(&arguments![
            rows,
            sequences,
            blocks,
            tables.groups,
            group,
            first_sequence,
            first_row
        ])
    }

    /// Regions of these sizes, which the next call will reuse. They begin as NaN.
    fn scratch<const N: usize>(&mut self, sizes: [usize; N]) -> Result<[Address; N]> {
        let sizes = sizes.map(|size| size.next_multiple_of(256));
        let needed: usize = sizes.iter().sum();
        if needed > self.cuda.scratch.1 {
            let size = needed.max(2 * self.cuda.scratch.1);
            self.cuda.scratch = (self.cuda.device.alloc(size, 0xff)?, size);
        }
        Ok(std::array::from_fn(|region| {
            self.cuda.scratch.0.plus(sizes[..region].iter().sum())
        }))
    }

    fn fits(&self, module: &Module) -> bool {
        module.shared_bytes <= self.cuda.properties.shared_bytes
    }
}
