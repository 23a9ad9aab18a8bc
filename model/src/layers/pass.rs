//! Which blocks make up a layer, the trunk and the MTP head, and under which names a checkpoint has them.

use super::block::{Block, BlockRole};
use super::builder::ShardRank;
use super::{attention, embedding, gdn, latent_attention, mlp, moe, mtp, residual};
use crate::quantization::Exception;
use crate::{Layer, Mixer, Mlp, Shard};

/// All in which one layer of a model may differ from another. Equal layers are described and priced once, so a block
/// must take whatever varies by layer from here.
#[derive(Clone, Copy, PartialEq, Eq)]
struct LayerSpec<'a> {
    mixer: Mixer,
    mlp: Mlp,
    window: Option<u32>,
    has_experts_on_host: bool,
    exceptions: &'a [Exception],
}

/// The shard's layers, each with its number in the whole model.
fn trunk_layers(shard: &Shard) -> impl Iterator<Item = (usize, LayerSpec<'_>)> {
    let numbered = (shard.first_layer..).zip(&shard.model.layers);
    numbered.map(|(number, &Layer { mixer, mlp })| {
        let spec = LayerSpec {
            mixer,
            mlp,
            window: shard.window_of(number),
            has_experts_on_host: number - shard.first_layer < shard.host_expert_layers,
            exceptions: shard.model.exceptions.of_trunk_layer(number),
        };
        (number, spec)
    })
}

/// The blocks of one layer, in order.
fn layer<'a>(mut rank: ShardRank<'a>, spec: LayerSpec<'a>, scope: Scope) -> Vec<Module> {
    rank.exceptions = spec.exceptions;
    let shard = rank.shard;
    let family = rank.family();
    let formats = shard.model.formats;
    let mut modules = Vec::new();
    let mut add = |name, block| modules.push(Module { scope, name, block });

    add("input_layernorm", residual::norm(rank));
    match (spec.mixer, shard.gdn, shard.attention.latent) {
        (Mixer::Gdn, Some(heads), _) => add("linear_attn", gdn::gdn(rank, heads, formats.gdn)),
        (_, _, Some(latent)) => add(
            "self_attn",
            latent_attention::latent_attention(rank, latent, formats.attention),
        ),
        _ => add(
            "self_attn",
            attention::attention(rank, spec.window, formats.attention),
        ),
    }
    add(NO_WEIGHTS, residual::all_reduce(rank));

    if family.has_output_norms {
        add("post_attention_layernorm", residual::output_norm(rank));
        add("pre_feedforward_layernorm", residual::norm(rank));
    } else {
        add("post_attention_layernorm", residual::norm(rank));
    }
    match (spec.mlp, shard.moe) {
        (Mlp::Moe, Some(moe)) => {
            let name = family.moe.module;
            let mut experts = moe::routed_experts(rank, moe, formats.experts);
            if spec.has_experts_on_host {
                experts.move_experts_to_host();
            }
            add(name, experts);
            if moe.shared_width > 0 {
                add(name, moe::shared_expert(rank, moe, formats.shared_expert));
            }
        }
        _ => add("mlp", mlp::dense(rank, formats.mlp)),
    }
    if spec.mlp == Mlp::Moe && shard.dispatches_tokens() {
        add(NO_WEIGHTS, residual::all_gather(rank));
    } else {
        add(NO_WEIGHTS, residual::all_reduce(rank));
    }
    if family.has_output_norms {
        add("post_feedforward_layernorm", residual::output_norm(rank));
    }
    modules
}

/// What comes before the layers, if this pipeline stage has it.
fn before_layers(rank: ShardRank) -> Vec<Module> {
    if !rank.shard.is_first {
        return Vec::new();
    }
    vec![
        Scope::Trunk.module("embed_tokens", embedding::embedding(rank)),
        Scope::Trunk.module(NO_WEIGHTS, residual::all_reduce(rank)),
    ]
}

/// What comes after the layers, if this pipeline stage has it. The last norm is that of `scope`.
fn after_layers(rank: ShardRank, scope: Scope) -> Vec<Module> {
    if !rank.shard.is_last {
        return Vec::new();
    }
    let head = if rank.shard.model.tied_embeddings {
        Scope::Trunk.module("embed_tokens", embedding::head(rank))
    } else {
        Scope::Top.module("lm_head", embedding::head(rank))
    };
    vec![scope.module("norm", residual::norm(rank)), head]
}

