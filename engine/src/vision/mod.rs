//! The forward pass of Qwen3.5's vision tower. Its matrices are on the backend, and all else runs on the host.

mod linear;
mod math;
mod weights;

use ndarray::{Array1, Array2};
use twinfer_model::backend::{Backend, Call};
use twinfer_model::layers::TowerMatrices;
use twinfer_model::{Dtype, Shard, Vision};

use self::linear::{Projector, TowerLinear};
use self::math::PatchPlace;
use self::weights::{TowerLoader, TowerWeights};
use crate::error::{EngineError, Result};
use crate::loader::Loader;
use crate::request::Picture;

const COLOURS: usize = 3;
/// The byte of a colour that becomes 0, as bytes are scaled to the range from -1 to 1.
const MID_BRIGHTNESS: f32 = 127.5;

/// One rank's share of the tower.
pub(crate) struct Tower {
    spec: Vision,
    weights: TowerWeights,
    projector: Projector,
}

impl Tower {
    pub(crate) fn load(
        loader: &mut Loader,
        shard: &Shard,
        rank: usize,
        spec: Vision,
    ) -> Result<Self> {
        // Half of a head's pairs turn with the row and half with the column, so its size is a multiple of 4.
        if !spec.hidden.is_multiple_of(4 * spec.heads) || spec.hidden < shard.ranks {
            return Err(EngineError::Unsupported(format!(
                "a vision tower of {} in {} heads",
                spec.hidden, spec.heads
            )));
        }
        let matrices = &TowerMatrices::new(spec, shard.model.hidden);
        let all = matrices
            .per_layer()
            .into_iter()
            .chain(matrices.outside_layers());
        let widths = all.map(|matrix| matrix.inputs().max(matrix.outputs()));
        let projector = Projector::new(loader.backend, shard.ranks, widths.fold(0, usize::max))?;
        let tower_loader = TowerLoader {
            loader,
            shard,
            rank,
            spec,
            matrices,
        };
        Ok(Self {
            spec,
            weights: tower_loader.load()?,
            projector,
        })
    }

    /// The most rows of one product.
    pub(crate) fn max_rows(&self) -> usize {
        linear::CHUNK_ROWS
    }

    /// One product of each shape that the tower has, for activations in `dtype`.
    pub(crate) fn products(&self, dtype: Dtype, rows: usize) -> impl Iterator<Item = Call> {
        let weights = &self.weights;
        let mut linears = vec![
            &weights.patch_embedding,
            &weights.merger_up,
            &weights.merger_down,
        ];
        if let Some(layer) = weights.layers.first() {
            linears.extend([
                &layer.qkv,
                &layer.attention_out,
                &layer.mlp_up,
                &layer.mlp_down,
            ]);
        }
        let product = move |linear| self.projector.product(linear, dtype, rows);
        linears.into_iter().map(product)
    }

    /// A row for each of the picture's tokens.
    pub(crate) fn encode(
        &self,
        backend: &mut dyn Backend,
        picture: &Picture,
    ) -> Result<Array2<f32>> {
        let weights = &self.weights;
        let mut project =
            |linear: &TowerLinear, x: &Array2<f32>| self.projector.apply(backend, linear, x);
        let [across, down] = picture.grid.map(|tokens| tokens as usize);
        let places = self.patch_places(across, down);
        let grid = [down, across].map(|tokens| tokens * self.spec.merge);

        let mut x = project(&weights.patch_embedding, &self.pixels(picture, &places))?;
        for (mut row, &place) in x.rows_mut().into_iter().zip(&places) {
            row += &self.position(place, grid);
        }
        for layer in &weights.layers {
            let qkv = project(&layer.qkv, &layer.attention_norm.apply(&x))?;
            let attended = math::attention(&qkv, self.spec.heads, &places);
            x += &project(&layer.attention_out, &attended)?;
            let inner = project(&layer.mlp_up, &layer.mlp_norm.apply(&x))?;
            x += &project(&layer.mlp_down, &inner.mapv_into(math::gelu_tanh))?;
        }

        // The patches of a token lie side by side in one row from here on.
        let merged_shape = (across * down, weights.merger_up.bias.len());
        let merged = weights.merger_norm.apply(&x).into_shape_clone(merged_shape);
        let merged = merged.expect("tokens have whole patches");
        let inner = project(&weights.merger_up, &merged)?;
        Ok(project(&weights.merger_down, &inner.mapv_into(math::gelu))?)
    }

    /// The patches of a picture of so many tokens. Those of one token follow each other.
    fn patch_places(&self, across: usize, down: usize) -> Vec<PatchPlace> {
        let merge = self.spec.merge;
        let mut places = Vec::new();
        for token in 0..across * down {
            for patch in 0..merge * merge {
                let row = token / across * merge + patch / merge;
                let column = token % across * merge + patch % merge;
                places.push([row, column]);
            }
        }
        places
    }

    /// A row for each patch, ordered by colour, frame, line and pixel. A still image is repeated in every frame.
    fn pixels(&self, picture: &Picture, places: &[PatchPlace]) -> Array2<f32> {
        let Vision { patch, frames, .. } = self.spec;
        let area = patch * patch;
        let picture_width = picture.grid[0] as usize * self.spec.merge * patch;
        let given = picture.frames();
        let shape = (places.len(), COLOURS * frames * area);
        Array2::from_shape_fn(shape, |(index, number)| {
            let colour = number / (frames * area);
            let frame = (number / area % frames).min(given.len() - 1);
            let [row, column] = places[index];
            let y = row * patch + number % area / patch;
            let x = column * patch + number % patch;
            let byte = given[frame][COLOURS * (y * picture_width + x) + colour];
            f32::from(byte) / MID_BRIGHTNESS - 1.0
        })
    }

    /// The table of positions, stretched over a `grid` of patches so that their corners meet, and read at `place` by
    /// bilinear interpolation.
    fn position(&self, place: PatchPlace, grid: [usize; 2]) -> Array1<f32> {
        let side = self.spec.table_side;
        let neighbours = |axis: usize| {
            let at = (place[axis] * (side - 1)) as f32 / (grid[axis] - 1).max(1) as f32;
            let before = at as usize;
            let after = (before + 1).min(side - 1);
            [(before, 1.0 - at.fract()), (after, at.fract())]
        };
        let mut sum = Array1::zeros(self.spec.hidden);
        for (row, row_share) in neighbours(0) {
            for (column, column_share) in neighbours(1) {
                let entry = self.weights.positions.row(row * side + column);
                sum.scaled_add(row_share * column_share, &entry);
            }
        }
        sum
    }
}
