//! How each operation is set up.

use std::fmt;

use twinfer_model::backend::*;
use twinfer_model::{Dtype, Gdn, Heads, Op, Pointwise, Ragged, WeightFormat};

use super::rig::{POISON, Rig};

/// For each sequence, the tokens already cached and the new ones.
pub(super) type Chunks = Vec<(u32, u32)>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Paging {
    pub(super) heads: Heads,
    pub(super) dtype: Dtype,
    pub(super) block_size: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Fixture {
    Pointwise {
        kind: Pointwise,
        rows: usize,
        width: usize,
    },
    Gemm {
        rows: usize,
        shape: MatrixShape,
        float_out: bool,
    },
    /// `shape` is that of the down projections. With `skewed`, every token picks expert 1 and none the last two.
    /// Other ranks have `others` experts before these, and as many after them.
    Experts {
        rows: usize,
        shape: MatrixShape,
        top_k: usize,
        renormalize: bool,
        skewed: bool,
        others: usize,
    },
    Rotary {
        paging: Paging,
        rotated: usize,
        hybrid: bool,
        chunks: Chunks,
    },
    Attend {
        paging: Paging,
        phase: Phase,
        chunks: Chunks,
    },
    Conv {
        gdn: Gdn,
        phase: Phase,
        chunks: Chunks,
    },
    /// `decay` is `exp(A_log)` of the head that forgets fastest.
    Delta {
        gdn: Gdn,
        dtype: Dtype,
        phase: Phase,
        chunks: Chunks,
        decay: f32,
    },
}

impl Fixture {
    pub(super) fn of(op: Op) -> Option<Self> {
        let block = |weights| (weights != WeightFormat::Bf16).then_some([128; 2]);
        let even = |sequences: u32, context: u64, tokens: u32| {
            vec![
                (
                    (context - u64::from(tokens)).div_ceil(sequences.into()) as u32,
                    tokens / sequences
                );
                sequences as usize
            ]
        };
        let attend = |heads, dtype, phase, batch: Ragged| {
            let chunks = even(batch.sequences, batch.context, batch.tokens);
            Self::Attend {
                paging: Paging {
                    heads,
                    dtype,
                    block_size: 64,
                },
                phase,
                chunks,
            }
        };
        let delta = |gdn, dtype, phase, sequences: u32, tokens: u32| Self::Delta {
            gdn,
            dtype,
            phase,
            chunks: even(sequences, (tokens + sequences).into(), tokens),
            decay: 0.1,
        };
        Some(match op {
            Op::Gemm { m, n, k, weights } => Self::Gemm {
                rows: m as usize,
                shape: MatrixShape {
                    stack: 1,
                    rows: n,
                    columns: k,
                    block: block(weights),
                },
                float_out: false,
            },
            Op::Experts {
                tokens,
                hidden,
                width,
                experts,
                top_k,
                weights,
                ..
            } => {
                let shape = MatrixShape {
                    stack: experts,
                    rows: hidden,
                    columns: width,
                    block: block(weights),
                };
                Self::Experts {
                    rows: tokens as usize,
                    shape,
                    top_k,
                    renormalize: true,
                    skewed: false,
                    others: 0,
                }
            }
            Op::AttentionDecode {
                heads,
                cache,
                batch,
            } => attend(heads, cache, Phase::Decode, batch),
            Op::AttentionPrefill {
                heads,
                cache,
                batch,
            } => attend(heads, cache, Phase::Prefill, batch),
            Op::GdnDecode {
                gdn,
                state,
                sequences,
                tokens,
            } => delta(gdn, state, Phase::Decode, sequences, tokens),
            Op::GdnPrefill {
                gdn,
                state,
                sequences,
                tokens,
                ..
            } => delta(gdn, state, Phase::Prefill, sequences, tokens),
            Op::Conv {
                channels,
                sequences,
                tokens,
            } => {
                let gdn = Gdn {
                    key_heads: 1,
                    value_heads: 1,
                    key_dim: 4,
                    value_dim: channels - 8,
                    conv_kernel: 4,
                };
                Self::Conv {
                    gdn,
                    phase: Phase::Prefill,
                    chunks: even(sequences, (tokens + sequences).into(), tokens),
                }
            }
            Op::Pointwise { kind, rows, width } if kind != Pointwise::Rotary => Self::Pointwise {
                kind,
                rows: rows as usize,
                width,
            },
            _ => return None,
        })
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Pointwise { kind, .. } => match kind {
                Pointwise::Embed => "embed",
                Pointwise::Norm => "norm",
                Pointwise::OutputGate => "output_gate",
                Pointwise::GatedNorm => "gated_norm",
                Pointwise::Swiglu => "swiglu",
                Pointwise::SharedAdd => "shared_add",
                Pointwise::Select => "select",
                _ => "argmax",
            },
            Self::Gemm { .. } => "gemm",
            Self::Experts { .. } => "moe",
            Self::Rotary { .. } => "rotary",
            Self::Attend {
                phase: Phase::Decode,
                ..
            } => "attention_decode",
            Self::Attend { .. } => "attention_prefill",
            Self::Conv { .. } => "gdn_conv",
            Self::Delta {
                phase: Phase::Decode,
                ..
            } => "gdn_decode",
            Self::Delta { .. } => "gdn_prefill",
        }
    }

    /// Whether a fast kernel feeds the result of one product to another.
    pub(super) fn rounds_inside(&self) -> bool {
        matches!(
            self,
            Self::Experts { .. }
                | Self::Attend { .. }
                | Self::Delta {
                    phase: Phase::Prefill,
                    ..
                }
        )
    }

    pub(super) fn build(&self, rig: &mut Rig) -> Result<Call> {
        Ok(match *self {
            Self::Pointwise { kind, rows, width } => pointwise(rig, kind, rows, width)?,
            Self::Gemm {
                rows,
                shape,
                float_out,
            } => {
                let out = rig.output(
                    "out",
                    if float_out { Dtype::F32 } else { rig.storage },
                    [rows, shape.rows],
                    &[],
                )?;
                Call::Gemm(Gemm {
                    x: rig.input(rows, shape.columns, 1.0)?,
                    weights: rig.matrix(shape)?,
                    out,
                    rows,
                })
            }
            Self::Experts {
                rows,
                shape,
                top_k,
                renormalize,
                skewed,
                others: first_expert,
            } => {
                let all = shape.stack + 2 * first_expert;
                let mut logits = rig.values(rows * all, 2.0);
                for row in logits.chunks_mut(all).filter(|_| skewed) {
                    (row[1], row[shape.stack - 2], row[shape.stack - 1]) = (2.5, -9.0, -9.0);
                }
                let gate_up = rig.matrix(MatrixShape {
                    rows: 2 * shape.columns,
                    columns: shape.rows,
                    ..shape
                })?;
                let (x, logits, out) = (
                    rig.input(rows, shape.rows, 2.0)?,
                    rig.floats(&logits, all)?,
                    rig.result(rows, shape.rows)?,
                );
                Call::Experts(Experts {
                    x,
                    logits,
                    top_k,
                    renormalize,
                    first_expert,
                    gate_up,
                    down: rig.matrix(shape)?,
                    out,
                    rows,
                })
            }
            Self::Rotary {
                paging,
                rotated,
                hybrid,
                ref chunks,
            } => {
                let (Heads { query, kv, dim }, (cache, part)) = (
                    paging.heads,
                    cache(rig, paging, Phase::Prefill, chunks, false)?,
                );
                let rows = part.rows().end;
                let turns = rig.values(rows * rotated / 2, 3.0);
                let both = |row: &[f32]| {
                    Vec::from_iter(
                        row.iter()
                            .map(|turn| turn.cos())
                            .chain(row.iter().map(|turn| turn.sin())),
                    )
                };
                let angles = rig.floats(
                    &turns.chunks(rotated / 2).flat_map(both).collect::<Vec<_>>(),
                    rotated,
                )?;
                let x = rig.input(
                    rows,
                    (query * (1 + usize::from(hybrid)) + 2 * kv) * dim,
                    2.0,
                )?;
                let norms = hybrid.then(|| rig.vector(2 * dim)).transpose()?;
                Call::Rotary(Rotary {
                    x,
                    norms,
                    eps: 1e-6,
                    angles,
                    out: rig.result(rows, query * dim)?,
                    cache,
                    part,
                })
            }
            Self::Attend {
                paging,
                phase,
                ref chunks,
            } => {
                let ((cache, part), width) = (
                    cache(rig, paging, phase, chunks, true)?,
                    paging.heads.query * paging.heads.dim,
                );
                let (queries, out) = (
                    rig.input(part.rows().end, width, 4.0)?,
                    rig.result(part.rows().end, width)?,
                );
                Call::Attend(Attend {
                    phase,
                    queries,
                    cache,
                    out,
                    part,
                })
            }
            Self::Conv {
                gdn,
                phase,
                ref chunks,
            } => {
                let ((states, parts), width) =
                    (states(rig, gdn, Dtype::F32, phase, chunks)?, gdn.channels());
                let (x, out) = (
                    rig.input(parts.all.rows().end, width, 2.0)?,
                    rig.result(parts.all.rows().end, width)?,
                );
                Call::Conv(Conv {
                    x,
                    weight: rig.vector(gdn.conv_kernel * width)?,
                    states,
                    out,
                    part: parts.all,
                })
            }
            Self::Delta {
                gdn,
                dtype,
                phase,
                ref chunks,
                decay,
            } => {
                let ((states, parts), heads) =
                    (states(rig, gdn, dtype, phase, chunks)?, gdn.value_heads);
                let part = if phase == Phase::Decode {
                    parts.decodes
                } else {
                    parts.prefills
                };
                let rows = part.rows().end;
                let rates = (1..=heads).map(|head| -decay * head as f32 / heads as f32);
                let (decay, gates) = (
                    Vec::from_iter(rates.chain(rig.values(heads, 1.0))),
                    rig.values(rows * 2 * heads, 3.0),
                );
                let (decay, gates) = (
                    rig.floats(&decay, heads)?.buffer,
                    rig.floats(&gates, 2 * heads)?,
                );
                let (x, out) = (
                    rig.input(rows, gdn.channels(), 1.0)?,
                    rig.result(rows, gdn.values())?,
                );
                Call::Delta(Delta {
                    phase,
                    x,
                    gates,
                    decay,
                    states,
                    out,
                    part,
                })
            }
        })
    }
}

