//! What a config says of the vision tower.

use super::keys::{Keys, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, checked_size};
use crate::architectures::TowerKind;
use crate::{ModelError, Vision};

const MAX_PATCH_SIZE: usize = 256;
const MAX_MERGE_SIZE: usize = 16;
const MAX_PATCH_FRAMES: usize = 16;
const MAX_IMAGE_SIDE: usize = 1 << 14;

// For keys that are left out: the values of the published Qwen3.5 configs.
const QWEN_PATCH_SIZE: usize = 16;
const QWEN_MERGE_SIZE: usize = 2;
const QWEN_PATCH_FRAMES: usize = 2;
const QWEN_PATCH_POSITIONS: usize = 48 * 48;
const QWEN_IMAGE_TOKEN: u32 = 248_056;
const QWEN_VIDEO_TOKEN: u32 = 248_057;
const QWEN_VISION_START_TOKEN: u32 = 248_053;
const QWEN_VISION_END_TOKEN: u32 = 248_054;

// Those of Gemma 3.
const GEMMA_TOKENS_PER_IMAGE: usize = 256;
const GEMMA_IMAGE_TOKEN: u32 = 262_144;
const GEMMA_IMAGE_START_TOKEN: u32 = 255_999;
const GEMMA_IMAGE_END_TOKEN: u32 = 256_000;

// Those of Kimi-K2.5.
const KIMI_MERGE_SIZE: usize = 2;
const KIMI_TABLE_SIDE: usize = 64;
const KIMI_MEDIA_TOKEN: u32 = 163_605;

pub(super) fn vision(top: &Keys, kind: TowerKind) -> Result<Option<Vision>, ModelError> {
    let Some(tower) = top.value("vision_config") else {
        return Ok(None);
    };
    let keys = Keys(vec![tower]);
    let tower = match kind {
        TowerKind::Qwen => qwen(&keys, top),
        TowerKind::Siglip => siglip(&keys, top),
        TowerKind::MoonVit => moon_vit(&keys, top),
    };
    tower.map(Some)
}

fn qwen(keys: &Keys, top: &Keys) -> Result<Vision, ModelError> {
    let positions = keys.size_or("num_position_embeddings", QWEN_PATCH_POSITIONS, MAX_WIDTH)?;
    Ok(Vision {
        depth: keys.size("depth", MAX_LAYERS)?,
        hidden: keys.size("hidden_size", MAX_WIDTH)?,
        mlp_width: keys.size("intermediate_size", MAX_WIDTH)?,
        heads: keys.size("num_heads", MAX_HEADS)?,
        patch: keys.size_or("patch_size", QWEN_PATCH_SIZE, MAX_PATCH_SIZE)?,
        merge: keys.size_or("spatial_merge_size", QWEN_MERGE_SIZE, MAX_MERGE_SIZE)?,
        frames: keys.size_or("temporal_patch_size", QWEN_PATCH_FRAMES, MAX_PATCH_FRAMES)?,
        table_side: positions.isqrt(),
        placeholders: [
            top.get_or("image_token_id", QWEN_IMAGE_TOKEN)?,
            top.get_or("video_token_id", QWEN_VIDEO_TOKEN)?,
        ],
        markers: [
            top.get_or("vision_start_token_id", QWEN_VISION_START_TOKEN)?,
            top.get_or("vision_end_token_id", QWEN_VISION_END_TOKEN)?,
        ],
        fixed_side: None,
        pools_patches: false,
    })
}

fn siglip(keys: &Keys, top: &Keys) -> Result<Vision, ModelError> {
    let side = keys.size("image_size", MAX_IMAGE_SIDE)?;
    let patch = keys.size("patch_size", side.min(MAX_PATCH_SIZE))?;
    let table_side = side / patch;
    let patches = table_side * table_side;
    let tokens = top.size_or("mm_tokens_per_image", GEMMA_TOKENS_PER_IMAGE, patches)?;
    Ok(Vision {
        depth: keys.size("num_hidden_layers", MAX_LAYERS)?,
        hidden: keys.size("hidden_size", MAX_WIDTH)?,
        mlp_width: keys.size("intermediate_size", MAX_WIDTH)?,
        heads: keys.size("num_attention_heads", MAX_HEADS)?,
        patch,
        merge: table_side / tokens.isqrt(),
        frames: 1,
        table_side,
        placeholders: [top.get_or("image_token_index", GEMMA_IMAGE_TOKEN)?; 2],
        markers: [
            top.get_or("boi_token_index", GEMMA_IMAGE_START_TOKEN)?,
            top.get_or("eoi_token_index", GEMMA_IMAGE_END_TOKEN)?,
        ],
        fixed_side: Some(side as u32),
        pools_patches: true,
    })
}

fn moon_vit(keys: &Keys, top: &Keys) -> Result<Vision, ModelError> {
    let media_token = top.get_or("media_placeholder_token_id", KIMI_MEDIA_TOKEN)?;
    let [merge, _] = keys.get_or("merge_kernel_size", [KIMI_MERGE_SIZE; 2])?;
    Ok(Vision {
        depth: keys.size("vt_num_hidden_layers", MAX_LAYERS)?,
        hidden: keys.size("vt_hidden_size", MAX_WIDTH)?,
        mlp_width: keys.size("vt_intermediate_size", MAX_WIDTH)?,
        heads: keys.size("vt_num_attention_heads", MAX_HEADS)?,
        patch: keys.size("patch_size", MAX_PATCH_SIZE)?,
        merge: checked_size("merge_kernel_size", merge, MAX_MERGE_SIZE)?,
        frames: 1,
        table_side: keys.size_or("init_pos_emb_width", KIMI_TABLE_SIDE, MAX_IMAGE_SIDE)?,
        placeholders: [media_token; 2],
        // The config does not name them, and only the real engine would use them.
        markers: [media_token; 2],
        fixed_side: None,
        pools_patches: false,
    })
}
