"""Build tiny quantised checkpoints, with what transformers computes in float32 from their decoded weights.

    python scripts/make_quantized.py PATH/TO/llama.cpp engine/tests/checkpoints [--seed N]

The GGUF files come from llama.cpp's converter and from `build/bin/llama-quantize`, and are decoded by the package `gguf`.
The safetensors are packed here, those of compressed-tensors by its own package.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import make_architectures
import numpy as np
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from make_fixtures import (
    DIMS,
    QUANTISED,
    Json,
    Tensors,
    load,
    make_config,
    random_checkpoint,
    random_ids,
    random_tensor,
    run_case,
    save,
    split_experts,
    write_json,
)
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

PROMPT_LENGTHS = (1, 65)
BLOCK_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]

# The converter, told to write no tokenizer, since these checkpoints have none.
CONVERT = """
import runpy, sys
sys.path.insert(0, sys.argv[1])
import conversion.base, conversion.llama, conversion.qwen
for module in (conversion.base, conversion.llama, conversion.qwen):
    for model in vars(module).values():
        if isinstance(model, type) and issubclass(model, conversion.base.TextModel):
            model.set_vocab = model._set_vocab_none
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

# fmt: off
TOWER: Json = {"vision": (1, 8, 8, 1, 4)}
DENSE: Json = DIMS["base"] | TOWER | {"dense": (264, 256, 2, 2, 2, 2, 32, 2, 4, 64, 64), "mlp": 256}
# Value heads of 16 make the converter's reordering cut through blocks.
MOE: Json = DIMS["base"] | TOWER | {"moe": (264, 256, 2, 2, 2, 2, 32, 2, 16, 16, 16), "experts": (4, 2, 32, 32)}
FOUR_BIT: Json = DIMS["base"] | TOWER | {"moe": (264, 64, 2, 2, 2, 2, 32, 2, 4, 16, 16), "experts": (4, 2, 32, 64)}
EVERY_TYPE = {"attn_qkv": "q6_k", "attn_gate": "q4_0", "ssm_alpha": "f16", "ssm_beta": "q5_1", "ssm_out": "q4_k",
              r"attn_q\.": "q5_k", r"attn_k\.": "bf16", r"attn_v\.": "q8_0", "attn_output": "iq4_nl",
              "ffn_gate": "iq4_xs", r"0\.ffn_up": "mxfp4", r"1\.ffn_up": "q4_1", r"0\.ffn_down": "q5_0"}
PLAIN: Json = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "mlp_only_layers": [],
               "norm_topk_prob": True}
# fmt: on


class LlamaCpp:
    def __init__(self, root: Path, scratch: Path) -> None:
        self.root = root
        self.scratch = scratch

    def run(self, tool: str, *arguments: object) -> None:
        subprocess.run([self.root / "build/bin" / tool, *map(str, arguments)], check=True, capture_output=True)

    def convert(self, config: Json, tensors: Tensors, flags: tuple[str, ...]) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        write_json(folder / "config.json", config)
        save_file(tensors, folder / "model.safetensors")
        out = folder / "f32.gguf"
        command = [sys.executable, "-c", CONVERT, self.root, folder, "--outtype", "f32", "--outfile", out, *flags]
        command += ["--model-name", "tiny"]
        subprocess.run(list(map(str, command)), check=True, stderr=subprocess.DEVNULL)
        return out

    def quantise(
        self, config: Json, tensors: Tensors, out: Path, types: dict[str, str], flags: tuple[str, ...] = ()
    ) -> Tensors:
        """Writes `out` in Q4_K_M, but for the `types` of some tensors. Returns the weights that it decodes to."""
        out.parent.mkdir(parents=True, exist_ok=True)
        forced = [word for name, kind in types.items() for word in ("--tensor-type", f"{name}={kind}")]
        self.run("llama-quantize", *forced, self.convert(config, tensors, flags), out, "Q4_K_M")

        # A second conversion, with each weight's number in its place, shows where the converter has moved it.
        matrices = {name: value for name, value in tensors.items() if value.ndim == 2 or "experts" in name}
        sizes = [value.numel() for value in matrices.values()]
        weights = torch.cat([value.float().flatten() for value in matrices.values()])

        def with_matrices(numbers: Tensor) -> Tensors:
            parts = zip(matrices.items(), numbers.split(sizes), strict=True)
            return tensors | {name: part.view(value.shape).clone() for (name, value), part in parts}

        numbered = self.convert(config, with_matrices(torch.arange(len(weights)).float()), flags)
        origins = {tensor.name: tensor.data for tensor in gguf.GGUFReader(numbered).tensors}
        for tensor in gguf.GGUFReader(out).tensors:
            if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
                decoded = gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float32)
                weights[torch.tensor(origins[tensor.name]).long().flatten()] = torch.tensor(decoded).flatten()
        return with_matrices(weights)


