//! Puts seeded inputs and poisoned outputs on a backend, and reads the outputs back.

use std::ops::Range;
use std::sync::Arc;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use twinfer_model::Dtype;
use twinfer_model::backend::{
    Backend, BackendError, Buffer, Call, ExtendedCall, HostMatrix, Matrix, MatrixShape,
    QuantizedMatrix, Result, View,
};
use twinfer_model::quantized::{NoiseBand, NoiseFormat};

use super::output::{Output, OutputFormat};

/// NaN in every number format.
pub(super) const POISON: u8 = 0xff;

/// Columns on each side of an input, so that a kernel must honour its offset and stride.
const INPUT_MARGIN: usize = 8;

/// The largest finite e4m3.
const E4M3_MAX: f32 = 448.0;

/// The weights of norms and convolutions lie within `VECTOR_SPREAD` of this, so none is near zero.
const VECTOR_MEAN: f32 = 0.7;
const VECTOR_SPREAD: f32 = 0.5;

/// How far a block's scale lies from the mean, as a share of the mean. Scales differ enough that a wrong one shows.
const SCALE_SPREAD: f32 = 0.6;

/// Bytes to read back after the call, as rows of `width` numbers.
pub(super) struct Watched {
    pub(super) name: &'static str,
    pub(super) buffer: Buffer,
    pub(super) format: OutputFormat,
    pub(super) width: usize,
    /// In ascending order.
    pub(super) ranges: Vec<Range<usize>>,
}

/// How matrices are quantised: each is cut into a band of each format, all about as high.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bands {
    pub(super) formats: &'static [NoiseFormat],
    pub(super) are_scattered: bool,
}

/// Each draw of numbers takes the next seed, so a fixture's data depends on the order of its draws.
pub(super) struct Harness<'a> {
    pub(super) backend: &'a mut dyn Backend,
    pub(super) mode: Dtype,
    /// How the backend stores activations.
    pub(super) storage: Dtype,
    /// Set while matrices are to be quantised.
    pub(super) bands: Option<Bands>,
    /// What runs after the calls.
    pub(super) extended: Option<ExtendedCall>,
    seed: u64,
    watched: Vec<Watched>,
}

