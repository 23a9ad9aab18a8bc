//! Qwen3.5's vision tower. Its matrices are on the backend, split over the ranks by their outputs. Norms, activations
//! and attention run on the host, in float32.

use ndarray::{Array1, Array2, ArrayView2, Axis, concatenate, s};
use rayon::prelude::*;
use twinfer_model::backend::{AllReduce, Backend, Buffer, Call, Gemm, Matrix, View};
use twinfer_model::{Dtype, Shard, Vision, WeightFormat};

use crate::loader::{Loader, Piece};
use crate::{EngineError, Picture, Result};

/// Rows that are multiplied, or that attend, at once.
const ROWS: usize = 256;

struct Linear {
    /// This rank's outputs, which begin at `first`.
    matrix: Matrix,
    first: usize,
    bias: Array1<f32>,
}

/// The weight and the bias of a LayerNorm.
type Affine = [Array1<f32>; 2];

struct Block {
    norms: [Affine; 2],
    attention: [Linear; 2],
    mlp: [Linear; 2],
}

pub(crate) struct Tower {
    spec: Vision,
    ranks: usize,
    patches: Linear,
    positions: Array2<f32>,
    blocks: Vec<Block>,
    merger: (Affine, [Linear; 2]),
    /// A product's input, this rank's part of its output, and all of that.
    buffers: [Buffer; 3],
}

struct Reader<'a, 'b>(&'a mut Loader<'b>, &'a Shard, usize);

impl Reader<'_, '_> {
    fn floats(&mut self, name: &str, shape: &[usize], typical: f32) -> Result<Array1<f32>> {
        Ok(self
            .0
            .floats(&format!("model.visual.{name}"), shape, typical)?
            .into())
    }

    fn norm(&mut self, name: &str, width: usize) -> Result<Affine> {
        Ok([
            self.floats(&format!("{name}.weight"), &[width], 1.0)?,
            self.floats(&format!("{name}.bias"), &[width], 0.0)?,
        ])
    }

    fn linear(&mut self, name: &str, outputs: usize, inputs: &[usize]) -> Result<Linear> {
        let (rows, columns) = (
            self.1.tower_rows_of(self.2, outputs),
            inputs.iter().product(),
        );
        let piece = Piece {
            name: format!("model.visual.{name}.weight"),
            shape: [&[outputs], inputs].concat(),
            rows: rows.clone(),
            width: columns,
        };
        let matrix = self.0.matrix(&[piece], 0..columns, 1, WeightFormat::Bf16)?;
        Ok(Linear {
            matrix,
            first: rows.start,
            bias: self.floats(&format!("{name}.bias"), &[outputs], 0.0)?,
        })
    }

    fn mlp(&mut self, name: &str, [input, inner, output]: [usize; 3]) -> Result<[Linear; 2]> {
        Ok([
            self.linear(&format!("{name}.linear_fc1"), inner, &[input])?,
            self.linear(&format!("{name}.linear_fc2"), output, &[inner])?,
        ])
    }

    fn block(
        &mut self,
        name: &str,
        Vision {
            hidden, mlp_width, ..
        }: Vision,
    ) -> Result<Block> {
        Ok(Block {
            norms: [
                self.norm(&format!("{name}.norm1"), hidden)?,
                self.norm(&format!("{name}.norm2"), hidden)?,
            ],
            attention: [
                self.linear(&format!("{name}.attn.qkv"), 3 * hidden, &[hidden])?,
                self.linear(&format!("{name}.attn.proj"), hidden, &[hidden])?,
            ],
            mlp: self.mlp(&format!("{name}.mlp"), [hidden, mlp_width, hidden])?,
        })
    }
}

fn normalized(x: &Array2<f32>, [weight, bias]: &Affine) -> Array2<f32> {
    let mean = |x: &Array2<f32>| (x.sum_axis(Axis(1)) / x.ncols() as f32).insert_axis(Axis(1));
    let centred = x - mean(x);
    &centred / (mean(&centred.pow2()) + 1e-6).sqrt() * weight + bias
}

fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + libm::erff(x / std::f32::consts::SQRT_2))
}

