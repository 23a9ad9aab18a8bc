//! From calls to kernel launches.

use std::hash::Hash;

use cubecl::prelude::*;
use twinfer_model::backend::{
    self, Attend, BackendError, Buffer, Call, Column, Delta, Experts, KvCache, Matrix, Part, Phase,
    Result, States, View,
};
use twinfer_model::{Dtype, Heads};

use crate::backend::{Cube, Memory};
use crate::kernels::attention::{self, KEYS, Paging, QUERIES};
use crate::kernels::common::{Rows, RowsLaunch, Step, StepLaunch, per_word};
use crate::kernels::gdn::{
    self, CHUNK, Inputs, InputsLaunch, Layout, Pass, RUN, Segments, SegmentsLaunch,
};
use crate::kernels::gemm::{
    self, DEPTH, Product, ROWS, Tokens, TokensLaunch, Weights, WeightsLaunch,
};
use crate::kernels::{pointwise, routing};

type Floats = Array<f32>;
type Words = Array<u32>;

/// What a kernel's own `launch` does, but with the kernel in hand, so that its source can be noted instead.
macro_rules! launch {
    ($cube:expr, $kernel:ty, $grid:expr, $units:expr, [$($kind:ty = $value:expr),*] $(, $constant:expr)*) => {{
        let settings = KernelSettings::default().cube_dim(CubeDim::new_1d($units as u32)).address_type(AddressType::U32);
        let mut launcher = KernelLauncher::<R>::new(settings.clone());
        launcher.with_scope(|scope| scope.device_properties($cube.client.properties()));
        let kernel = <$kernel>::new(settings, $cube.client.clone(), $(<$kind as LaunchArg>::register($value, &mut launcher),)* $($constant),*);
        let [x, y, z] = $grid.map(|count: usize| count as u32);
        match &$cube.sources {
            Some(noted) => noted.lock().expect("no holder panics").push(crate::open::to_cuda(kernel.define())),
            None => launcher.launch(CubeCount::Static(x, y, z), kernel, &$cube.client),
        }
    }};
}

fn require(holds: bool, what: &str) -> Result<()> {
    if holds {
        Ok(())
    } else {
        Err(BackendError::Unsupported(what.into()))
    }
}

fn array<R: Runtime>(memory: &Memory) -> ArrayArg<R> {
    // SAFETY: that is the length of the memory, and every element is a word.
    unsafe { ArrayArg::from_raw_parts(memory.handle.clone(), memory.words) }
}

fn dense<R: Runtime>(memory: &Memory, width: usize) -> RowsLaunch<R> {
    RowsLaunch::new(array(memory), 0, width)
}

fn paging(
    KvCache {
        heads,
        dtype,
        block_size,
        page_bytes,
        ..
    }: KvCache,
) -> Result<Paging> {
    require(
        heads.dim.is_multiple_of(per_word(dtype)) && heads.dim <= 256,
        "attention heads must be whole words, of at most 256 numbers",
    )?;
    Ok(Paging {
        heads,
        dtype,
        block_size,
        page_words: page_bytes / 4,
    })
}

fn layout(states: States, dtype: Dtype, first_byte: usize) -> Result<Layout> {
    require(
        (states.gdn.key_dim | states.gdn.value_dim).is_multiple_of(2),
        "GDN heads must have even sizes",
    )?;
    Ok(Layout {
        gdn: states.gdn,
        dtype,
        page_words: states.page_bytes / 4,
        first_word: first_byte / 4,
    })
}

impl<R: Runtime> Cube<R> {
    fn array(&self, buffer: Buffer) -> ArrayArg<R> {
        array(&self.buffers[buffer.0])
    }

    fn rows(&self, view: View) -> RowsLaunch<R> {
        RowsLaunch::new(self.array(view.buffer), view.offset, view.stride)
    }

