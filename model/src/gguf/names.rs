//! Finds each tensor of a Hugging Face checkpoint in a GGUF file, and undoes what llama.cpp's converter did to it.

use std::collections::HashMap;

use super::file::GgufTensor;
use crate::{Architecture, Gdn, ModelSpec};

/// The tensors outside the layers, by their names in a Hugging Face checkpoint.
const OUTER_NAMES: [(&str, &str); 3] = [
    ("model.embed_tokens.weight", "token_embd.weight"),
    ("model.norm.weight", "output_norm.weight"),
    ("lm_head.weight", "output.weight"),
];

/// The MTP head's own tensors, after `mtp.`. GGUF has them in the head's layer.
const MTP_NAMES: [(&str, &str); 4] = [
    ("fc.weight", "nextn.eh_proj.weight"),
    ("pre_fc_norm_embedding.weight", "nextn.enorm.weight"),
    ("pre_fc_norm_hidden.weight", "nextn.hnorm.weight"),
    ("norm.weight", "nextn.shared_head_norm.weight"),
];

/// The modules of a layer. `.weight` or `.bias` follows both names.
const MODULE_NAMES: [(&str, &str); 23] = [
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
];

/// Where a GGUF file has the rows, or the columns, of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Same,
    /// In each head of so many, `j` and `j + dim / 2` lie side by side.
    RotaryPairs {
        dim: usize,
    },
    /// From `first` on come value heads of `dim`. Those that are the same one of their key head's lie together.
    ValueHeads {
        gdn: Gdn,
        first: usize,
        dim: usize,
    },
}

impl Order {
    /// Where the file has what a Hugging Face checkpoint has at `index`.
    pub(crate) fn stored(self, index: usize) -> usize {
        match self {
            Self::RotaryPairs { dim } => {
                let within = index % dim;
                index - within + 2 * (within % (dim / 2)) + within / (dim / 2)
            }
            Self::ValueHeads { gdn, first, dim } if index >= first => {
                let head = (index - first) / dim;
                let per_key_head = gdn.value_heads / gdn.key_heads;
                let stored_head = head % per_key_head * gdn.key_heads + head / per_key_head;
                first + stored_head * dim + (index - first) % dim
            }
            Self::Same | Self::ValueHeads { .. } => index,
        }
    }
}

/// What the converter has done to each number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    None,
    AddedOne,
    NegatedExp,
}

impl Change {
    pub(crate) fn undo(self, stored: f32) -> f32 {
        match self {
            Self::None => stored,
            Self::AddedOne => stored - 1.0,
            Self::NegatedExp => (-stored).ln(),
        }
    }
}

/// A tensor of a Hugging Face checkpoint, as a part of one in a GGUF file.
pub(crate) struct TensorView<'a> {
    /// Its name in the file.
    pub(crate) name: String,
    pub(crate) tensor: &'a GgufTensor,
    /// It is the `part`-th of so many equal `parts` of that tensor.
    pub(crate) part: usize,
    pub(crate) parts: usize,
    pub(crate) rows: Order,
    pub(crate) columns: Order,
    pub(crate) change: Change,
}

/// The tensors of a GGUF model, by the names that [layers](crate::layers) give them.
pub(crate) struct Renamer {
    pub(crate) tensors: HashMap<String, GgufTensor>,
    pub(crate) model: ModelSpec,
}

impl Renamer {
    /// The tensor's name in a GGUF file, whether or not this one has it.
    pub(crate) fn stored_name(&self, name: &str) -> Option<String> {
        Some(self.place_of(name)?.name)
    }

