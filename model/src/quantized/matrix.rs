//! A matrix, or a stack of them, in panels of blocks.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapMut;
use rayon::prelude::*;

use super::layout::{BLOCK_COLUMNS, BlockLayout, Codes, PANEL_ROWS};
use super::packing::BandSource;
use crate::backend::{HostMatrix, MatrixShape};
use crate::{Bytes, Dtype};

/// The rows of one matrix that come from one tensor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Band {
    /// Its rows within the matrix. Its last panel is padded with zeros.
    pub rows: Range<usize>,
    /// How its panels are stored.
    pub layout: BlockLayout,
    /// Blocks in a panel.
    pub blocks: usize,
    /// Where each column lies among the blocks' columns; `None` if at its own number. Other places count for nothing.
    pub places: Option<Arc<[u32]>>,
    /// Its first byte in [`QuantizedMatrix::data`].
    pub offset: usize,
}

impl Band {
    /// How many panels it has.
    #[inline]
    pub fn panels(&self) -> usize {
        self.rows.len().div_ceil(PANEL_ROWS)
    }

    /// Bytes in a panel.
    #[inline]
    pub fn panel_bytes(&self) -> usize {
        self.blocks / self.layout.span * self.layout.span_bytes()
    }

    fn bytes(&self) -> usize {
        self.panels() * self.panel_bytes()
    }
}

/// Weights with a few bits each, or in a float format that [`HostMatrix`] lacks, on their way to a backend. A backend
/// in host memory can keep them as they are.
pub struct QuantizedMatrix {
    shape: MatrixShape,
    /// Those of each matrix in turn. All matrices have their bands at the same rows.
    bands: Vec<Band>,
    data: MmapMut,
}

impl QuantizedMatrix {
    /// A stack of zeros, with room for the `sources`: those of each of its matrices in turn.
    pub(crate) fn zeros(stack: usize, columns: usize, sources: &[BandSource]) -> io::Result<Self> {
        let mut bands = Vec::with_capacity(sources.len());
        let mut rows = 0;
        let mut offset = 0;
        for of_one_matrix in sources.chunks(sources.len() / stack) {
            rows = 0;
            for source in of_one_matrix {
                let band = Band {
                    rows: rows..rows + source.rows.len(),
                    layout: BlockLayout {
                        span: source.plan.span(),
                        ..source.tensor.layout()
                    },
                    blocks: source.plan.blocks.len(),
                    places: source.plan.places.clone(),
                    offset,
                };
                rows = band.rows.end;
                offset += band.bytes();
                bands.push(band);
            }
        }
        let data = MmapMut::map_anon(offset)?;
        // Only a hint. Where the kernel grants it, there are far fewer page faults and TLB misses.
        #[cfg(target_os = "linux")]
        let _ = data.advise(memmap2::Advice::HugePage);
        let shape = MatrixShape {
            stack,
            rows,
            columns,
            block: None,
        };
        Ok(Self { shape, bands, data })
    }

    /// Copies the sources that it was made for. Returns the first that has a NaN or an infinity.
    pub(crate) fn fill(&mut self, sources: &[BandSource]) -> Option<usize> {
        let mut panels = Vec::new();
        let mut rest = &mut self.data[..];
        for (index, (band, source)) in self.bands.iter().zip(sources).enumerate() {
            let (own, later) = rest.split_at_mut(band.bytes());
            let rows = source.rows.chunks(PANEL_ROWS);
            let own = own.chunks_mut(band.panel_bytes()).zip(rows);
            panels.extend(own.map(|(panel, rows)| (index, panel, rows)));
            rest = later;
        }
        let damaged = panels.into_par_iter().filter_map(|(index, panel, rows)| {
            let layout = self.bands[index].layout;
            let BandSource { tensor, plan, .. } = &sources[index];
            let mut is_finite = true;
            for (block_index, block) in plan.blocks.iter().enumerate() {
                for (lane, &row) in rows.iter().enumerate() {
                    let row = tensor.read(row, block);
                    is_finite &= layout.is_finite(&row);
                    layout.write(panel, block_index, lane, &row);
                }
            }
            (!is_finite).then_some(index)
        });
        damaged.min()
    }

    /// The shape by which calls name it: that of the same weights in bfloat16.
    pub fn shape(&self) -> MatrixShape {
        self.shape
    }

    /// The memory that it takes.
    pub fn size(&self) -> Bytes {
        Bytes(self.data.len() as u64)
    }

    /// The weights of a row of the stack, exactly as the checkpoint defines them. `out` is as long as a row.
    #[inline]
    pub fn row_into(&self, row: usize, out: &mut [f32]) {
        let bands = self.bands_of(row / self.shape.rows);
        let row = row % self.shape.rows;
        let band = bands.iter().find(|band| band.rows.contains(&row));
        let band = band.expect("the bands cover the matrix");
        let row = row - band.rows.start;
        let panel = self.panel(band, row / PANEL_ROWS);
        let layout = band.layout;
        let block = |index| layout.weights(&layout.read(panel, index, row % PANEL_ROWS));
        let Some(places) = &band.places else {
            for (index, out) in out.chunks_mut(BLOCK_COLUMNS).enumerate() {
                out.copy_from_slice(&block(index)[..out.len()]);
            }
            return;
        };
        let stored: Vec<f32> = (0..band.blocks).flat_map(block).collect();
        for (out, &place) in out.iter_mut().zip(places.iter()) {
            *out = stored[place as usize];
        }
    }

