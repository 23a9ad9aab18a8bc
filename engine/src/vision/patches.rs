//! What the host prepares of a picture: its patches' pixels, their position embeddings and their rotary angles.

use ndarray::{Array1, Array2};
use twinfer_model::Vision;

use crate::request::Picture;

const COLOURS: usize = 3;
/// The byte of a colour that becomes 0, as bytes are scaled to the range from -1 to 1.
const MID_BRIGHTNESS: f32 = 127.5;
const ROPE_THETA: f32 = 10_000.0;

/// A patch's row and column in its picture.
pub(super) type PatchPlace = [usize; 2];

pub(super) struct Patches {
    pub(super) spec: Vision,
    /// A row for each place in a square of patches.
    pub(super) positions: Array2<f32>,
}

impl Patches {
    /// For each patch, the cosines and then the sines. Half of a head's pairs turn with the patch's row, and the others
    /// with its column.
    pub(super) fn angles(&self, places: &[PatchPlace]) -> Vec<f32> {
        let quarter = self.spec.hidden / self.spec.heads / 4;
        let mut angles = Vec::new();
        for place in places {
            let radians = (0..2 * quarter).map(|pair| {
                let frequency = ROPE_THETA.powf(-((pair % quarter) as f32) / quarter as f32);
                place[pair / quarter] as f32 * frequency
            });
            angles.extend(radians.clone().map(f32::cos));
            angles.extend(radians.map(f32::sin));
        }
        angles
    }

    /// Each patch's position embedding.
    pub(super) fn embeddings(&self, picture: &Picture, places: &[PatchPlace]) -> Vec<f32> {
        let [across, down] = picture.grid.map(|tokens| tokens as usize * self.spec.merge);
        let rows = places
            .iter()
            .map(|&place| self.position(place, [down, across]));
        rows.flatten().collect()
    }

    /// The patches of a picture of so many tokens. Those of one token follow each other.
    pub(super) fn places(&self, across: usize, down: usize) -> Vec<PatchPlace> {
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
    pub(super) fn pixels(&self, picture: &Picture, places: &[PatchPlace]) -> Array2<f32> {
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
                let entry = self.positions.row(row * side + column);
                sum.scaled_add(row_share * column_share, &entry);
            }
        }
        sum
    }
}
