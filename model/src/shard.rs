//! One GPU's share of a model, and which part of each dimension a rank has.

use std::ops::Range;

use crate::{Attention, Bytes, Dtype, Gdn, Layer, Mixer, Mlp, ModelSpec, Moe};

/// The number formats of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precision {
    /// Activations, and the convolution's state.
    pub activations: Dtype,
    /// Cached keys and values.
    pub kv: Dtype,
    /// The recurrent state.
    pub state: Dtype,
}

/// One GPU's share of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Shard {
    /// The model, at its whole width. In a [stage](Shard::stages) it has only that stage's layers.
    pub model: ModelSpec,
    /// GPUs that split each layer.
    pub ranks: usize,
    /// The number formats.
    pub precision: Precision,
    /// This rank's attention heads. Once there are more ranks than KV heads those are copied, so more ranks save no
    /// KV memory.
    pub attention: Attention,
    /// This rank's GDN heads.
    pub gdn: Option<Gdn>,
    /// This rank's slice of a dense MLP.
    pub mlp_width: usize,
    /// All the experts, at the width of this rank's slices.
    pub moe: Option<Moe>,
    /// This rank's rows of the embedding and the head.
    pub vocab: usize,
    /// Groups of `ranks` GPUs that each have requests of their own, share the experts, and so step together.
    pub data_ranks: usize,
    /// The sets into which whole experts are dealt; this rank has one.
    pub expert_sets: usize,
    /// The share of the experts, or of a dense model's MLPs, that stays in host memory and is read over PCIe.
    pub offloaded: f64,
    /// In so many of its first layers, the routed experts stay in host memory and the host computes with them.
    pub host_expert_layers: usize,
    /// Whether it has the first layers, and so the embedding and the vision tower.
    pub is_first: bool,
    /// Whether it has the last, and so the head and the MTP head.
    pub is_last: bool,
    /// The number that the whole model gives to the first of this shard's layers.
    pub(crate) first_layer: usize,
}

impl Shard {
    /// The shards of a pipeline. As in vLLM, layers that are left over go to the stages before the last, backwards.
    pub fn stages(&self, count: u32) -> Vec<Self> {
        let count = count as usize;
        let layers = &self.model.layers;
        let each = layers.len() / count;
        let left_over = layers.len() % count;
        let mut stages = Vec::with_capacity(count);
        let mut start = 0;
        for index in 0..count {
            let stages_after = count - 1 - index;
            let has_one_more = (1..=left_over).contains(&stages_after);
            let end = start + if has_one_more { each + 1 } else { each };
            let mut stage = self.with_layers(&layers[start..end]);
            stage.is_first = index == 0;
            stage.is_last = stages_after == 0;
            stage.first_layer += start;
            stages.push(stage);
            start = end;
        }
        stages
    }

    /// The MTP head, as a model of its own.
    pub fn drafter(&self) -> Self {
        let mut drafter = match self.model.mtp_layers {
            0 => self.with_layers(&[]),
            _ => self.with_layers(&[self.mtp_layer()]),
        };
        drafter.is_first = true;
        drafter.is_last = true;
        drafter.offloaded = 0.0;
        drafter.host_expert_layers = 0;
        drafter.model.sliding_window = None;
        drafter
    }

    pub(crate) fn mtp_layer(&self) -> Layer {
        let mlp = match self.moe {
            Some(_) => Mlp::Moe,
            None => Mlp::Dense,
        };
        Layer {
            mixer: Mixer::Attention,
            mlp,
        }
    }

    fn with_layers(&self, layers: &[Layer]) -> Self {
        let mut shard = self.clone();
        shard.model.layers.clear();
        shard.model.layers.extend(layers);
        shard
    }

    /// Whether tokens travel to their experts in an all-to-all. The ranks of a group then take a part of them each.
    pub(crate) fn dispatches_tokens(&self) -> bool {
        self.data_ranks > 1 && self.expert_sets > 1
    }

    /// The experts in one set. Where they do not divide evenly the first sets have one more.
    pub(crate) fn experts_in_set(&self, set: usize) -> Range<usize> {
        let count = self.moe.map_or(0, |moe| moe.experts);
        let start =
            |set: usize| set * (count / self.expert_sets) + set.min(count % self.expert_sets);
        start(set)..start(set + 1)
    }

    /// A rank's experts, and which slice of each it has.
    pub fn experts_of(&self, rank: usize) -> (Range<usize>, usize) {
        let slices = self.ranks * self.data_ranks / self.expert_sets;
        (self.experts_in_set(rank / slices), rank % slices)
    }

    /// A rank's part of the vocabulary: its rows of the embedding and the head. The last rank may have fewer.
    pub fn vocabulary_of(&self, rank: usize) -> Range<usize> {
        let start = |rank: usize| self.model.vocab.min(rank * self.vocab);
        start(rank)..start(rank + 1)
    }

    /// A rank's part of the vocabulary.
    #[deprecated(note = "use `vocabulary_of`")]
    pub fn words_of(&self, rank: usize) -> Range<usize> {
        self.vocabulary_of(rank)
    }

    /// A rank's KV heads.
    pub fn kv_heads_of(&self, rank: usize) -> Range<usize> {
        let first = rank * self.model.attention.heads.kv / self.ranks;
        first..first + self.attention.heads.kv
    }

    /// A rank's outputs of a matrix of the vision tower.
    pub fn tower_rows_of(&self, rank: usize, rows: usize) -> Range<usize> {
        rank * rows / self.ranks..(rank + 1) * rows / self.ranks
    }

    /// Layers that have a KV cache; the MTP head is one, if it drafts.
    pub fn cached_layers(&self, drafts: u32) -> usize {
        let trunk = self.model.mixers(Mixer::Attention);
        if drafts > 0 && self.is_last {
            trunk + self.model.mtp_layers
        } else {
            trunk
        }
    }

    /// Those of them that have a sliding window.
    pub fn windowed_layers(&self) -> usize {
        let own = self.first_layer..self.first_layer + self.model.layers.len();
        own.filter(|&number| self.window_of(number).is_some())
            .count()
    }

    /// The other cached layers, which keep the whole context.
    pub fn full_attention_layers(&self, drafts: u32) -> usize {
        self.cached_layers(drafts) - self.windowed_layers()
    }

    /// The sliding window of the layer that has `number` in the whole model.
    pub(crate) fn window_of(&self, number: usize) -> Option<u32> {
        let window = self.model.sliding_window.as_ref()?;
        window.layers.contains(&number).then_some(window.tokens)
    }

    /// One token's keys and values in one attention layer, or its latent.
    pub fn kv_bytes_per_token(&self) -> Bytes {
        self.precision.kv.size() * self.attention.cached_width()
    }

    /// One request's state in one GDN layer. Each draft token lengthens the convolution's window.
    pub fn state_bytes(&self, drafts: u32) -> Bytes {
        let Some(gdn) = self.gdn else {
            return Bytes(0);
        };
        let window_tokens = gdn.conv_kernel - 1 + drafts as usize;
        let window = self.precision.activations.size() * gdn.channels() * window_tokens;
        window + self.precision.state.size() * gdn.state_len()
    }
}