impl<'a> Harness<'a> {
    pub(super) fn new(backend: &'a mut dyn Backend, mode: Dtype) -> Self {
        Self {
            storage: backend.info().activations,
            backend,
            mode,
            bands: None,
            extended: None,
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
    pub(super) fn scattered(&self, count: usize) -> Vec<u32> {
        let mut numbers = Vec::from_iter(1..=count as u32);
        numbers.shuffle(&mut rand_pcg::Pcg64Mcg::seed_from_u64(self.seed));
        numbers
    }

    pub(super) fn floats(&mut self, values: &[f32], width: usize) -> Result<View> {
        let buffer = self.backend.upload(bytemuck::cast_slice(values))?;
        Ok(View::new(buffer, Dtype::F32, width))
    }

    /// Weights of a norm or a convolution.
    pub(super) fn vector(&mut self, count: usize) -> Result<Buffer> {
        let mut values = self.values(count, VECTOR_SPREAD);
        for value in &mut values {
            *value += VECTOR_MEAN;
        }
        Ok(self.floats(&values, count)?.buffer)
    }

    /// Activations, as columns of something wider.
    pub(super) fn input(&mut self, rows: usize, width: usize, amplitude: f32) -> Result<View> {
        let stride = width + 2 * INPUT_MARGIN;
        let values = self.values(rows * stride, amplitude);
        let buffer = self.backend.upload(&self.storage.encode(&values))?;
        Ok(View::new(buffer, self.storage, stride).columns(INPUT_MARGIN, width))
    }

    /// Rows that begin as `values`, or else as poison, with a row of poison after them.
    pub(super) fn output(
        &mut self,
        name: &'static str,
        dtype: Dtype,
        rows: usize,
        width: usize,
        values: &[f32],
    ) -> Result<View> {
        let mut bytes = vec![POISON; (rows + 1) * width * dtype.width()];
        dtype.encode_into(values, &mut bytes);
        let buffer = self.upload_watched(name, OutputFormat::of(dtype)?, width, &bytes)?;
        Ok(View::new(buffer, dtype, width))
    }

    /// A poisoned output for activations.
    pub(super) fn result(&mut self, rows: usize, width: usize) -> Result<View> {
        self.output("out", self.storage, rows, width, &[])
    }

    /// Rows that pass from one call to another.
    pub(super) fn temporary(&mut self, dtype: Dtype, rows: usize, width: usize) -> Result<View> {
        let buffer = self.backend.alloc_temporary(rows * width * dtype.width())?;
        Ok(View::new(buffer, dtype, width))
    }

    /// A poisoned output with a `u32` for each row.
    pub(super) fn indices(&mut self, rows: usize) -> Result<Buffer> {
        let bytes = vec![POISON; (rows + 1) * size_of::<u32>()];
        self.upload_watched("out", OutputFormat::Index, 1, &bytes)
    }

    fn upload_watched(
        &mut self,
        name: &'static str,
        format: OutputFormat,
        width: usize,
        bytes: &[u8],
    ) -> Result<Buffer> {
        let buffer = self.backend.upload(bytes)?;
        let whole = 0..bytes.len();
        self.watch(Watched {
            name,
            buffer,
            format,
            width,
            ranges: vec![whole],
        });
        Ok(buffer)
    }

    pub(super) fn watch(&mut self, watched: Watched) {
        self.watched.push(watched);
    }

    /// Weights that keep activations at their size.
    pub(super) fn matrix(&mut self, shape: MatrixShape) -> Result<Matrix> {
        if let Some(bands) = self.bands {
            return self.quantized_matrix(shape, bands);
        }
        // Uniform noise has a variance of a third of its amplitude squared.
        let gain = (3.0 / shape.columns as f32).sqrt();
        let amplitude = if shape.block.is_some() {
            E4M3_MAX
        } else {
            gain
        };
        let count = shape.stack * shape.rows * shape.columns;
        let data = self.noise(shape.dtype(), count, amplitude);
        let mut scales = self.values(shape.scales().iter().product(), SCALE_SPREAD);
        for scale in &mut scales {
            *scale = (1.0 + *scale) * gain / E4M3_MAX;
        }
        self.backend.load(&HostMatrix {
            shape,
            data: &data,
            scales: &scales,
        })
    }

    fn quantized_matrix(&mut self, shape: MatrixShape, bands: Bands) -> Result<Matrix> {
        let first_row = |band: usize| band * shape.rows / bands.formats.len();
        let band = |(index, &format)| NoiseBand {
            format,
            rows: first_row(index + 1) - first_row(index),
            is_scattered: bands.are_scattered,
        };
        let bands = Vec::from_iter(bands.formats.iter().enumerate().map(band));
        self.seed += 1;
        let matrix = QuantizedMatrix::noise(shape.stack, shape.columns, &bands, Some(self.seed));
        let matrix = matrix.map_err(|error| BackendError::Unavailable(error.to_string()))?;
        self.backend.load_quantized(&Arc::new(matrix))
    }

    /// Runs the calls, and reads all that is watched.
    pub(super) fn run(self, calls: &[Call]) -> Result<Vec<Output>> {
        self.backend.run(calls)?;
        if let Some(call) = &self.extended {
            self.backend.run_extended(call)?;
        }
        self.watched
            .iter()
            .map(|watched| watched.read(self.backend))
            .collect()
    }
}

impl Watched {
    fn read(&self, backend: &mut dyn Backend) -> Result<Output> {
        let end = self.ranges.last().map_or(0, |range| range.end);
        let mut bytes = vec![0; end];
        backend.read(self.buffer, 0, &mut bytes)?;
        let mut values = Vec::new();
        for range in &self.ranges {
            values.extend(self.format.decode(&bytes[range.clone()]));
        }
        Ok(Output {
            name: self.name,
            stored: self.format,
            width: self.width,
            values,
        })
    }
}
