//! The vision tower's projections.

use twinfer_model::Dtype;
use twinfer_model::backend::{
    AddBias, AfterBias, AllReduce, Backend, Buffer, Call, ExtendedCall, Gemm, Matrix, Result, View,
};

/// Rows that are multiplied at once.
pub(super) const CHUNK_ROWS: usize = 256;

/// A projection that the ranks split by its outputs.
pub(super) struct TowerLinear {
    /// This rank's outputs, which begin at `first_output`.
    pub(super) matrix: Matrix,
    pub(super) first_output: usize,
    /// Those of all ranks.
    pub(super) outputs: usize,
    /// The bias of all outputs.
    pub(super) bias: Buffer,
}

impl TowerLinear {
    pub(super) fn inputs(&self) -> usize {
        self.matrix.shape.columns
    }
}

/// The buffers that hold a product until its bias is added.
pub(super) struct Projector {
    ranks: usize,
    /// Zeros, but for this rank's outputs.
    partial: Buffer,
    /// The sum of `partial` over the ranks.
    summed: Buffer,
}

impl Projector {
    /// For projections with at most `max_width` outputs.
    pub(super) fn new(backend: &mut dyn Backend, ranks: usize, max_width: usize) -> Result<Self> {
        let bytes = CHUNK_ROWS * max_width * size_of::<f32>();
        Ok(Self {
            ranks,
            partial: backend.alloc(bytes)?,
            summed: backend.alloc(bytes)?,
        })
    }

    /// The product that gives this rank's outputs.
    pub(super) fn product(&self, linear: &TowerLinear, x: View, rows: usize) -> Call {
        let partial = View::new(self.partial, Dtype::F32, linear.outputs);
        Call::Gemm(Gemm {
            x,
            weights: linear.matrix,
            out: partial.columns(linear.first_output, linear.matrix.shape.rows),
            rows,
        })
    }

    /// Projects up to [`CHUNK_ROWS`] rows.
    pub(super) fn apply(
        &self,
        backend: &mut dyn Backend,
        linear: &TowerLinear,
        x: View,
        then: AfterBias,
        out: View,
        rows: usize,
    ) -> Result<()> {
        let mut whole = View::new(self.partial, Dtype::F32, linear.outputs);
        let mut calls = vec![self.product(linear, x, rows)];
        if self.ranks > 1 {
            let summed = View::new(self.summed, Dtype::F32, linear.outputs);
            let sum = AllReduce {
                x: whole,
                out: summed,
                rows,
                ranks: self.ranks,
            };
            backend.write(self.partial, &vec![0; sum.bytes()])?;
            calls.push(Call::AllReduce(sum));
            whole = summed;
        }
        backend.run(&calls)?;
        let add_bias = AddBias::new(whole, linear.bias, then, out, rows);
        backend.run_extended(&ExtendedCall::AddBias(add_bias))
    }
}
