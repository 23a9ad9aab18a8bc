//! Each operation as its definition states it, in float32 and one token at a time.

mod attention;
mod gdn;
mod layers;

use ndarray::{Array1, Array2, ArrayView1, ArrayView2};
use twinfer_model::Dtype;
use twinfer_model::backend::{
    Backend, BackendError, BackendInfo, Buffer, Call, HostMatrix, Matrix, Result, View,
};

use crate::arena::Arena;

/// The backend that defines what is right. Activations are always float32; caches and states have the formats that
/// the calls name.
#[derive(Default)]
pub struct Reference {
    arena: Arena,
    /// Each matrix's numbers and scales, as they were loaded.
    matrices: Vec<(Vec<u8>, Vec<f32>)>,
    /// Whether the inputs of products are rounded to FP8.
    rounds: bool,
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

fn rms_normalized(x: ArrayView1<f32>, eps: f32) -> Array1<f32> {
    &x / (x.dot(&x) / x.len() as f32 + eps).sqrt()
}

fn softmax(x: ArrayView1<f32>) -> Array1<f32> {
    let largest = x.fold(f32::NEG_INFINITY, |largest, &value| largest.max(value));
    let weights = x.mapv(|value| (value - largest).exp());
    &weights / weights.sum()
}

impl Reference {
    pub(crate) fn rounding(rounds: bool) -> Self {
        Self {
            rounds,
            ..Self::default()
        }
    }

    /// The input of a product. Rounded, each 128 numbers of a row share the power of two that puts the largest of
    /// them in [128, 256).
    fn factor(&self, mut x: Array2<f32>) -> Array2<f32> {
        for mut group in x
            .exact_chunks_mut((1, 128))
            .into_iter()
            .filter(|_| self.rounds)
        {
            let round = |dtype: Dtype, value: f32| dtype.decode(&dtype.encode(&[value]))[0];
            group.mapv_inplace(|value| round(Dtype::Bf16, value));
            let largest = group.fold(1e-30, |largest: f32, value| largest.max(value.abs()));
            let scale = (largest.log2().floor() - 7.0).exp2();
            group.mapv_inplace(|value| round(Dtype::E4m3, value / scale) * scale);
        }
        x
    }

    /// `count` numbers from byte `at` of a buffer.
    fn numbers(&self, buffer: Buffer, dtype: Dtype, at: usize, count: usize) -> Array1<f32> {
        dtype
            .decode(&self.arena.get(buffer)[at..][..count * dtype.width()])
            .into()
    }

    fn set_numbers<'a>(
        &mut self,
        buffer: Buffer,
        dtype: Dtype,
        at: usize,
        values: impl IntoIterator<Item = &'a f32>,
    ) {
        dtype.encode_into(
            &values.into_iter().copied().collect::<Vec<_>>(),
            &mut self.arena.get_mut(buffer)[at..],
        );
    }

    fn vector(&self, buffer: Buffer, count: usize) -> Array1<f32> {
        self.numbers(buffer, Dtype::F32, 0, count)
    }

    fn row(&self, view: View, row: usize) -> Array1<f32> {
        self.numbers(
            view.buffer,
            view.dtype,
            view.row(row).start * view.dtype.width(),
            view.width,
        )
    }

    fn set_row<'a>(&mut self, view: View, row: usize, values: impl IntoIterator<Item = &'a f32>) {
        self.set_numbers(
            view.buffer,
            view.dtype,
            view.row(row).start * view.dtype.width(),
            values,
        );
    }

    fn rows(&self, view: View, rows: impl IntoIterator<Item = usize>) -> Array2<f32> {
        let mut all = Array2::zeros((0, view.width));
        rows.into_iter().for_each(|row| {
            all.push_row(self.row(view, row).view())
                .expect("rows are equally wide")
        });
        all
    }

    fn set_rows(&mut self, view: View, values: ArrayView2<f32>) {
        values
            .outer_iter()
            .enumerate()
            .for_each(|(row, values)| self.set_row(view, row, values));
    }

    /// Some rows of a stack of weights, scaled.
    fn weights(&self, Matrix { id, shape }: Matrix, first: usize, rows: usize) -> Array2<f32> {
        let (data, scales) = &self.matrices[id];
        let matrix = HostMatrix {
            shape,
            data,
            scales,
        };
        let mut weights = Array2::zeros((rows, shape.columns));
        for (row, mut out) in (first..).zip(weights.rows_mut()) {
            let out = out.as_slice_mut().expect("rows are contiguous");
            shape.dtype().decode_into(matrix.row(row), out);
            let Some([_, width]) = shape.block else {
                continue;
            };
            for (block, out) in out.chunks_mut(width).enumerate() {
                let scale = matrix.scale(row, block * width);
                out.iter_mut().for_each(|weight| *weight *= scale);
            }
        }
        weights
    }
}

impl Backend for Reference {
    fn info(&self) -> BackendInfo {
        BackendInfo::new("CPU, reference kernels", Dtype::F32)
    }

    fn alloc(&mut self, bytes: usize) -> Result<Buffer> {
        self.arena.alloc(bytes)
    }

    fn load(&mut self, matrix: &HostMatrix) -> Result<Matrix> {
        self.matrices
            .push((matrix.data.into(), matrix.scales.into()));
        Ok(Matrix {
            id: self.matrices.len() - 1,
            shape: matrix.shape,
        })
    }

    fn write_at(&mut self, buffer: Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.arena.write(buffer, offset, bytes);
        Ok(())
    }

    fn read(&mut self, buffer: Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.arena.read(buffer, offset, bytes);
        Ok(())
    }

    fn run(&mut self, calls: &[Call]) -> Result<()> {
        for &call in calls {
            match call {
                Call::Embed(call) => self.embed(call),
                Call::Norm(call) => self.norm(call),
                Call::Gemm(call) => self.gemm(call),
                Call::Rotary(call) => self.rotary(call),
                Call::Attend(call) => self.attend(call),
                Call::Conv(call) => self.conv(call),
                Call::Delta(call) => self.delta(call),
                Call::GatedNorm(call) => self.gated_norm(call),
                Call::Gate(call) => self.gate(call),
                Call::Experts(call) => self.experts(call),
                Call::Select(call) => self.select(call),
                Call::Argmax(call) => self.argmax(call),
                Call::AllReduce(_) => return Err(BackendError::alone()),
            }
        }
        Ok(())
    }
}