def write_cases(folder: Path, cases: list[Json]) -> None:
    write_json(folder / "expected.json", {"transformers": transformers.__version__, "cases": cases})


def write_qwen35_cases(folder: Path, config: Json, decoded: Tensors, scratch: Path) -> None:
    source = Path(tempfile.mkdtemp(dir=scratch))
    save(source, config, decoded, shards=1)
    model, mtp = load(source)
    cases = []
    for length in PROMPT_LENGTHS:
        while (case := run_case(model, mtp, random_ids(length), {})) is None:
            pass
        cases.append(case)
    write_cases(folder, cases)


def write_qwen35_ggufs(llama: LlamaCpp, out: Path) -> None:
    config = make_config(DENSE, moe=False)
    decoded = llama.quantise(config, random_checkpoint(config, False), out / "gguf-dense/model.gguf", EVERY_TYPE)
    write_qwen35_cases(out / "gguf-dense", config, decoded, llama.scratch)

    config = make_config(MOE, moe=True)
    whole = llama.scratch / "moe.gguf"
    decoded = llama.quantise(config, random_checkpoint(config, True), whole, {}, ("--fuse-gate-up-exps",))
    (out / "gguf-moe").mkdir(exist_ok=True)
    split = ("--split-max-tensors", 32, "--no-tensor-first-split")
    llama.run("llama-gguf-split", *split, whole, out / "gguf-moe/model")
    write_qwen35_cases(out / "gguf-moe", config, decoded, llama.scratch)


