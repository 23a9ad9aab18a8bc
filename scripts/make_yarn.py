"""Write what transformers computes from the tiny checkpoints once their configs ask for YaRN.

python scripts/make_yarn.py engine/tests/checkpoints
"""

import json
import sys
import tempfile
from pathlib import Path

import make_architectures
import make_fixtures
import torch
import transformers
from make_fixtures import Json, write_json
from transformers import AutoModelForCausalLM

PROMPT_LENGTH = 70
KEPT = ("input_ids", "greedy", "logits", "final_step_logits")
YARN: Json = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
# Each is a checkpoint, and the keys that are set in its language model's config. A table is updated, not replaced.
# fmt: off
VARIANTS: list[tuple[str, Json]] = [
    # As Qwen's model cards have users add it.
    ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}}),
    ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 0.8}}),
    ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    # An mscale counts only with the other, and the factor follows from the two contexts.
    ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "factor": None, "original_max_position_embeddings": 128}}),
    # The blend ends beyond the last pair.
    ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0}}),
    # M-RoPE, on a quarter of each head.
    ("moe-fp8", {"rope_parameters": YARN}),
]
# fmt: on


def write_variant(checkpoint: Path, changes: Json, folder: Path) -> None:
    for file in checkpoint.glob("model*"):
        (folder / file.name).symlink_to(file.resolve())
    config = json.loads((checkpoint / "config.json").read_text())
    text = config.get("text_config", config)
    for key, table in changes.items():
        text[key] = text.get(key, {}) | table
    write_json(folder / "config.json", config)


def run_case(folder: Path) -> Json:
    if "text_config" not in json.loads((folder / "config.json").read_text()):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        return make_architectures.run_case(model, PROMPT_LENGTH)
    model, mtp = make_fixtures.load(folder)
    while (case := make_fixtures.run_case(model, mtp, make_fixtures.random_ids(PROMPT_LENGTH), {})) is None:
        pass
    return {key: case[key] for key in KEPT}


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(1)
    root = Path(sys.argv[1])
    variants = []
    for name, changes in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            write_variant(root / name, changes, Path(folder))
            variants.append({"checkpoint": name, "changes": changes, "cases": [run_case(Path(folder))]})
    write_json(root / "yarn.json", {"transformers": transformers.__version__, "variants": variants})


if __name__ == "__main__":
    main()