    fn step(
        &self,
        Part {
            tables,
            first_sequence,
            first_row,
            ..
        }: Part,
        group: usize,
    ) -> StepLaunch<R> {
        StepLaunch::new(
            self.array(tables.rows),
            self.array(tables.sequences),
            tables.groups,
            group,
            first_sequence,
            first_row,
        )
    }

    /// Overwrites `to` from word `first` on, or with no source clears it.
    pub(crate) fn copy(&self, from: Option<&Memory>, to: &Memory, first: usize) {
        let (count, cubes) = (
            from.unwrap_or(to).words,
            from.unwrap_or(to).words.div_ceil(256),
        );
        let grid = [cubes.min(1024), cubes.div_ceil(1024), 1];
        launch!(
            self,
            pointwise::copy::Copy<R>,
            grid,
            256,
            [
                Words = array(from.unwrap_or(to)),
                Words = array(to),
                usize = first,
                usize = count
            ],
            from.is_none()
        );
    }

    pub(crate) fn launch(&self, call: &Call) -> Result<()> {
        match *call {
            Call::Embed(backend::Embed {
                table,
                tokens,
                out,
                rows,
            }) => {
                let place = [0, out.width.next_multiple_of(DEPTH) / 2, table.shape.rows];
                self.gather(
                    array(&self.matrices[table.id][0]),
                    place,
                    Dtype::Bf16,
                    tokens,
                    out,
                    rows,
                );
            }
            Call::Select(backend::Select {
                x,
                indices,
                out,
                rows,
            }) => {
                self.gather(
                    self.array(x.buffer),
                    [x.offset, x.stride, u32::MAX as usize],
                    Dtype::F32,
                    indices,
                    out,
                    rows,
                );
            }
            Call::Norm(backend::Norm {
                x,
                residual,
                first,
                weight,
                eps,
                out,
                rows,
            }) => launch!(
                self,
                pointwise::add_norm::AddNorm<R>,
                [rows, 1, 1],
                128,
                [
                    Rows = self.rows(x),
                    Rows = self.rows(residual),
                    Floats = self.array(weight),
                    f32 = eps,
                    Rows = self.rows(out),
                    usize = x.width
                ],
                first
            ),
            Call::GatedNorm(backend::GatedNorm {
                x,
                gate,
                weight,
                dim,
                eps,
                out,
                rows,
            }) => launch!(
                self,
                pointwise::gated_norm::GatedNorm<R>,
                [rows, x.width / dim, 1],
                64,
                [
                    Rows = self.rows(x),
                    Rows = self.rows(gate),
                    Floats = self.array(weight),
                    f32 = eps,
                    Rows = self.rows(out),
                    usize = dim
                ]
            ),
            Call::Gate(backend::Gate {
                gating,
                x,
                gate,
                out,
                rows,
            }) => launch!(
                self,
                pointwise::gate::Gate<R>,
                [rows, out.width.div_ceil(128), 1],
                128,
                [
                    Rows = self.rows(x),
                    Rows = self.rows(gate),
                    Rows = self.rows(out),
                    usize = out.width
                ],
                gating
            ),
            Call::Argmax(backend::Argmax { logits, out, rows }) => launch!(
                self,
                pointwise::argmax::Argmax<R>,
                [rows, 1, 1],
                256,
                [
                    Rows = self.rows(logits),
                    Words = self.array(out),
                    usize = logits.width
                ]
            ),
            Call::Gemm(call @ backend::Gemm { weights, rows, .. }) => {
                self.with_best_tiles((weights.shape, rows.next_power_of_two()), rows, |tokens| {
                    self.gemm(call, tokens)
                })?
            }
            Call::Rotary(
                call @ backend::Rotary {
                    x,
                    norms,
                    eps,
                    angles,
                    out,
                    cache,
                    part,
                },
            ) => launch!(
                self,
                attention::rotary::Rotary<R>,
                [part.rows().len(), cache.heads.query + 2 * cache.heads.kv, 1],
                64,
                [
                    Rows = self.rows(x),
                    usize = call.keys(),
                    Floats = self.array(norms.unwrap_or(x.buffer)),
                    f32 = eps,
                    Rows = self.rows(angles),
                    usize = angles.width / 2,
                    Rows = self.rows(out),
                    Words = self.array(cache.buffer),
                    Step = self.step(part, 0),
                    Words = self.array(part.tables.blocks)
                ],
                paging(cache)?,
                norms.is_some()
            ),
            Call::Conv(backend::Conv {
                x,
                weight,
                states,
                out,
                part,
            }) => launch!(
                self,
                gdn::conv::Conv<R>,
                [
                    part.sequences().len(),
                    x.width.div_ceil(128),
                    (part.batch.longest_chunk as usize).div_ceil(RUN)
                ],
                64,
                [
                    Rows = self.rows(x),
                    Floats = self.array(weight),
                    Words = self.array(states.buffer),
                    Step = self.step(part, states.group),
                    Rows = self.rows(out)
                ],
                layout(states, states.window_dtype, states.window_offset())?
            ),
            Call::Attend(call) => self.attend(call)?,
            Call::Delta(call) => self.delta(call)?,
            Call::Experts(
                call @ Experts {
                    down,
                    rows,
                    top_k,
                    logits,
                    ..
                },
            ) => {
                let key = (down.shape, rows.next_power_of_two(), top_k);
                self.with_best_tiles(key, rows * top_k / logits.width, |tokens| {
                    self.experts(call, tokens)
                })?
            }
            Call::AllReduce(_) => return Err(BackendError::alone()),
        }
        Ok(())
    }