fn pointwise(rig: &mut Rig, kind: Pointwise, rows: usize, width: usize) -> Result<Call> {
    let records: Vec<u32> = rig
        .scattered(rows)
        .into_iter()
        .flat_map(|row| [u32::MAX, row - 1])
        .collect();
    let indices = Column {
        buffer: rig.backend.upload(bytemuck::cast_slice(&records))?,
        offset: 1,
        stride: 2,
    };
    let (x, gate, mut start) = (
        rig.input(rows, width, 2.0)?,
        rig.input(rows, width, 6.0)?,
        rig.values(rows * width, 2.0),
    );
    Ok(match kind {
        Pointwise::Embed => {
            // The last token is another rank's.
            let table = rig.matrix(MatrixShape {
                stack: 1,
                rows: rows.max(2) - 1,
                columns: width,
                block: None,
            })?;
            Call::Embed(Embed {
                table,
                tokens: indices,
                out: rig.result(rows, width)?,
                rows,
            })
        }
        Pointwise::Norm => {
            // An odd number of rows stands for a model's first norm, which must not read the residual.
            let first = rows % 2 == 1;
            let residual = rig.output(
                "residual",
                Dtype::F32,
                [rows, width],
                if first { &[] } else { &start },
            )?;
            Call::Norm(Norm {
                x,
                residual,
                first,
                weight: rig.vector(width)?,
                eps: 0.01,
                out: rig.result(rows, width)?,
                rows,
            })
        }
        Pointwise::GatedNorm => {
            let dim = if width.is_multiple_of(128) {
                128
            } else {
                width / 2
            };
            Call::GatedNorm(GatedNorm {
                x,
                gate,
                weight: rig.vector(dim)?,
                dim,
                eps: 0.01,
                out: rig.result(rows, width)?,
                rows,
            })
        }
        Pointwise::OutputGate => Call::Gate(Gate {
            gating: Gating::Sigmoid,
            x,
            gate,
            out: rig.result(rows, width)?,
            rows,
        }),
        Pointwise::Swiglu => Call::Gate(Gate {
            gating: Gating::Silu,
            x,
            gate,
            out: rig.result(rows, width)?,
            rows,
        }),
        Pointwise::SharedAdd => {
            let out = rig.output("out", rig.storage, [rows, width], &start)?;
            Call::Gate(Gate {
                gating: Gating::AddScaled,
                x,
                gate: gate.columns(0, 1),
                out,
                rows,
            })
        }
        Pointwise::Select => Call::Select(Select {
            x,
            indices,
            out: rig.result(rows, width)?,
            rows,
        }),
        _ => {
            // The first row has a NaN and a tie, and the last has its best at the very end.
            (
                start[0],
                start[width / 2],
                start[width - 2],
                start[rows * width - 1],
            ) = (f32::NAN, 9.0, 9.0, 8.0);
            Call::Argmax(Argmax {
                logits: rig.floats(&start, width)?,
                out: rig.indices(rows)?,
                rows,
            })
        }
    })
}