fn gelu_tanh(x: f32) -> f32 {
    0.5 * x * (1.0 + (std::f32::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

/// Turns the pairs `(j, j + dim / 2)`: the first half of them with a patch's row, the others with its column.
fn rotated(head: ArrayView2<f32>, places: &[[usize; 2]]) -> Array2<f32> {
    let (half, quarter) = (head.ncols() / 2, head.ncols() / 4);
    Array2::from_shape_fn(head.dim(), |(patch, column)| {
        let pair = column % half;
        let frequency = 10_000f32.powf(-((pair % quarter) as f32) / quarter as f32);
        let (sin, cos) = (places[patch][pair / quarter] as f32 * frequency).sin_cos();
        let partner = if column < half {
            -head[[patch, column + half]]
        } else {
            head[[patch, pair]]
        };
        head[[patch, column]] * cos + partner * sin
    })
}

/// Every patch attends to every other. `mixed` has all queries, all keys and all values.
fn attention(mixed: &Array2<f32>, heads: usize, places: &[[usize; 2]]) -> Array2<f32> {
    let dim = mixed.ncols() / (3 * heads);
    let head = |head: usize| {
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            mixed
                .slice(s![.., (part * heads + head) * dim..])
                .slice_move(s![.., ..dim])
        });
        let (queries, keys, mut out) = (
            rotated(queries, places) / (dim as f32).sqrt(),
            rotated(keys, places),
            values.to_owned(),
        );
        for (queries, mut out) in queries
            .axis_chunks_iter(Axis(0), ROWS)
            .zip(out.axis_chunks_iter_mut(Axis(0), ROWS))
        {
            let mut weights = queries.dot(&keys.t());
            for mut row in weights.rows_mut() {
                let largest = row.fold(f32::NEG_INFINITY, |largest, &score| largest.max(score));
                row.mapv_inplace(|score| (score - largest).exp());
                row /= row.sum();
            }
            out.assign(&weights.dot(&values));
        }
        out
    };
    let outputs: Vec<Array2<f32>> = (0..heads).into_par_iter().map(head).collect();
    concatenate(
        Axis(1),
        &outputs.iter().map(|head| head.view()).collect::<Vec<_>>(),
    )
    .expect("heads have the same rows")
}

impl Tower {
    pub(crate) fn load(
        loader: &mut Loader,
        shard: &Shard,
        rank: usize,
        spec: Vision,
    ) -> Result<Self> {
        let Vision {
            hidden,
            frames,
            patch,
            table_side,
            ..
        } = spec;
        if !hidden.is_multiple_of(4 * spec.heads) || hidden < shard.ranks {
            return Err(EngineError::Unsupported(format!(
                "a vision tower of {hidden} in {} heads",
                spec.heads
            )));
        }
        let (merged, mut reader) = (
            hidden * spec.merge * spec.merge,
            Reader(loader, shard, rank),
        );
        let widest = [
            3 * hidden,
            spec.mlp_width,
            merged,
            shard.model.hidden,
            3 * frames * patch * patch,
        ]
        .into_iter()
        .fold(0, usize::max);
        let mut buffer = || reader.0.backend.alloc(4 * ROWS * widest);
        let (buffers, table) = (
            [buffer()?, buffer()?, buffer()?],
            [table_side * table_side, hidden],
        );
        Ok(Self {
            spec,
            ranks: shard.ranks,
            patches: reader.linear("patch_embed.proj", hidden, &[3, frames, patch, patch])?,
            positions: reader
                .floats("pos_embed.weight", &table, 0.0)?
                .into_shape_with_order(table)
                .expect("that is its shape"),
            blocks: (0..spec.depth)
                .map(|index| reader.block(&format!("blocks.{index}"), spec))
                .collect::<Result<_>>()?,
            merger: (
                reader.norm("merger.norm", hidden)?,
                reader.mlp("merger", [merged, merged, shard.model.hidden])?,
            ),
            buffers,
        })
    }

    /// Each rank fills its columns of zeros, so the sum over ranks is the whole product.
    fn apply(
        &self,
        backend: &mut dyn Backend,
        Linear {
            matrix,
            first,
            bias,
        }: &Linear,
        x: &Array2<f32>,
    ) -> Result<Array2<f32>> {
        let (input, mut product) = (
            View::new(self.buffers[0], backend.info().activations, x.ncols()),
            Vec::new(),
        );
        let [own, all] =
            [1, 2].map(|buffer| View::new(self.buffers[buffer], Dtype::F32, bias.len()));
        for x in x.axis_chunks_iter(Axis(0), ROWS) {
            let (rows, mut numbers) = (x.nrows(), vec![0.0f32; x.nrows() * bias.len()]);
            backend.write(
                input.buffer,
                &input.dtype.encode(&Vec::from_iter(x.iter().copied())),
            )?;
            backend.write(own.buffer, bytemuck::cast_slice(&numbers))?;
            backend.run(&[Call::Gemm(Gemm {
                x: input,
                weights: *matrix,
                out: own.columns(*first, matrix.shape.rows),
                rows,
            })])?;
            if self.ranks > 1 {
                backend.run(&[Call::AllReduce(AllReduce {
                    x: own,
                    out: all,
                    rows,
                    ranks: self.ranks,
                })])?;
            }
            backend.read(
                if self.ranks > 1 { all } else { own }.buffer,
                0,
                bytemuck::cast_slice_mut(&mut numbers),
            )?;
            product.extend(numbers);
        }
        Ok(Array2::from_shape_vec((x.nrows(), bias.len()), product)
            .expect("every row has been read")
            + bias)
    }

    /// The table of positions, stretched over a grid of patches so that their corners meet.
    fn position(&self, place: [usize; 2], grid: [usize; 2]) -> Array1<f32> {
        let last = self.spec.table_side - 1;
        let [rows, columns] = [0, 1].map(|axis| {
            let at = (place[axis] * last) as f32 / (grid[axis] - 1).max(1) as f32;
            [
                (at as usize, 1.0 - at.fract()),
                ((at as usize + 1).min(last), at.fract()),
            ]
        });
        let mut sum = Array1::zeros(self.spec.hidden);
        for ((row, down), (column, across)) in rows
            .into_iter()
            .flat_map(|row| columns.map(|column| (row, column)))
        {
            sum.scaled_add(
                down * across,
                &self.positions.row(row * (last + 1) + column),
            );
        }
        sum
    }

    /// A row for each of the picture's tokens.
    pub(crate) fn encode(
        &self,
        backend: &mut dyn Backend,
        picture: &Picture,
    ) -> Result<Array2<f32>> {
        let (
            Vision {
                patch,
                merge,
                frames,
                heads,
                ..
            },
            [across, down],
        ) = (self.spec, picture.grid.map(|count| count as usize));
        // The patches of one token follow each other.
        let place = |index: usize| {
            let (token, within) = (index / (merge * merge), index % (merge * merge));
            [
                token / across * merge + within / merge,
                token % across * merge + within % merge,
            ]
        };
        let (places, area): (Vec<[usize; 2]>, _) = (
            (0..across * down * merge * merge).map(place).collect(),
            patch * patch,
        );
        let pixels = Array2::from_shape_fn((places.len(), 3 * frames * area), |(index, column)| {
            let (channel, frame) = (
                column / (frames * area),
                (column / area % frames).min(picture.frames.len() - 1),
            );
            let (y, x) = (
                places[index][0] * patch + column % area / patch,
                places[index][1] * patch + column % patch,
            );
            f32::from(picture.frames[frame][3 * (y * across * merge * patch + x) + channel]) / 127.5
                - 1.0
        });
        let mut x = self.apply(backend, &self.patches, &pixels)?;
        for (mut row, &place) in x.rows_mut().into_iter().zip(&places) {
            row += &self.position(place, [down * merge, across * merge]);
        }
        for Block {
            norms,
            attention: [mix, project],
            mlp,
        } in &self.blocks
        {
            let mixed = self.apply(backend, mix, &normalized(&x, &norms[0]))?;
            x += &self.apply(backend, project, &attention(&mixed, heads, &places))?;
            let inner = self.apply(backend, &mlp[0], &normalized(&x, &norms[1]))?;
            x += &self.apply(backend, &mlp[1], &inner.mapv_into(gelu_tanh))?;
        }
        let (norm, [first, second]) = &self.merger;
        let joined = normalized(&x, norm)
            .into_shape_clone((across * down, first.bias.len()))
            .expect("tokens have whole patches");
        let inner = self.apply(backend, first, &joined)?;
        self.apply(backend, second, &inner.mapv_into(gelu))
    }
}
