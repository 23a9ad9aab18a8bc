//! A tiny valid step with a call of every kind. No buffer has room to spare, so any overreach leaves its buffer.

use twinfer_kernels_cpu::{Cpu, Reference};
use twinfer_model::backend::*;
use twinfer_model::{Dtype, Gdn, Heads};

pub(crate) const ROWS: usize = 8;
const HIDDEN: usize = 8;
const EXPERTS: usize = 3;
const EXPERT_WIDTH: usize = 4;
const EPS: f32 = 1e-6;
const HEADS: Heads = Heads {
    query: 2,
    kv: 1,
    dim: 4,
};
const GDN: Gdn = Gdn {
    key_heads: 1,
    value_heads: 2,
    key_dim: 2,
    value_dim: 2,
    conv_kernel: 3,
};
const BLOCK_SIZE: usize = 4;
const KV_PAGES: usize = 6;
const STATE_PAGES: usize = 5;

pub(crate) fn backends() -> [Box<dyn Backend>; 3] {
    [
        Box::new(Reference::default()),
        Box::new(Cpu::new(Dtype::F32).unwrap()),
        Box::new(Cpu::new(Dtype::Bf16).unwrap()),
    ]
}

/// A decode in row 0, a decode with a draft in rows 1 and 2, and a prefill in the rest.
pub(crate) fn segments() -> Vec<Segment> {
    let segment = |start, tokens: u32, samples, blocks: &[u32], read: u32, save: u32| Segment {
        start,
        tokens: (0..tokens).collect(),
        samples,
        blocks: blocks.into(),
        read: vec![read],
        saves: vec![(tokens, vec![save])],
    };
    vec![
        segment(5, 1, 1, &[1, 2], 1, 1),
        segment(2, 2, 2, &[3], 2, 3),
        segment(0, 5, 1, &[4, 5], 0, 4),
    ]
}

pub(crate) struct TinyStep {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) tables: Tables,
    pub(crate) embed: Embed,
    pub(crate) norm: Norm,
    pub(crate) gemm: Gemm,
    pub(crate) rotary: Rotary,
    pub(crate) attend: Attend,
    pub(crate) conv: Conv,
    pub(crate) delta: Delta,
    pub(crate) gated_norm: GatedNorm,
    pub(crate) gate: Gate,
    pub(crate) experts: Experts,
    pub(crate) select: Select,
    pub(crate) argmax: Argmax,
    pub(crate) all_reduce: AllReduce,
}

struct Allocator<'a>(&'a mut dyn Backend);

impl Allocator<'_> {
    fn floats(&mut self, count: usize) -> Buffer {
        self.0.upload(&Dtype::F32.noise(count, 1.0, 0)).unwrap()
    }

    fn rows(&mut self, width: usize) -> View {
        View::new(self.floats(ROWS * width), Dtype::F32, width)
    }

    fn matrix(
        &mut self,
        stack: usize,
        rows: usize,
        columns: usize,
        block: Option<[usize; 2]>,
    ) -> Matrix {
        let shape = MatrixShape {
            stack,
            rows,
            columns,
            block,
        };
        let data = &shape.dtype().noise(stack * rows * columns, 1.0, 0);
        let scales = &vec![1.0; shape.scales().iter().product()];
        self.0
            .load(&HostMatrix {
                shape,
                data,
                scales,
            })
            .unwrap()
    }

    fn cache(&mut self) -> KvCache {
        let dtype = Dtype::Bf16;
        let page_bytes = 2 * HEADS.kv * BLOCK_SIZE * HEADS.dim * dtype.width();
        let buffer = self.0.alloc(KV_PAGES * page_bytes).unwrap();
        KvCache {
            buffer,
            dtype,
            page_bytes,
            block_size: BLOCK_SIZE,
            heads: HEADS,
        }
    }

    fn states(&mut self) -> States {
        let numbers = GDN.state_len() + (GDN.conv_kernel - 1) * GDN.channels();
        States {
            buffer: self.floats(STATE_PAGES * numbers),
            dtype: Dtype::F32,
            window_dtype: Dtype::F32,
            page_bytes: numbers * Dtype::F32.width(),
            group: 0,
            gdn: GDN,
        }
    }
}