/// Prefills get a decode in front of them, so that their rows and sequences do not begin at 0.
fn segments(phase: Phase, chunks: &Chunks) -> Vec<Segment> {
    let lead = (phase == Phase::Prefill && chunks[0].1 > 1).then_some((0, 1));
    let segment = |(start, count): (u32, u32)| {
        let samples = if phase == Phase::Decode { count } else { 0 };
        Segment {
            start,
            tokens: vec![0; count as usize],
            samples,
            ..Segment::default()
        }
    };
    lead.into_iter()
        .chain(chunks.iter().copied())
        .map(segment)
        .collect()
}

fn write(rig: &mut Rig, segments: &[Segment]) -> Result<StepParts> {
    let total = |count: fn(&Segment) -> usize| segments.iter().map(count).sum();
    let sizes = [
        total(|segment| segment.tokens.len()),
        segments.len(),
        total(|segment| segment.blocks.len()),
    ];
    Tables::new(rig.backend, 2, sizes)?.write(rig.backend, segments)
}

/// Scattered pages of poison, which hold each sequence's context if `filled`.
fn cache(
    rig: &mut Rig,
    Paging {
        heads,
        dtype,
        block_size,
    }: Paging,
    phase: Phase,
    chunks: &Chunks,
    filled: bool,
) -> Result<(KvCache, SequenceRange)> {
    let (mut segments, vector) = (segments(phase, chunks), heads.dim * dtype.width());
    let context = |segment: &Segment| segment.start as usize + segment.tokens.len();
    let mut pages = rig.scattered(
        segments
            .iter()
            .map(|segment| context(segment).div_ceil(block_size))
            .sum(),
    );
    let page_bytes = 2 * heads.kv * block_size * vector;
    let mut bytes = vec![POISON; (pages.len() + 1) * page_bytes];
    let (buffer, noise) = (
        rig.backend.alloc(bytes.len())?,
        rig.noise(dtype, bytes.len() / dtype.width(), 2.0),
    );
    let cache = KvCache {
        buffer,
        dtype,
        page_bytes,
        block_size,
        heads,
    };
    for segment in &mut segments {
        segment.blocks = pages.split_off(pages.len() - context(segment).div_ceil(block_size));
        for (position, head) in (0..context(segment))
            .flat_map(|position| (0..heads.kv).map(move |head| (position, head)))
        {
            let key = cache.key_at(&segment.blocks, position, head);
            for at in [key, key + cache.value_offset()]
                .into_iter()
                .filter(|_| filled)
            {
                bytes[at..at + vector].copy_from_slice(&noise[at..at + vector]);
            }
        }
    }
    rig.backend.write(buffer, &bytes)?;
    if !filled {
        rig.watch(
            "cache",
            buffer,
            dtype,
            heads.dim,
            std::iter::once(0..bytes.len()),
        );
    }
    let parts = write(rig, &segments)?;
    Ok((
        cache,
        if !filled {
            parts.all
        } else if phase == Phase::Decode {
            parts.decodes
        } else {
            parts.prefills
        },
    ))
}