    fn gather(
        &self,
        words: ArrayArg<R>,
        [first, pitch, count]: [usize; 3],
        dtype: Dtype,
        indices: Column,
        out: View,
        rows: usize,
    ) {
        launch!(
            self,
            pointwise::gather::Gather<R>,
            [rows, out.width.div_ceil(128), 1],
            128,
            [
                Words = words,
                usize = first,
                usize = pitch,
                usize = count,
                Words = self.array(indices.buffer),
                usize = indices.offset,
                usize = indices.stride,
                Rows = self.rows(out),
                usize = out.width
            ],
            dtype
        );
    }

    /// Runs a product with about `tokens` to a matrix. `run` is told the tokens in a tile.
    fn with_best_tiles(
        &self,
        key: impl Hash,
        tokens: usize,
        run: impl Fn(usize) -> Result<()>,
    ) -> Result<()> {
        run(self.tuned(key, [8, 16, 32], if tokens > 8 { 32 } else { 8 }, &run)?)
    }

    fn product(&self, weights: Matrix, tokens: usize, grouped: bool) -> Product {
        Product {
            dtype: weights.shape.dtype(),
            tokens,
            tensor_cores: self.tensor_cores && tokens == 32,
            gated: false,
            grouped,
        }
    }

    fn gemm(
        &self,
        backend::Gemm {
            x,
            weights,
            out,
            rows,
        }: backend::Gemm,
        tile: usize,
    ) -> Result<()> {
        let unused = &self.matrices[weights.id][1];
        let tokens = TokensLaunch::new(array(unused), array(unused), rows, 1);
        self.multiply(
            self.rows(x),
            (tokens, rows.div_ceil(tile)),
            weights,
            self.rows(out),
            self.product(weights, tile, false),
        );
        Ok(())
    }

