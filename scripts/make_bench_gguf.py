"""Write random bf16 weights of a Qwen3.5 shape as a GGUF file, for `llama-quantize` and then scripts/bench-cpu.

python scripts/make_bench_gguf.py dense|moe OUT.gguf

`dense` is Qwen3.5-0.8B. `moe` is Qwen3.5-35B-A3B with 8 of its 40 layers. It needs the package `gguf`.
"""

import math
import sys
from dataclasses import dataclass

import gguf
import numpy as np
from numpy.typing import NDArray

Shapes = dict[str, tuple[int, ...]]

VOCABULARY = 248_320
ATTENTION_INTERVAL = 4
KV_HEADS, HEAD_DIM, ROTATED = 2, 256, 64
KEY_HEADS, STATE_DIM, TAPS = 16, 128, 4
TOP_K = 8
# The noise repeats after a prime count of numbers, which lines up with no row.
NOISE_PERIOD = 4_194_301
# Layers add little to the residual stream, so that tokens stay apart and spread over all experts.
OUTPUT_GAIN = 0.2


@dataclass
class Shape:
    layers: int
    hidden: int
    heads: int
    value_heads: int
    mlp_width: int
    experts: int = 0


SHAPES = {
    "dense": Shape(layers=24, hidden=1024, heads=8, value_heads=16, mlp_width=3584),
    "moe": Shape(layers=8, hidden=2048, heads=16, value_heads=32, mlp_width=512, experts=256),
}


def add_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(262_144)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(ROTATED)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(ATTENTION_INTERVAL)
    writer.add_ssm_conv_kernel(TAPS)
    writer.add_ssm_state_size(STATE_DIM)
    writer.add_ssm_group_count(KEY_HEADS)
    writer.add_ssm_time_step_rank(shape.value_heads)
    writer.add_ssm_inner_size(shape.value_heads * STATE_DIM)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(TOP_K)
        writer.add_expert_feed_forward_length(shape.mlp_width)
        writer.add_expert_shared_feed_forward_length(shape.mlp_width)
    else:
        writer.add_feed_forward_length(shape.mlp_width)


def attention(shape: Shape) -> Shapes:
    return {
        "attn_q.weight": (2 * shape.heads * HEAD_DIM, shape.hidden),
        "attn_k.weight": (KV_HEADS * HEAD_DIM, shape.hidden),
        "attn_v.weight": (KV_HEADS * HEAD_DIM, shape.hidden),
        "attn_output.weight": (shape.hidden, shape.heads * HEAD_DIM),
        "attn_q_norm.weight": (HEAD_DIM,),
        "attn_k_norm.weight": (HEAD_DIM,),
    }


def gdn(shape: Shape) -> Shapes:
    values = shape.value_heads * STATE_DIM
    channels = 2 * KEY_HEADS * STATE_DIM + values
    return {
        "attn_qkv.weight": (channels, shape.hidden),
        "attn_gate.weight": (values, shape.hidden),
        "ssm_alpha.weight": (shape.value_heads, shape.hidden),
        "ssm_beta.weight": (shape.value_heads, shape.hidden),
        "ssm_conv1d.weight": (channels, TAPS),
        "ssm_norm.weight": (STATE_DIM,),
        "ssm_out.weight": (shape.hidden, values),
        "ssm_dt.bias": (shape.value_heads,),
        "ssm_a": (shape.value_heads,),
    }


def mlp(shape: Shape, suffix: str, stack: tuple[int, ...] = ()) -> Shapes:
    return {
        f"ffn_gate{suffix}.weight": (*stack, shape.mlp_width, shape.hidden),
        f"ffn_up{suffix}.weight": (*stack, shape.mlp_width, shape.hidden),
        f"ffn_down{suffix}.weight": (*stack, shape.hidden, shape.mlp_width),
    }


def tensors(shape: Shape) -> Shapes:
    all_tensors: Shapes = {"token_embd.weight": (VOCABULARY, shape.hidden), "output_norm.weight": (shape.hidden,)}
    if shape.experts:
        all_tensors["output.weight"] = (VOCABULARY, shape.hidden)
    for layer in range(shape.layers):
        own = gdn(shape) if (layer + 1) % ATTENTION_INTERVAL else attention(shape)
        own |= {"attn_norm.weight": (shape.hidden,), "post_attention_norm.weight": (shape.hidden,)}
        if shape.experts:
            own |= mlp(shape, "_exps", (shape.experts,)) | mlp(shape, "_shexp")
            own |= {"ffn_gate_inp.weight": (shape.experts, shape.hidden), "ffn_gate_inp_shexp.weight": (shape.hidden,)}
        else:
            own |= mlp(shape, "")
        all_tensors |= {f"blk.{layer}.{name}": dimensions for name, dimensions in own.items()}
    return all_tensors


def stays_float32(name: str, dimensions: tuple[int, ...]) -> bool:
    return len(dimensions) == 1 or "gate_inp" in name or "conv1d" in name


def random_tensor(name: str, dimensions: tuple[int, ...], random: np.random.Generator) -> NDArray[np.generic]:
    """Numbers that bfloat16 holds, as the converter's are: in float32, or as their 16 bits."""
    noise = random.standard_normal(min(math.prod(dimensions), NOISE_PERIOD), dtype=np.float32)
    if name.endswith("norm.weight"):
        noise = 1 + 0.1 * noise
    elif name.endswith("ssm_a"):
        noise = -np.exp(noise - 3)
    elif name != "token_embd.weight":
        is_output = any(part in name for part in ("attn_output", "ssm_out", "ffn_down"))
        noise *= (OUTPUT_GAIN if is_output else 1) / math.sqrt(dimensions[-1])
    bits = np.resize((noise.view(np.uint32) >> 16).astype(np.uint16), dimensions)
    return (bits.astype(np.uint32) << 16).view(np.float32) if stays_float32(name, dimensions) else bits


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES:
        sys.exit(__doc__)
    shape = SHAPES[sys.argv[1]]
    writer = gguf.GGUFWriter(sys.argv[2], "qwen35moe" if shape.experts else "qwen35")
    add_metadata(writer, shape)
    for name, dimensions in tensors(shape).items():
        count = math.prod(dimensions)
        if stays_float32(name, dimensions):
            writer.add_tensor_info(name, dimensions, np.dtype(np.float32), 4 * count)
        else:
            writer.add_tensor_info(name, dimensions, np.dtype(np.uint16), 2 * count, gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, dimensions in tensors(shape).items():
        writer.write_tensor_data(random_tensor(name, dimensions, random))
    writer.close()


if __name__ == "__main__":
    main()