/// Sequences take turns to update their state in place and to move it. A decode saves after each token, and a long
/// prefill also after its first chunk.
fn states(
    rig: &mut Rig,
    gdn: Gdn,
    dtype: Dtype,
    phase: Phase,
    chunks: &Chunks,
) -> Result<(States, StepParts)> {
    let (mut segments, window) = (
        segments(phase, chunks),
        (gdn.conv_kernel - 1) * gdn.channels(),
    );
    let stops = |segment: &Segment| {
        let count = segment.tokens.len() as u32;
        (1..=count).rev().filter(move |&after| {
            after == count || phase == Phase::Decode || after == GDN_CHUNK as u32
        })
    };
    let mut pages = rig.scattered(
        segments
            .iter()
            .map(|segment| 1 + stops(segment).count())
            .sum(),
    );
    let (state_bytes, window_bytes) = (gdn.state_len() * dtype.width(), window * rig.mode.width());
    let page_bytes = (state_bytes + window_bytes).next_multiple_of(16) + 16;
    let mut bytes = vec![POISON; (pages.len() + 1) * page_bytes];
    for (index, segment) in segments.iter_mut().enumerate() {
        let own = pages.split_off(pages.len() - 1 - stops(segment).count());
        if segment.start > 0 {
            let content = [
                rig.noise(dtype, gdn.state_len(), 0.3),
                rig.noise(rig.mode, window, 2.0),
            ]
            .concat();
            bytes[own[0] as usize * page_bytes..][..content.len()].copy_from_slice(&content);
            segment.read = vec![u32::MAX, own[0]];
        }
        segment.saves = stops(segment)
            .zip(&own[index % 2..])
            .map(|(after, &page)| (after, vec![u32::MAX, page]))
            .collect();
    }
    let (buffer, starts) = (
        rig.backend.upload(&bytes)?,
        (0..bytes.len()).step_by(page_bytes),
    );
    rig.watch(
        "state",
        buffer,
        dtype,
        gdn.key_dim * gdn.value_dim,
        starts.clone().map(|at| at..at + state_bytes),
    );
    rig.watch(
        "window",
        buffer,
        rig.mode,
        gdn.channels(),
        starts.map(|at| at + state_bytes..at + state_bytes + window_bytes),
    );
    Ok((
        States {
            buffer,
            dtype,
            window_dtype: rig.mode,
            page_bytes,
            group: 1,
            gdn,
        },
        write(rig, &segments)?,
    ))
}