def write_plain_gguf(llama: LlamaCpp, out: Path, kind: str) -> None:
    own = make_architectures.CONFIGS[kind]
    settings = make_architectures.COMMON | own | {k: v for k, v in PLAIN.items() if k in own or "moe" not in k}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.copy_(random_tensor(name, parameter.shape))
        if name.endswith(".bias"):  # Those of a float16 checkpoint have more digits than bfloat16 holds.
            parameter.copy_(torch.randn_like(parameter).half())
    source = Path(tempfile.mkdtemp(dir=llama.scratch))
    model.save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    # The converter looks for this beside the rotary keys, and not among them.
    config["original_max_position_embeddings"] = config["rope_parameters"].get("original_max_position_embeddings")
    folder = out / f"gguf-{kind.replace('_', '-')}"
    decoded = llama.quantise(config, load_file(source / "model.safetensors"), folder / "model.gguf", {})
    save_file(decoded, source / "model.safetensors", {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    write_cases(folder, [make_architectures.run_case(model, length) for length in PROMPT_LENGTHS])


def write_blocks(path: Path, seed: int) -> None:
    """Random bytes in each block type, beside what `gguf` decodes them to. Rows with a NaN are drawn again."""
    random = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, "blocks")
    for name in BLOCK_TYPES:
        kind = gguf.GGMLQuantizationType[name]
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        while True:
            data = random.integers(0, 256, (2, 512 // block_weights * block_bytes), dtype=np.uint8)
            if name == "MXFP4":  # The two smallest scales are subnormal.
                data[:, 0] = [0, 1]
            with np.errstate(all="ignore"):
                decoded = gguf.dequantize(data, kind)
            if np.isfinite(decoded).all():
                break
        writer.add_tensor(name, data, raw_dtype=kind)
        writer.add_tensor(f"{name}.decoded", decoded)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


# Each packer gives a matrix's tensors, and the weights that they stand for.
Packer = Callable[[Tensor], tuple[Tensors, Tensor]]


def round_to_int4(weight: Tensor, group_of: Tensor, symmetric: bool, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The codes, each row's and group's scale and zero point, and the decoded weights."""
    groups = [weight[:, group_of == group] for group in range(int(group_of.max()) + 1)]
    scales = torch.stack([group.abs().amax(1) / 6 for group in groups], 1).to(dtype)
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(6, 11, scales.shape)
    scale, zero = scales.float()[:, group_of], zeros[:, group_of]
    codes = (weight / scale + zero).round().clamp(0, 15).long()
    return codes, scales, zeros, (codes - zero) * scale


def pack_rows(nibbles: Tensor, order: list[int] | None = None) -> Tensor:
    """Each eight of a row as an int32, the first in its lowest nibble."""
    eights = nibbles.reshape(len(nibbles), -1, 8)[..., order or list(range(8))]
    return (eights << 4 * torch.arange(8)).sum(-1).int()


def gptq(weight: Tensor, group: int, bias: int, desc_act: bool) -> tuple[Tensors, Tensor]:
    columns = weight.shape[1]
    group_of = (torch.randperm(columns) if desc_act else torch.arange(columns)) // (group if group > 0 else columns)
    codes, scales, zeros, decoded = round_to_int4(weight, group_of, not desc_act, torch.float16)
    tensors = {"qweight": pack_rows(codes).T, "qzeros": pack_rows(zeros.T - bias), "scales": scales.T}
    return tensors | {"g_idx": group_of.int(), "bias": torch.zeros(len(weight), dtype=torch.float16)}, decoded


def awq(weight: Tensor) -> tuple[Tensors, Tensor]:
    codes, scales, zeros, decoded = round_to_int4(weight, torch.arange(weight.shape[1]) // 32, False, torch.float16)
    packed = {"qweight": pack_rows(codes.T, AWQ_ORDER), "qzeros": pack_rows(zeros.T, AWQ_ORDER)}
    return packed | {"scales": scales.T}, decoded


def compressed_int4(weight: Tensor) -> tuple[Tensors, Tensor]:
    codes, scales, zeros, decoded = round_to_int4(weight, torch.arange(weight.shape[1]) // 16, False, torch.bfloat16)
    return {
        "weight_packed": pack_to_int32((codes - 8).to(torch.int8), 4),
        "weight_zero_point": pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }, decoded


def nvfp4(weight: Tensor, modelopt: bool) -> tuple[Tensors, Tensor]:
    whole = weight.abs().max() / (6 * 448)
    groups = weight.view(len(weight), -1, 16)
    scales = (groups.abs().amax(-1) / (6 * whole)).clamp(max=448).to(torch.float8_e4m3fn)
    scale = scales.float()[..., None] * whole
    codes = ((groups / scale)[..., None] - E2M1).abs().argmin(-1)
    pairs = codes.view(len(weight), -1, 2)
    packed = (pairs[..., 0] | pairs[..., 1] << 4).to(torch.uint8)
    if modelopt:
        own = {"weight": packed, "weight_scale_2": whole, "input_scale": torch.tensor(1.0)}
    else:
        own = {"weight_packed": packed, "weight_global_scale": 1 / whole[None]}
    return own | {"weight_scale": scales}, (E2M1[codes] * scale).view(weight.shape)


def compressed_scheme(name: str, weights: Json) -> Json:
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16} | weights}
    return {"quant_method": "compressed-tensors", "format": name, "config_groups": {"group_0": group}}


# fmt: off
FOUR_BIT_FORMATS: dict[str, tuple[Packer, Json]] = {
    "gptq": (partial(gptq, group=32, bias=1, desc_act=True),
             {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}),
    "gptq-v2": (partial(gptq, group=-1, bias=0, desc_act=False),
                {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": True, "checkpoint_format": "gptq_v2"}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}),
    "compressed-int4": (compressed_int4, compressed_scheme("pack-quantized", {"type": "int", "symmetric": False})),
    "compressed-nvfp4": (partial(nvfp4, modelopt=False), compressed_scheme("nvfp4-pack-quantized", {"type": "float"})),
    "modelopt-nvfp4": (partial(nvfp4, modelopt=True), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
}
# fmt: on


def write_four_bit(out: Path, scratch: Path) -> None:
    config = make_config(FOUR_BIT, moe=True)
    original = split_experts(random_checkpoint(config, False))
    for name, (packer, scheme) in FOUR_BIT_FORMATS.items():
        stored: Tensors = {}
        decoded = dict(original)
        for tensor, value in original.items():
            if QUANTISED.search(tensor):
                parts, decoded[tensor] = packer(value.float())
                stored |= {re.sub("weight$", part, tensor): data.contiguous() for part, data in parts.items()}
            elif scheme["quant_method"] in ("gptq", "awq"):  # These tools work in float16, and use all its bits.
                stored[tensor] = decoded[tensor] = (value.float() * (1 + 0.01 * torch.rand(value.shape))).half()
            else:
                stored[tensor] = value
        folder = out / name
        folder.mkdir(parents=True, exist_ok=True)
        save_file({key: value for key, value in stored.items() if "visual" not in key}, folder / "model.safetensors")
        text_only = {key: value for key, value in config.items() if key != "vision_config"}
        write_json(folder / "config.json", text_only | {"quantization_config": scheme})
        write_qwen35_cases(folder, config, decoded, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        llama = LlamaCpp(args.llama_cpp.resolve(), Path(scratch))
        write_qwen35_ggufs(llama, args.out)
        for kind in ("llama", "qwen3_moe"):
            write_plain_gguf(llama, args.out, kind)
        write_four_bit(args.out, llama.scratch)
        for kind in ("qwen2", "mixtral"):
            write_plain_gguf(llama, args.out, kind)
    write_blocks(args.out / "blocks.gguf", args.seed)


if __name__ == "__main__":
    main()