impl TinyStep {
    pub(crate) fn on(mut backend: Box<dyn Backend>) -> Self {
        let tables = Tables::new(&mut *backend, 1, [ROWS, 3, 5]).unwrap();
        let step = tables.write(&mut *backend, &segments()).unwrap();
        let part = step.all;
        let rows = ROWS;
        let mut new = Allocator(&mut *backend);
        let [x, gate, residual, out] = [HIDDEN; 4].map(|width| new.rows(width));
        let weight = new.floats(HIDDEN);
        let logits = new.rows(EXPERTS);
        let cache = new.cache();
        let states = new.states();
        Self {
            tables,
            embed: Embed {
                table: new.matrix(1, 3, HIDDEN, None),
                tokens: tables.tokens(),
                out,
                rows,
            },
            norm: Norm {
                x,
                residual,
                first: false,
                weight,
                eps: EPS,
                out,
                rows,
            },
            gemm: Gemm {
                x,
                weights: new.matrix(1, HIDDEN, HIDDEN, Some([4, 4])),
                out,
                rows,
            },
            rotary: Rotary {
                x: new.rows((HEADS.query + 2 * HEADS.kv) * HEADS.dim),
                norms: Some(weight),
                eps: EPS,
                angles: new.rows(HEADS.dim),
                out,
                cache,
                part,
            },
            attend: Attend {
                phase: Phase::Prefill,
                queries: x,
                cache,
                out,
                part,
            },
            conv: Conv {
                x,
                weight: new.floats(GDN.conv_kernel * GDN.channels()),
                states,
                out,
                part,
            },
            delta: Delta {
                phase: Phase::Decode,
                x,
                gates: new.rows(2 * GDN.value_heads),
                decay: new.floats(2 * GDN.value_heads),
                states,
                out: new.rows(GDN.values()),
                part,
            },
            gated_norm: GatedNorm {
                x,
                gate,
                weight,
                dim: HIDDEN,
                eps: EPS,
                out,
                rows,
            },
            gate: Gate {
                gating: Gating::Silu,
                x,
                gate,
                out,
                rows,
            },
            experts: Experts {
                x,
                logits,
                top_k: 2,
                renormalize: true,
                first_expert: 1,
                gate_up: new.matrix(EXPERTS - 1, 2 * EXPERT_WIDTH, HIDDEN, None),
                down: new.matrix(EXPERTS - 1, HIDDEN, EXPERT_WIDTH, None),
                out,
                rows,
            },
            select: Select {
                x,
                indices: tables.selected(),
                out,
                rows: step.samples,
            },
            argmax: Argmax {
                logits,
                out: new.floats(ROWS),
                rows,
            },
            all_reduce: AllReduce {
                x,
                out,
                rows,
                ranks: 2,
            },
            backend,
        }
    }

    /// All but the all-reduce, which no lone backend runs.
    pub(crate) fn calls(&self) -> Vec<Call> {
        vec![
            Call::Embed(self.embed),
            Call::Norm(self.norm),
            Call::Gemm(self.gemm),
            Call::Rotary(self.rotary),
            Call::Attend(self.attend),
            Call::Conv(self.conv),
            Call::Delta(self.delta),
            Call::GatedNorm(self.gated_norm),
            Call::Gate(self.gate),
            Call::Experts(self.experts),
            Call::Select(self.select),
            Call::Argmax(self.argmax),
        ]
    }

    pub(crate) fn set_word(&mut self, buffer: Buffer, word: usize, value: u32) -> Result<()> {
        self.backend
            .write_at(buffer, word * size_of::<u32>(), &value.to_le_bytes())
    }
}