    fn multiply(
        &self,
        x: RowsLaunch<R>,
        (tokens, tiles): (TokensLaunch<R>, usize),
        Matrix { id, shape }: Matrix,
        out: RowsLaunch<R>,
        product: Product,
    ) {
        let ([words, scales], [block_rows, block_columns]) =
            (&self.matrices[id], shape.block.unwrap_or([1; 2]));
        let weights = WeightsLaunch::new(
            array(words),
            array(scales),
            shape.rows,
            shape.columns,
            block_rows,
            block_columns,
        );
        let (grid, width) = (
            [tiles, shape.rows.div_ceil(ROWS), 1],
            shape.rows / (1 + usize::from(product.gated)),
        );
        launch!(
            self,
            gemm::gemm::Gemm<R>,
            grid,
            128,
            [
                Rows = x,
                Tokens = tokens,
                Weights = weights,
                Rows = out,
                usize = width
            ],
            product
        );
    }

    fn experts(
        &self,
        Experts {
            x,
            logits,
            top_k,
            renormalize,
            first_expert,
            gate_up,
            down,
            out,
            rows,
        }: Experts,
        tile: usize,
    ) -> Result<()> {
        let (count, width, choices) = (down.shape.stack, down.shape.columns, rows * top_k);
        let product = self.product(down, tile, true);
        // Each expert that is chosen has at most one tile that is not full.
        let most_tiles = choices.min(choices / product.tokens + count);
        let (experts, weights, order, tiles) = (
            self.empty(choices)?,
            self.empty(choices)?,
            self.empty(choices)?,
            self.empty(3 * most_tiles)?,
        );
        let (activated, outputs) = (
            self.empty(choices * width)?,
            self.empty(choices * out.width)?,
        );
        launch!(
            self,
            routing::route::Route<R>,
            [rows, 1, 1],
            64,
            [
                Rows = self.rows(logits),
                usize = logits.width,
                usize = top_k,
                usize = first_expert,
                usize = count,
                Words = array(&experts),
                Floats = array(&weights)
            ],
            renormalize
        );
        launch!(
            self,
            routing::group::Group<R>,
            [1; 3],
            256,
            [
                Words = array(&experts),
                usize = choices,
                u32 = product.tokens as u32,
                Words = array(&order),
                Words = array(&tiles),
                usize = most_tiles
            ],
            count
        );
        let tokens = |fan_out| {
            (
                TokensLaunch::new(array(&tiles), array(&order), choices, fan_out),
                most_tiles,
            )
        };
        let gated = Product {
            gated: true,
            dtype: gate_up.shape.dtype(),
            ..product
        };
        self.multiply(
            self.rows(x),
            tokens(top_k),
            gate_up,
            dense(&activated, width),
            gated,
        );
        self.multiply(
            dense(&activated, width),
            tokens(1),
            down,
            dense(&outputs, out.width),
            product,
        );
        launch!(
            self,
            pointwise::combine::Combine<R>,
            [rows, out.width.div_ceil(128), 1],
            128,
            [
                Rows = dense(&outputs, out.width),
                Floats = array(&weights),
                usize = top_k,
                Rows = self.rows(out),
                usize = out.width
            ]
        );
        Ok(())
    }

    fn attend(
        &self,
        Attend {
            phase,
            queries,
            cache,
            out,
            part,
        }: Attend,
    ) -> Result<()> {
        let (Heads { query, kv, dim }, paging, rows) =
            (cache.heads, paging(cache)?, part.rows().len());
        let attend = |grid: [usize; 3], out| {
            launch!(
                self,
                attention::attention::Attention<R>,
                grid,
                QUERIES * KEYS,
                [
                    Rows = self.rows(queries),
                    Words = self.array(cache.buffer),
                    Step = self.step(part, 0),
                    Words = self.array(part.tables.blocks),
                    Rows = out
                ],
                paging,
                phase == Phase::Decode
            )
        };
        if phase == Phase::Prefill {
            attend(
                [
                    (part.batch.longest_chunk as usize * query / kv).div_ceil(QUERIES),
                    kv,
                    part.sequences().len(),
                ],
                self.rows(out),
            );
            return Ok(());
        }
        let splits = (part.batch.longest_context as usize)
            .div_ceil(128)
            .min(1024usize.div_ceil(rows * kv));
        let partials = self.empty(rows * query * splits * (dim + 2))?;
        attend(
            [rows * (query / kv).div_ceil(QUERIES), kv, splits],
            dense(&partials, dim + 2),
        );
        launch!(
            self,
            attention::merge::Merge<R>,
            [rows, query, 1],
            64,
            [
                Rows = dense(&partials, dim + 2),
                usize = splits,
                usize = dim,
                usize = part.first_row,
                Rows = self.rows(out)
            ]
        );
        Ok(())
    }