    pub(crate) fn find(&self, name: &str) -> Option<TensorView<'_>> {
        let Place { name, part, parts } = self.place_of(name)?;
        let tensor = self.tensors.get(&name)?;
        let module = name.split('.').nth(2).unwrap_or_default();
        let (rows, columns) = self.orders(module);
        let is_norm = name.ends_with("norm.weight") && module != "ssm_norm";
        let change = match module {
            "ssm_a" => Change::NegatedExp,
            _ if is_norm && self.model.architecture.family().norm_adds_one => Change::AddedOne,
            _ => Change::None,
        };
        Some(TensorView {
            name,
            tensor,
            part,
            parts,
            rows,
            columns,
            change,
        })
    }

    fn place_of(&self, name: &str) -> Option<Place> {
        if let Some(outer) = look_up(&OUTER_NAMES, name) {
            return Some(Place::whole(outer.into()));
        }
        let mtp_layer = self.model.layers.len();
        if let Some(within) = name.strip_prefix("mtp.layers.0.") {
            return self.place_in_layer(mtp_layer, within);
        }
        if let Some(within) = name.strip_prefix("mtp.") {
            let within = look_up(&MTP_NAMES, within)?;
            return Some(Place::whole(format!("blk.{mtp_layer}.{within}")));
        }
        let (layer, within) = name.strip_prefix("model.layers.")?.split_once('.')?;
        self.place_in_layer(layer.parse().ok()?, within)
    }

    fn place_in_layer(&self, layer: usize, name: &str) -> Option<Place> {
        let name = name.replace("block_sparse_moe", "mlp");
        if let Some(of_expert) = name.strip_prefix("mlp.experts.") {
            return self.place_of_expert(layer, of_expert);
        }
        let within = match name.as_str() {
            "linear_attn.A_log" => "ssm_a".into(),
            "linear_attn.dt_bias" => "ssm_dt.bias".into(),
            "post_attention_layernorm.weight" if self.model.architecture.is_hybrid_family() => {
                "post_attention_norm.weight".into()
            }
            _ => {
                let (module, suffix) = name.rsplit_once('.')?;
                format!("{}.{suffix}", look_up(&MODULE_NAMES, module)?)
            }
        };
        Some(Place::whole(format!("blk.{layer}.{within}")))
    }

    /// All experts of a layer lie in one tensor, which may have each one's gate and up rows together.
    fn place_of_expert(&self, layer: usize, name: &str) -> Option<Place> {
        let (expert, module) = name.strip_suffix(".weight")?.split_once('.')?;
        let expert: usize = expert.parse().ok()?;
        let experts = self.model.moe?.experts;
        let (projection, half) = match module {
            "gate_proj" | "w1" => ("gate", Some(0)),
            "up_proj" | "w3" => ("up", Some(1)),
            "down_proj" | "w2" => ("down", None),
            _ => return None,
        };
        let fused = format!("blk.{layer}.ffn_gate_up_exps.weight");
        Some(match half {
            Some(half) if self.tensors.contains_key(&fused) => Place {
                name: fused,
                part: 2 * expert + half,
                parts: 2 * experts,
            },
            _ => Place {
                name: format!("blk.{layer}.ffn_{projection}_exps.weight"),
                part: expert,
                parts: experts,
            },
        })
    }

    /// The order of a module's rows, and that of its columns.
    fn orders(&self, module: &str) -> (Order, Order) {
        use Architecture::{Llama, Mixtral};
        if matches!(self.model.architecture, Llama | Mixtral)
            && ["attn_q", "attn_k"].contains(&module)
        {
            let dim = self.model.attention.heads.dim;
            return (Order::RotaryPairs { dim }, Order::Same);
        }
        let Some(gdn) = self.model.gdn else {
            return (Order::Same, Order::Same);
        };
        let heads = |first, dim| Order::ValueHeads { gdn, first, dim };
        let queries_and_keys = gdn.channels() - gdn.values();
        match module {
            "attn_qkv" | "ssm_conv1d" => (heads(queries_and_keys, gdn.value_dim), Order::Same),
            "attn_gate" => (heads(0, gdn.value_dim), Order::Same),
            "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt" => (heads(0, 1), Order::Same),
            "ssm_out" => (Order::Same, heads(0, gdn.value_dim)),
            _ => (Order::Same, Order::Same),
        }
    }
}

/// The `part`-th of so many equal `parts` of the file's tensor `name`.
struct Place {
    name: String,
    part: usize,
    parts: usize,
}

impl Place {
    fn whole(name: String) -> Self {
        Self {
            name,
            part: 0,
            parts: 1,
        }
    }
}

fn look_up(names: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    let pair = names.iter().find(|pair| pair.0 == name)?;
    Some(pair.1)
}