impl fmt::Display for Fixture {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let batch = |chunks: &Chunks| match chunks[..] {
            [(start, count), ..] if chunks.iter().all(|chunk| *chunk == chunks[0]) => {
                format!("{} x {count} tokens after {start}", chunks.len())
            }
            _ => format!(
                "tokens {}",
                chunks
                    .iter()
                    .map(|(start, count)| format!("{start}+{count}"))
                    .collect::<Vec<_>>()
                    .join(" ")
            ),
        };
        let format = |shape: &MatrixShape| {
            shape.block.map_or("bf16".into(), |[rows, columns]| {
                format!("fp8 in {rows}x{columns} blocks")
            })
        };
        match self {
            Self::Pointwise { rows, width, .. } => write!(f, "{rows} x {width}"),
            Self::Gemm { rows, shape, .. } => {
                write!(
                    f,
                    "{rows} x {} x {}, {}",
                    shape.rows,
                    shape.columns,
                    format(shape)
                )
            }
            Self::Experts {
                rows,
                shape,
                top_k,
                skewed,
                others,
                ..
            } => {
                let elsewhere = if *others > 0 {
                    format!(" and {} on other ranks", 2 * others)
                } else {
                    String::new()
                };
                let (
                    skew,
                    MatrixShape {
                        stack,
                        rows: hidden,
                        columns,
                        ..
                    },
                ) = (if *skewed { ", skewed" } else { "" }, shape);
                write!(
                    f,
                    "{rows} tokens, top {top_k} of {stack}{elsewhere}{skew}, {hidden} x {columns}, {}",
                    format(shape)
                )
            }
            Self::Rotary { paging, chunks, .. } | Self::Attend { paging, chunks, .. } => {
                let Paging {
                    heads: Heads { query, kv, dim },
                    dtype,
                    block_size,
                } = paging;
                write!(
                    f,
                    "{query}/{kv} heads of {dim}, {dtype} pages of {block_size}, {}",
                    batch(chunks)
                )
            }
            Self::Conv { gdn, chunks, .. } => {
                write!(f, "{} channels, {}", gdn.channels(), batch(chunks))
            }
            Self::Delta {
                gdn:
                    Gdn {
                        key_heads,
                        value_heads,
                        key_dim,
                        value_dim,
                        ..
                    },
                dtype,
                chunks,
                decay,
                ..
            } => {
                write!(
                    f,
                    "{key_heads}/{value_heads} heads of {key_dim}/{value_dim}, {dtype} state, decay {decay}, {}",
                    batch(chunks)
                )
            }
        }
    }
}
