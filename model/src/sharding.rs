//! Splits a model over GPUs as the settings ask, or says why it cannot be split so.

use crate::layers::{self, Scope};
use crate::quantization::KvScheme;
use crate::{
    Attention, Bytes, Dtype, EngineSettings, Gdn, Heads, ModelError, ModelSpec, Moe, OffloadMode,
    Precision, Shard, WeightBytes,
};

/// The most slices of an expert that an error message suggests.
const MAX_SUGGESTED_SLICES: usize = 64;

impl Shard {
    /// Splits a model as `settings` ask.
    pub fn new(model: &ModelSpec, settings: &EngineSettings) -> Result<Self, ModelError> {
        settings.validate(model)?;
        let ranks = settings.tensor_parallel_size as usize;
        check_tensor_parallel(model, ranks)?;
        // The data-parallel ranks of a dense model share nothing, so each is a replica.
        let data_ranks = match model.moe {
            Some(_) => settings.data_parallel_size as usize,
            None => 1,
        };
        let gpus = ranks * data_ranks;
        let mut shard = Self {
            ranks,
            precision: precision(model, settings)?,
            attention: split_attention(&model.attention, ranks),
            gdn: model.gdn.map(|gdn| split_gdn(gdn, ranks)),
            mlp_width: model.mlp_width / ranks,
            vocab: model.vocab.div_ceil(ranks),
            data_ranks,
            expert_sets: expert_sets(model, settings, gpus)?,
            ..Self::whole(model)
        };
        shard.moe = model.moe.map(|moe| split_moe(moe, &shard));
        match settings.cpu_offload_mode {
            Some(OffloadMode::Compute) => {
                shard.host_expert_layers = host_expert_layers(&shard, settings)?
            }
            Some(OffloadMode::Copy) | None => shard.offloaded = offloaded_share(&shard, settings),
        }
        Ok(shard)
    }

    /// All of a model on one GPU, with 16-bit activations and caches.
    pub(crate) fn whole(model: &ModelSpec) -> Self {
        Self {
            model: model.clone(),
            ranks: 1,
            precision: Precision {
                activations: Dtype::Bf16,
                kv: Dtype::Bf16,
                state: Dtype::Bf16,
            },
            attention: model.attention.clone(),
            gdn: model.gdn,
            mlp_width: model.mlp_width,
            moe: model.moe,
            vocab: model.vocab,
            data_ranks: 1,
            expert_sets: 1,
            offloaded: 0.0,
            host_expert_layers: 0,
            is_first: true,
            is_last: true,
            first_layer: 0,
        }
    }
}

fn precision(model: &ModelSpec, settings: &EngineSettings) -> Result<Precision, ModelError> {
    let activations = settings.dtype.unwrap_or(Dtype::Bf16);
    let state = settings.mamba_ssm_cache_dtype.or(model.state_dtype);
    let kv = match (settings.kv_cache_dtype, model.formats.kv_cache) {
        (Some(given), _) => given,
        (None, KvScheme::Unstated) => activations,
        (None, KvScheme::Fp8) => Dtype::E4m3,
        (None, KvScheme::NotModelled) => {
            return Err(ModelError::Setting(
                "kv_cache_dtype is auto, and the checkpoint's KV scheme is not FP8, the only one that is modelled; \
                 set it to fp8 or bfloat16"
                    .into(),
            ));
        }
    };
    Ok(Precision {
        activations,
        kv,
        state: state.unwrap_or(activations),
    })
}

fn split_attention(whole: &Attention, ranks: usize) -> Attention {
    let heads = Heads {
        query: whole.heads.query / ranks,
        kv: (whole.heads.kv / ranks).max(1),
        dim: whole.heads.dim,
    };
    Attention {
        heads,
        ..whole.clone()
    }
}

fn split_gdn(whole: Gdn, ranks: usize) -> Gdn {
    Gdn {
        key_heads: whole.key_heads / ranks,
        value_heads: whole.value_heads / ranks,
        ..whole
    }
}

fn split_moe(whole: Moe, shard: &Shard) -> Moe {
    let slices = shard.ranks * shard.data_ranks / shard.expert_sets;
    // Before an all-to-all each rank has tokens of its own, so each needs the whole shared expert.
    let shared_slices = if shard.dispatches_tokens() {
        1
    } else {
        shard.ranks
    };
    Moe {
        width: whole.width / slices,
        shared_width: whole.shared_width / shared_slices,
        ..whole
    }
}