    /// Lends `work` the same weights, rounded to bfloat16.
    pub fn with_widened<T>(&self, work: impl FnOnce(&HostMatrix) -> T) -> T {
        let shape = self.shape;
        let row_bytes = shape.columns * Dtype::Bf16.width();
        let mut data = vec![0; shape.stack * shape.rows * row_bytes];
        data.par_chunks_mut(row_bytes).enumerate().for_each_init(
            || vec![0.0; shape.columns],
            |weights, (row, out)| {
                self.row_into(row, weights);
                Dtype::Bf16.encode_into(weights, out);
            },
        );
        work(&HostMatrix {
            shape,
            data: &data,
            scales: &[],
        })
    }

    /// The bands of one matrix of the stack, from its first row to its last.
    #[doc(hidden)]
    #[inline]
    pub fn bands_of(&self, matrix: usize) -> &[Band] {
        let count = self.bands.len() / self.shape.stack;
        &self.bands[matrix * count..][..count]
    }

    /// The bytes of one of a band's panels.
    #[doc(hidden)]
    #[inline]
    pub fn panel(&self, band: &Band, index: usize) -> &[u8] {
        &self.data[band.offset + index * band.panel_bytes()..][..band.panel_bytes()]
    }

    /// All panels.
    #[doc(hidden)]
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// All that a GPU's kernel needs besides the [data](Self::data). The first word is the number of bands in a matrix.
    /// Then come [`band_word::COUNT`] words for each band, and then the places and the levels that those point to.
    #[doc(hidden)]
    pub fn band_table(&self) -> Vec<u32> {
        use band_word::*;
        let mut records = vec![(self.bands.len() / self.shape.stack) as u32];
        let first_list = records.len() + self.bands.len() * COUNT;
        let mut lists = Vec::new();
        let mut last_places: Option<(&Arc<[u32]>, usize)> = None;
        for band in &self.bands {
            let layout = band.layout;
            let mut record = [0; COUNT];
            record[FIRST_ROW] = band.rows.start;
            record[END_ROW] = band.rows.end;
            record[OFFSET] = band.offset / OFFSET_UNIT;
            record[PANEL_BYTES] = band.panel_bytes();
            record[SPAN] = layout.span;
            record[HEADER_BYTES] = layout.header_bytes();
            record[BLOCK_BYTES] = layout.block_bytes();
            record[BITS] = layout.codes.bits();
            record[SCALING] = layout.scaling as usize;
            record[FLOAT_TYPE] = match layout.codes {
                Codes::Float(float) => float as usize,
                _ => layout.scale_type as usize,
            };
            record[ZERO_CODE] = layout.zero_code() as usize;
            if let Some(levels) = layout.codes.levels() {
                record[LEVELS] = first_list + lists.len();
                lists.extend(levels.map(|level| f32::from(level).to_bits()));
            }
            if let Some(places) = &band.places {
                record[PLACES] = match last_places {
                    Some((last, start)) if last == places => start,
                    _ => {
                        lists.extend(places.iter());
                        first_list + lists.len() - places.len()
                    }
                };
                last_places = Some((places, record[PLACES]));
            }
            records.extend(record.map(|word| word as u32));
        }
        [records, lists].concat()
    }
}

/// Where each word lies in a band's record of [`QuantizedMatrix::band_table`].
#[expect(missing_docs, reason = "most are named after a field of the band")]
pub mod band_word {
    pub const FIRST_ROW: usize = 0;
    pub const END_ROW: usize = 1;
    /// In units of [`OFFSET_UNIT`].
    pub const OFFSET: usize = 2;
    pub const PANEL_BYTES: usize = 3;
    pub const SPAN: usize = 4;
    pub const HEADER_BYTES: usize = 5;
    pub const BLOCK_BYTES: usize = 6;
    pub const BITS: usize = 7;
    /// The number of the variant.
    pub const SCALING: usize = 8;
    /// The number of the variant: of the codes if those are floats, and else of the header.
    pub const FLOAT_TYPE: usize = 9;
    pub const ZERO_CODE: usize = 10;
    /// Where the table has the 16 levels in float32, or 0 if the codes are integers or floats.
    pub const LEVELS: usize = 11;
    /// Where the table has the columns' places, or 0.
    pub const PLACES: usize = 12;
    /// Words in a record.
    pub const COUNT: usize = 13;

    /// Every field of a panel is a multiple of this many bytes.
    pub const OFFSET_UNIT: usize = 32;
}