    fn delta(
        &self,
        call @ Delta {
            phase,
            x,
            gates,
            decay,
            states,
            out,
            part,
        }: Delta,
    ) -> Result<()> {
        let (gdn, sequences, longest) = (
            states.gdn,
            part.sequences().len(),
            part.batch.longest_chunk as usize,
        );
        // Wider keys would not leave a chunk in 32 KiB.
        if phase == Phase::Decode || gdn.key_dim > 128 {
            let inputs = InputsLaunch::new(self.rows(x), self.rows(gates), self.array(decay));
            launch!(
                self,
                gdn::decode::Decode<R>,
                [sequences, gdn.value_heads, gdn.value_dim.div_ceil(8)],
                64,
                [
                    Inputs = inputs,
                    Words = self.array(states.buffer),
                    Step = self.step(part, states.group),
                    Rows = self.rows(out)
                ],
                layout(states, states.dtype, 0)?
            );
            return Ok(());
        }
        // Many sequences fill a device as they are.
        let may_cut = sequences * gdn.value_heads <= 64
            && longest > 4 * CHUNK
            && (gdn.key_dim | gdn.value_dim).is_multiple_of(CHUNK);
        let key = (gdn, sequences, longest.next_power_of_two());
        let count = if may_cut {
            self.tuned(key, [1, 4, 16], 1, |count| self.scan(call, count, false))?
        } else {
            1
        };
        self.scan(call, count, true)
    }

    /// A prefill in `count` segments.
    fn scan(
        &self,
        Delta {
            x,
            gates,
            decay,
            states,
            out,
            part,
            ..
        }: Delta,
        count: usize,
        saves: bool,
    ) -> Result<()> {
        let (gdn, sequences, layout) = (
            states.gdn,
            part.sequences().len(),
            layout(states, states.dtype, 0)?,
        );
        let (span, rows) = (
            (part.batch.longest_chunk as usize)
                .div_ceil(count)
                .next_multiple_of(CHUNK),
            gdn.value_dim + gdn.key_dim,
        );
        let numbers = self.empty(if count > 1 {
            sequences * gdn.value_heads * count * rows * gdn.key_dim
        } else {
            1
        })?;
        let segments =
            |saves: bool| SegmentsLaunch::new(array(&numbers), count, span, saves.into());
        let pass = |pass: Pass, cubes: usize| {
            launch!(
                self,
                gdn::prefill::Prefill<R>,
                [sequences, gdn.value_heads, cubes],
                CHUNK * CHUNK,
                [
                    Inputs = InputsLaunch::new(self.rows(x), self.rows(gates), self.array(decay)),
                    Words = self.array(states.buffer),
                    Step = self.step(part, states.group),
                    Segments = segments(saves && pass != Pass::Summarize),
                    Rows = self.rows(out)
                ],
                layout,
                pass
            )
        };
        if count > 1 {
            pass(Pass::Summarize, (count - 1) * rows / CHUNK);
            launch!(
                self,
                gdn::join::Join<R>,
                [sequences, gdn.value_heads, gdn.value_dim],
                gdn.key_dim,
                [
                    Words = self.array(states.buffer),
                    Step = self.step(part, states.group),
                    Segments = segments(false)
                ],
                layout
            );
        }
        pass(
            if count > 1 {
                Pass::Segment
            } else {
                Pass::Whole
            },
            count * gdn.value_dim.div_ceil(CHUNK),
        );
        Ok(())
    }
}