fn offloaded_share(shard: &Shard, settings: &EngineSettings) -> f64 {
    if settings.cpu_offload_gb == 0.0 {
        return 0.0;
    }
    let movable = WeightBytes::new(shard, settings).movable();
    let gib_per_stage = movable.gib() / f64::from(settings.pipeline_parallel_size);
    (settings.cpu_offload_gb / gib_per_stage).min(1.0)
}

/// The fewest first layers whose experts make up `cpu_offload_gb`, so that the GPU is spared at least that much.
fn host_expert_layers(shard: &Shard, settings: &EngineSettings) -> Result<usize, ModelError> {
    if settings.cpu_offload_gb == 0.0 {
        return Ok(0);
    }
    if shard.moe.is_none() {
        return Err(ModelError::Setting(
            "cpu_offload_gb: the host computes only routed experts, and this model has none; remove it, or simulate \
             with cpu_offload_mode = \"copy\""
                .into(),
        ));
    }
    let mut layers = 0;
    let mut on_host = Bytes(0);
    for module in layers::trunk(shard, 0) {
        if let Scope::TrunkLayer(number) = module.scope
            && on_host.gib() < settings.cpu_offload_gb
        {
            on_host = on_host + module.block.expert_bytes();
            layers = number + 1;
        }
    }
    Ok(layers)
}

fn check_tensor_parallel(model: &ModelSpec, ranks: usize) -> Result<(), ModelError> {
    let Some((count, what)) = indivisible(model, ranks) else {
        return Ok(());
    };
    let allowed = (1..=model.attention.heads.query)
        .filter(|&ranks| indivisible(model, ranks).is_none())
        .collect();
    Err(ModelError::Indivisible {
        key: "tensor_parallel_size",
        ranks,
        count,
        what,
        allowed,
    })
}

/// The size and the name of the first dimension that `ranks` GPUs cannot split.
fn indivisible(model: &ModelSpec, ranks: usize) -> Option<(usize, &'static str)> {
    let heads = model.attention.heads;
    let are_kv_heads_copied = ranks.is_multiple_of(heads.kv);
    let split_kv_heads = if are_kv_heads_copied { 0 } else { heads.kv };
    let shared_width = model.moe.map_or(0, |moe| moe.shared_width);
    let dimensions = [
        (heads.query, "attention heads"),
        (split_kv_heads, "KV heads"),
        (model.gdn.map_or(0, |gdn| gdn.key_heads), "GDN key heads"),
        (model.mlp_width, "MLP columns"),
        (shared_width, "columns of the shared expert"),
    ];
    dimensions
        .into_iter()
        .find(|(count, _)| !count.is_multiple_of(ranks))
}

/// Into how many sets whole experts are dealt. The GPUs that have one set cut each of its experts into slices.
fn expert_sets(
    model: &ModelSpec,
    settings: &EngineSettings,
    gpus: usize,
) -> Result<usize, ModelError> {
    let sets = match settings.expert_parallel_size {
        Some(sets) => sets as usize,
        None if settings.enable_expert_parallel => gpus,
        None => 1,
    };
    match model.moe {
        Some(moe) => check_expert_sets(moe, sets, gpus)?,
        None if sets > 1 || settings.enable_expert_parallel => {
            return Err(ModelError::Setting(
                "enable_expert_parallel needs a model with experts; turn it off".into(),
            ));
        }
        None => {}
    }
    Ok(sets)
}

fn check_expert_sets(moe: Moe, sets: usize, gpus: usize) -> Result<(), ModelError> {
    let Moe { experts, width, .. } = moe;
    if !gpus.is_multiple_of(sets) {
        return Err(ModelError::Setting(format!(
            "expert_parallel_size {sets} must divide tensor_parallel_size x data_parallel_size, which is {gpus}"
        )));
    }
    if sets > experts {
        return Err(ModelError::Setting(format!(
            "enable_expert_parallel cannot deal {experts} experts out to {sets} GPUs; use fewer"
        )));
    }
    let slices = gpus / sets;
    if !width.is_multiple_of(slices) {
        return Err(ModelError::Indivisible {
            key: "without enable_expert_parallel, tensor_parallel_size x data_parallel_size",
            ranks: slices,
            count: width,
            what: "columns of an expert",
            allowed: (1..=MAX_SUGGESTED_SLICES)
                .filter(|&slices| width.is_multiple_of(slices))
                .collect(),
        });
    }
    Ok(())
}