/// One rank's pass through the model, in order.
pub fn trunk(shard: &Shard, rank: usize) -> Vec<Module> {
    let rank = ShardRank::new(shard, rank);
    let mut modules = before_layers(rank);
    for (number, spec) in trunk_layers(shard) {
        modules.extend(layer(rank, spec, Scope::TrunkLayer(number)));
    }
    modules.extend(after_layers(rank, Scope::Trunk));
    modules
}

/// One rank's pass through the MTP head, in order.
pub fn drafter(shard: &Shard, rank: usize) -> Vec<Module> {
    let shard = &shard.drafter();
    let rank = ShardRank::new(shard, rank);
    let Layer { mixer, mlp } = shard.mtp_layer();
    let spec = LayerSpec {
        mixer,
        mlp,
        window: None,
        has_experts_on_host: false,
        exceptions: shard.model.exceptions.of_mtp_layer(),
    };
    let mut modules = before_layers(rank);
    modules.push(Scope::Top.module("mtp", mtp::input(rank)));
    modules.extend(layer(
        rank,
        spec,
        Scope::MtpLayer(shard.model.mtp_layer_number),
    ));
    modules.extend(after_layers(rank, Scope::Mtp));
    modules
}

/// The name of a module that has no tensors.
const NO_WEIGHTS: &str = "";

/// Where a module lies in the checkpoint's tree of names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    Top,
    Trunk,
    TrunkLayer(usize),
    Mtp,
    /// With its number, if the checkpoint counts it among the trunk's layers.
    MtpLayer(Option<usize>),
}

impl Scope {
    fn module(self, name: &'static str, block: Block) -> Module {
        Module {
            scope: self,
            name,
            block,
        }
    }
}

/// A block at its place in the model.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    pub(crate) scope: Scope,
    name: &'static str,
    pub block: Block,
}

impl Module {
    /// What the names of the block's tensors follow, in a checkpoint with this [root](trunk_root).
    pub fn path(&self, trunk_root: &str) -> String {
        self.path_with_name(trunk_root, self.name)
    }

    /// The same as transformers names it in memory, and saves it if asked to: every family's MoE is then `mlp`.
    pub fn unified_path(&self, trunk_root: &str) -> String {
        match self.block.role {
            BlockRole::Moe => self.path_with_name(trunk_root, "mlp"),
            _ => self.path(trunk_root),
        }
    }

    fn path_with_name(&self, trunk_root: &str, name: &str) -> String {
        match self.scope {
            Scope::Top => name.into(),
            Scope::Trunk => format!("{trunk_root}.{name}"),
            Scope::TrunkLayer(number) | Scope::MtpLayer(Some(number)) => {
                format!("{trunk_root}.layers.{number}.{name}")
            }
            Scope::Mtp => format!("mtp.{name}"),
            Scope::MtpLayer(None) => format!("mtp.layers.0.{name}"),
        }
    }
}

/// The name under which a checkpoint has the trunk. A multimodal one has it a level down.
pub fn trunk_root(has_tensor: impl Fn(&str) -> bool) -> &'static str {
    if has_tensor("model.language_model.norm.weight") {
        "model.language_model"
    } else {
        "model"
    }
}

/// The different blocks of a pass, each with how often the pass has it.
#[derive(Default)]
pub(crate) struct BlockCounts(Vec<(Block, usize)>);

impl BlockCounts {
    /// Counts the blocks of [`trunk`], but describes each kind of layer only once: a search plans thousands of shards.
    pub(crate) fn of_trunk(shard: &Shard, rank: usize) -> Self {
        let rank = ShardRank::new(shard, rank);
        let mut layers = Vec::new();
        for (_, spec) in trunk_layers(shard) {
            tally(&mut layers, spec, 1);
        }
        let mut counts = Self::of(before_layers(rank));
        for (spec, times) in layers {
            counts.add(layer(rank, spec, Scope::Trunk), times);
        }
        counts.add(after_layers(rank, Scope::Trunk), 1);
        counts
    }

    pub(crate) fn of(modules: impl IntoIterator<Item = Module>) -> Self {
        let mut counts = Self::default();
        counts.add(modules, 1);
        counts
    }

    fn add(&mut self, modules: impl IntoIterator<Item = Module>, times: usize) {
        for module in modules {
            tally(&mut self.0, module.block, times);
        }
    }

    /// The blocks in the order of their roles.
    pub(crate) fn by_role(mut self) -> Vec<(Block, usize)> {
        self.0.sort_by_key(|(block, _)| block.role);
        self.0
    }
}

pub(super) fn tally<T: PartialEq>(counts: &mut Vec<(T, usize)>, item: T, times: usize) {
    match counts.iter_mut().find(|(other, _)| *other == item) {
        Some((_, count)) => *count += times,
        None => counts.push((item, times)),
    }
}
