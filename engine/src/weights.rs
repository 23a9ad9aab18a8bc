//! Each architecture's tensors, by name, and one rank's slice of them.

use std::ops::Range;

use twinfer_model::backend::{Buffer, Matrix};
use twinfer_model::{Architecture, Gdn, Mixer, Mlp, Moe, Shard, WeightFormat};

use crate::loader::{Loader, Piece};
use crate::{EngineError, Result};

pub(crate) struct Weights {
    pub(crate) embedding: Matrix,
    pub(crate) head: Matrix,
    pub(crate) norm: Buffer,
    pub(crate) layers: Vec<LayerWeights>,
    pub(crate) drafter: Option<Drafter>,
}

/// The MTP head.
pub(crate) struct Drafter {
    pub(crate) embedding_norm: Buffer,
    pub(crate) hidden_norm: Buffer,
    /// This rank's columns of the projection from both.
    pub(crate) join: Matrix,
    pub(crate) layer: LayerWeights,
    pub(crate) norm: Buffer,
}

pub(crate) struct LayerWeights {
    pub(crate) mixer_norm: Buffer,
    pub(crate) mixer: MixerWeights,
    pub(crate) mlp_norm: Buffer,
    pub(crate) mlp: MlpWeights,
}

pub(crate) enum MixerWeights {
    /// `input` gives the queries, their gates if there are any, the keys and the values.
    Attention {
        input: Matrix,
        norms: Option<Buffer>,
        output: Matrix,
    },
    /// `input` gives the queries, keys, values and `z`, and `gates` gives `b` and `a`.
    Gdn {
        input: Matrix,
        gates: Matrix,
        conv: Buffer,
        decay: Buffer,
        norm: Buffer,
        output: Matrix,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Dense {
    pub(crate) gate_up: Matrix,
    pub(crate) down: Matrix,
}

#[expect(clippy::large_enum_variant, reason = "there is one to a layer")]
pub(crate) enum MlpWeights {
    Dense(Dense),
    /// `shared` is the shared expert and its gate.
    Moe {
        router: Matrix,
        experts: Dense,
        shared: Option<(Dense, Matrix)>,
    },
}

struct Reader<'a, 'b> {
    loader: &'a mut Loader<'b>,
    shard: &'a Shard,
    rank: usize,
}

fn piece(name: &str, shape: [usize; 2], rows: Range<usize>) -> Piece {
    Piece {
        name: format!("{name}.weight"),
        shape: shape.into(),
        rows,
        width: shape[1],
    }
}

fn span(start: usize, len: usize) -> Range<usize> {
    start..start + len
}

impl Weights {
    pub(crate) fn load(
        loader: &mut Loader,
        shard: &Shard,
        rank: usize,
        drafts: bool,
    ) -> Result<Self> {
        let nested = "model.language_model";
        let prefix = if loader.contains(&format!("{nested}.norm.weight")) {
            nested
        } else {
            "model"
        };
        let (model, mut reader) = (
            &shard.model,
            Reader {
                loader,
                shard,
                rank,
            },
        );
        let words = shard.words_of(rank);
        if words.is_empty() {
            return Err(EngineError::Unsupported(format!(
                "{} words on {} ranks",
                model.vocab, shard.ranks
            )));
        }
        // The largest matrices go first, while there is room for their mapped copies.
        let mut table = |name: &str| {
            reader.rows(
                &[piece(name, [model.vocab, model.hidden], words.clone())],
                WeightFormat::Bf16,
            )
        };
        let embedding = table(&format!("{prefix}.embed_tokens"))?;
        let head = if model.tied_embeddings {
            embedding
        } else {
            table("lm_head")?
        };
        if embedding.shape.block.is_some() {
            return Err(EngineError::Unsupported("an embedding in FP8".into()));
        }
        let layers = model.layers.iter().enumerate().map(|(index, layer)| {
            reader.layer(&format!("{prefix}.layers.{index}"), layer.mixer, layer.mlp)
        });
        let layers = layers.collect::<Result<_>>()?;
        let norm = reader.norm(&[format!("{prefix}.norm")], model.hidden)?;
        Ok(Self {
            embedding,
            head,
            norm,
            layers,
            drafter: drafts.then(|| reader.drafter()).transpose()?,
        })
    }
}

impl Reader<'_, '_> {
    fn drafter(&mut self) -> Result<Drafter> {
        let (hidden, layer) = (
            self.shard.model.hidden,
            self.shard.drafter().model.layers[0],
        );
        let mut norm = |name: &str| self.norm(&[format!("mtp.{name}")], hidden);
        Ok(Drafter {
            embedding_norm: norm("pre_fc_norm_embedding")?,
            hidden_norm: norm("pre_fc_norm_hidden")?,
            norm: norm("norm")?,
            join: self.back("mtp.fc", 2 * hidden / self.shard.ranks, WeightFormat::Bf16)?,
            layer: self.layer("mtp.layers.0", layer.mixer, layer.mlp)?,
        })
    }

    /// This rank's `len` of something that the ranks split evenly.
    fn own(&self, len: usize) -> Range<usize> {
        span(self.rank * len, len)
    }

    /// Projections from the hidden state, joined.
    fn rows(&mut self, pieces: &[Piece], format: WeightFormat) -> Result<Matrix> {
        self.loader
            .matrix(pieces, 0..self.shard.model.hidden, 1, format)
    }

    /// A projection back to the hidden state, from this rank's `width` inputs.
    fn back(&mut self, name: &str, width: usize, format: WeightFormat) -> Result<Matrix> {
        let hidden = self.shard.model.hidden;
        self.loader.matrix(
            &[piece(name, [hidden, width * self.shard.ranks], 0..hidden)],
            self.own(width),
            1,
            format,
        )
    }

    /// The weights of some norms, one after another.
    fn norm(&mut self, names: &[String], width: usize) -> Result<Buffer> {
        let (mut all, offset) = (
            Vec::new(),
            f32::from(self.shard.model.architecture.is_hybrid_family()),
        );
        for name in names {
            all.extend(
                self.loader
                    .floats(&format!("{name}.weight"), &[width], 1.0 - offset)?
                    .iter()
                    .map(|weight| weight + offset),
            );
        }
        self.loader.upload(&all)
    }

    fn layer(&mut self, name: &str, mixer: Mixer, mlp: Mlp) -> Result<LayerWeights> {
        let (shard, mlp_name) = (self.shard, format!("{name}.mlp"));
        Ok(LayerWeights {
            mixer_norm: self.norm(&[format!("{name}.input_layernorm")], shard.model.hidden)?,
            mixer: match shard
                .gdn
                .zip(shard.model.gdn)
                .filter(|_| mixer == Mixer::Gdn)
            {
                Some((own, whole)) => self.gdn(&format!("{name}.linear_attn"), own, whole)?,
                None => self.attention(&format!("{name}.self_attn"))?,
            },
            mlp_norm: self.norm(
                &[format!("{name}.post_attention_layernorm")],
                shard.model.hidden,
            )?,
            mlp: match shard.moe.filter(|_| mlp == Mlp::Moe) {
                Some(moe) => self.moe(&mlp_name, moe)?,
                None => MlpWeights::Dense(self.mlp(
                    mlp_name,
                    shard.mlp_width,
                    shard.model.formats.mlp,
                )?),
            },
        })
    }

    fn refuse_bias(&self, name: &str) -> Result<()> {
        let bias = format!("{name}.bias");
        if self.loader.contains(&bias) {
            Err(EngineError::Unsupported(format!(
                "projections with a bias, such as `{bias}`"
            )))
        } else {
            Ok(())
        }
    }

    fn attention(&mut self, name: &str) -> Result<MixerWeights> {
        let (model, own) = (&self.shard.model, &self.shard.attention);
        let (whole, dim, parts) = (
            model.attention.heads,
            own.heads.dim,
            1 + usize::from(own.gated),
        );
        self.refuse_bias(&format!("{name}.q_proj"))?;
        // A gated query projection has each head's query and then its gate.
        let query = |part: usize, head: usize| {
            piece(
                &format!("{name}.q_proj"),
                [parts * whole.query * dim, model.hidden],
                span((parts * head + part) * dim, dim),
            )
        };
        let mut pieces: Vec<Piece> = (0..parts)
            .flat_map(|part| self.own(own.heads.query).map(move |head| query(part, head)))
            .collect();
        let kv_rows = span(
            self.shard.kv_heads_of(self.rank).start * dim,
            own.heads.kv * dim,
        );
        pieces.extend(["k", "v"].map(|kind| {
            piece(
                &format!("{name}.{kind}_proj"),
                [whole.kv * dim, model.hidden],
                kv_rows.clone(),
            )
        }));
        Ok(MixerWeights::Attention {
            input: self.rows(&pieces, model.formats.attention)?,
            norms: own
                .qk_norm
                .then(|| self.norm(&["q", "k"].map(|kind| format!("{name}.{kind}_norm")), dim))
                .transpose()?,
            output: self.back(
                &format!("{name}.o_proj"),
                own.heads.query * dim,
                model.formats.attention,
            )?,
        })
    }

    fn gdn(&mut self, name: &str, own: Gdn, whole: Gdn) -> Result<MixerWeights> {
        let (model, heads, taps) = (
            &self.shard.model,
            self.own(own.value_heads),
            own.conv_kernel,
        );
        let (keys, all_keys) = (
            self.own(own.key_heads * own.key_dim),
            whole.key_heads * whole.key_dim,
        );
        let channels = [
            keys.clone(),
            span(all_keys + keys.start, keys.len()),
            span(2 * all_keys + self.rank * own.values(), own.values()),
        ];
        let part = |suffix: &str, height: usize, rows| {
            piece(
                &format!("{name}.in_proj_{suffix}"),
                [height, model.hidden],
                rows,
            )
        };
        let (input, gates): (Vec<Piece>, Vec<Piece>) =
            if model.architecture == Architecture::Qwen3Next {
                // Each key head has its parts together, and these are their sizes.
                let by_key_head = |suffix: &str, sizes: &[usize]| {
                    let all: usize = sizes.iter().sum();
                    let rows = |index: usize, head: usize| {
                        span(
                            head * all + sizes[..index].iter().sum::<usize>(),
                            sizes[index],
                        )
                    };
                    let places = (0..sizes.len())
                        .flat_map(|index| self.own(own.key_heads).map(move |head| (index, head)));
                    places
                        .map(|(index, head)| part(suffix, whole.key_heads * all, rows(index, head)))
                        .collect()
                };
                let group = own.value_heads / own.key_heads;
                (
                    by_key_head(
                        "qkvz",
                        &[
                            own.key_dim,
                            own.key_dim,
                            group * own.value_dim,
                            group * own.value_dim,
                        ],
                    ),
                    by_key_head("ba", &[group; 2]),
                )
            } else {
                let mixed = channels
                    .iter()
                    .map(|rows| part("qkv", whole.channels(), rows.clone()));
                let gates = ["b", "a"].map(|suffix| part(suffix, whole.value_heads, heads.clone()));
                (
                    mixed
                        .chain([part("z", whole.values(), self.own(own.values()))])
                        .collect(),
                    gates.into(),
                )
            };

        let filters = self.loader.floats(
            &format!("{name}.conv1d.weight"),
            &[whole.channels(), 1, taps],
            0.3,
        )?;
        let by_tap = (0..taps).flat_map(|tap| {
            channels
                .iter()
                .cloned()
                .flatten()
                .map(move |channel| channel * taps + tap)
        });
        let log_rates = self
            .loader
            .floats(&format!("{name}.A_log"), &[whole.value_heads], -3.0)?;
        let bias = self
            .loader
            .floats(&format!("{name}.dt_bias"), &[whole.value_heads], 0.0)?;
        let decay = log_rates[heads.clone()]
            .iter()
            .map(|log| -log.exp())
            .chain(bias[heads].iter().copied());
        let norm = self
            .loader
            .floats(&format!("{name}.norm.weight"), &[own.value_dim], 1.0)?;
        Ok(MixerWeights::Gdn {
            input: self.rows(&input, model.formats.gdn)?,
            gates: self.rows(&gates, WeightFormat::Bf16)?,
            conv: self
                .loader
                .upload(&by_tap.map(|index| filters[index]).collect::<Vec<_>>())?,
            decay: self.loader.upload(&decay.collect::<Vec<_>>())?,
            norm: self.loader.upload(&norm)?,
            output: self.back(&format!("{name}.out_proj"), own.values(), model.formats.gdn)?,
        })
    }

    fn mlp(&mut self, name: String, width: usize, format: WeightFormat) -> Result<Dense> {
        self.mlps(&[name], self.own(width), width * self.shard.ranks, format)
    }

    /// A slice of each of some gated MLPs that are `whole` wide, and stored one by one.
    fn mlps(
        &mut self,
        names: &[String],
        slice: Range<usize>,
        whole: usize,
        format: WeightFormat,
    ) -> Result<Dense> {
        let hidden = self.shard.model.hidden;
        self.refuse_bias(&format!("{}.up_proj", names[0]))?;
        let both = |name| {
            ["gate", "up"].map(|kind| {
                piece(
                    &format!("{name}.{kind}_proj"),
                    [whole, hidden],
                    slice.clone(),
                )
            })
        };
        let down = |name| piece(&format!("{name}.down_proj"), [hidden, whole], 0..hidden);
        let (gate_up, down): (Vec<Piece>, Vec<Piece>) = (
            names.iter().flat_map(both).collect(),
            names.iter().map(down).collect(),
        );
        self.stack(&gate_up, &down, slice, format)
    }

    fn stack(
        &mut self,
        gate_up: &[Piece],
        down: &[Piece],
        slice: Range<usize>,
        format: WeightFormat,
    ) -> Result<Dense> {
        Ok(Dense {
            gate_up: self
                .loader
                .matrix(gate_up, 0..self.shard.model.hidden, down.len(), format)?,
            down: self.loader.matrix(down, slice, down.len(), format)?,
        })
    }

    fn moe(
        &mut self,
        name: &str,
        Moe {
            experts: count,
            width,
            shared_width,
            ..
        }: Moe,
    ) -> Result<MlpWeights> {
        let (model, (own, slice)) = (&self.shard.model, self.shard.experts_of(self.rank));
        let (hidden, formats, whole) = (
            model.hidden,
            model.formats,
            model.moe.map_or(0, |moe| moe.width),
        );
        let slice = span(slice * width, width);
        let stacked = |leaf: &str, shape: [usize; 3], rows| Piece {
            name: format!("{name}.experts.{leaf}"),
            shape: shape.into(),
            rows,
            width: shape[2],
        };
        let experts = if self
            .loader
            .contains(&format!("{name}.experts.gate_up_proj"))
        {
            let half = |half: usize| {
                stacked(
                    "gate_up_proj",
                    [count, 2 * whole, hidden],
                    span(half * whole + slice.start, width),
                )
            };
            let down = |expert: usize| {
                stacked(
                    "down_proj",
                    [count, hidden, whole],
                    span(expert * hidden, hidden),
                )
            };
            let (gate_up, down) = (
                Vec::from_iter((2 * own.start..2 * own.end).map(half)),
                Vec::from_iter(own.map(down)),
            );
            self.stack(&gate_up, &down, slice, formats.experts)?
        } else {
            self.mlps(
                &Vec::from_iter(own.map(|expert| format!("{name}.experts.{expert}"))),
                slice,
                whole,
                formats.experts,
            )?
        };
        let mut shared = None;
        if shared_width > 0 {
            let gate = self.rows(
                &[piece(
                    &format!("{name}.shared_expert_gate"),
                    [1, hidden],
                    0..1,
                )],
                WeightFormat::Bf16,
            )?;
            shared = Some((
                self.mlp(
                    format!("{name}.shared_expert"),
                    shared_width,
                    formats.shared_expert,
                )?,
                gate,
            ));
        }
        let router = self.rows(
            &[piece(&format!("{name}.gate"), [count, hidden], 0..count)],
            WeightFormat::Bf16,
        )?;
        Ok(MlpWeights::Moe {
            router,
            experts,
            shared,
        })
    }
}
