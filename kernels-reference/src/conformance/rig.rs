//! Puts seeded inputs and poisoned outputs on a backend.

use std::ops::Range;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use twinfer_model::Dtype;
use twinfer_model::backend::{
    Backend, Buffer, Call, HostMatrix, Matrix, MatrixShape, Result, View,
};

use super::Output;

/// NaN in every number format.
pub(super) const POISON: u8 = 0xff;

/// Bytes to read back after the call.
struct Watched {
    output: Output,
    buffer: Buffer,
    dtype: Dtype,
    ranges: Vec<Range<usize>>,
}

pub(super) struct Rig<'a> {
    pub(super) backend: &'a mut dyn Backend,
    pub(super) mode: Dtype,
    /// How the backend stores activations.
    pub(super) storage: Dtype,
    seed: u64,
    watched: Vec<Watched>,
}

impl<'a> Rig<'a> {
    pub(super) fn new(backend: &'a mut dyn Backend, mode: Dtype) -> Self {
        Self {
            storage: backend.info().activations,
            backend,
            mode,
            seed: 0,
            watched: Vec::new(),
        }
    }

    pub(super) fn noise(&mut self, dtype: Dtype, count: usize, amplitude: f32) -> Vec<u8> {
        self.seed += 1;
        dtype.noise(count, amplitude, self.seed)
    }

    /// Numbers that the mode holds exactly.
    pub(super) fn values(&mut self, count: usize, amplitude: f32) -> Vec<f32> {
        self.mode.decode(&self.noise(self.mode, count, amplitude))
    }

    /// The numbers from 1 to `count`, in a scattered order.
    pub(super) fn scattered(&mut self, count: usize) -> Vec<u32> {
        let mut numbers = Vec::from_iter(1..=count as u32);
        numbers.shuffle(&mut rand_pcg::Pcg64Mcg::seed_from_u64(self.seed));
        numbers
    }

    pub(super) fn floats(&mut self, values: &[f32], width: usize) -> Result<View> {
        Ok(View::new(
            self.backend.upload(bytemuck::cast_slice(values))?,
            Dtype::F32,
            width,
        ))
    }

    /// Weights of a norm or a convolution.
    pub(super) fn vector(&mut self, count: usize) -> Result<Buffer> {
        let values: Vec<f32> = self
            .values(count, 0.5)
            .iter()
            .map(|value| value + 0.7)
            .collect();
        Ok(self.floats(&values, count)?.buffer)
    }

    /// Activations, as columns of something wider.
    pub(super) fn input(&mut self, rows: usize, width: usize, amplitude: f32) -> Result<View> {
        let values = self.values(rows * (width + 16), amplitude);
        Ok(View::new(
            self.backend.upload(&self.storage.encode(&values))?,
            self.storage,
            width + 16,
        )
        .columns(8, width))
    }

    /// Rows that begin as `values`, or else as poison, with a row of poison after them.
    pub(super) fn output(
        &mut self,
        name: &'static str,
        dtype: Dtype,
        [rows, width]: [usize; 2],
        values: &[f32],
    ) -> Result<View> {
        let mut bytes = vec![POISON; (rows + 1) * width * dtype.width()];
        dtype.encode_into(values, &mut bytes);
        let buffer = self.backend.upload(&bytes)?;
        self.watch(name, buffer, dtype, width, std::iter::once(0..bytes.len()));
        Ok(View::new(buffer, dtype, width))
    }

    pub(super) fn result(&mut self, rows: usize, width: usize) -> Result<View> {
        self.output("out", self.storage, [rows, width], &[])
    }

    pub(super) fn indices(&mut self, rows: usize) -> Result<Buffer> {
        let view = self.output("out", Dtype::F32, [rows, 1], &[])?;
        self.watched
            .iter_mut()
            .for_each(|watched| watched.output.stored = None);
        Ok(view.buffer)
    }

    pub(super) fn watch(
        &mut self,
        name: &'static str,
        buffer: Buffer,
        dtype: Dtype,
        width: usize,
        ranges: impl Iterator<Item = Range<usize>>,
    ) {
        let output = Output {
            name,
            stored: Some(dtype),
            width,
            values: Vec::new(),
        };
        self.watched.push(Watched {
            output,
            buffer,
            dtype,
            ranges: ranges.collect(),
        });
    }

    /// Weights that keep activations at their size. Scales differ enough that a wrong one shows.
    pub(super) fn matrix(&mut self, shape: MatrixShape) -> Result<Matrix> {
        let (gain, count) = (
            (3.0 / shape.columns as f32).sqrt(),
            shape.stack * shape.rows * shape.columns,
        );
        let data = self.noise(
            shape.dtype(),
            count,
            if shape.block.is_some() { 448.0 } else { gain },
        );
        let scales = self.values(shape.scales().iter().product(), 0.6);
        let scales: Vec<f32> = scales
            .iter()
            .map(|value| (1.0 + value) * gain / 448.0)
            .collect();
        self.backend.load(&HostMatrix {
            shape,
            data: &data,
            scales: &scales,
        })
    }

    pub(super) fn finish(self, call: Call) -> Result<Vec<Output>> {
        self.backend.run(&[call])?;
        let read = |Watched {
                        mut output,
                        buffer,
                        dtype,
                        ranges,
                    }| {
            let mut bytes = vec![0; ranges.last().map_or(0, |range| range.end)];
            self.backend.read(buffer, 0, &mut bytes)?;
            output.values = ranges
                .into_iter()
                .flat_map(|range| dtype.decode(&bytes[range]))
                .collect();
            if output.stored.is_none() {
                output
                    .values
                    .iter_mut()
                    .for_each(|value| *value = value.to_bits() as f32);
            }
            Ok(output)
        };
        self.watched.into_iter().map(read).collect()
    }
}
