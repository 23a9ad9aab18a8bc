"""Build a tiny random checkpoint of each architecture besides Qwen3.5, with what transformers computes from it.

python scripts/make_architectures.py engine/tests/checkpoints
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from make_fixtures import MIN_TOKEN_MARGIN, STEPS, Json, numbers, random_tensor, write_json
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 100
# fmt: off
COMMON: Json = {"vocab_size": VOCABULARY, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2,
                "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 4096,
                "bos_token_id": None, "eos_token_id": None}
EXPERTS: Json = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CONFIGS: dict[str, Json] = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5000.0, "factor": 8.0, "low_freq_factor": 1.0,
                                  "high_freq_factor": 4.0, "original_max_position_embeddings": 64}},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "qwen3_next": EXPERTS | {"num_hidden_layers": 4, "shared_expert_intermediate_size": 32, "mlp_only_layers": [1],
                             "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
                             "linear_value_head_dim": 8},
    "qwen2": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 256},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
}
# fmt: on


def run_case(model: Any, length: int) -> Json:
    """Greedy decoding of a random prompt, which is redrawn until no token is chosen by a near tie."""
    while True:
        prompt = torch.randint(VOCABULARY, (length,)).tolist()
        tokens: list[int] = []
        steps = []
        for _ in range(STEPS):
            steps.append(model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1])
            tokens.append(int(steps[-1].argmax()))
        best = torch.stack(steps).topk(2).values
        if (best[:, 0] - best[:, 1]).min() >= MIN_TOKEN_MARGIN:
            logits = {"logits": numbers(steps[0]), "final_step_logits": numbers(steps[-1])}
            return {"input_ids": prompt, "greedy": tokens} | logits


def main() -> None:
    torch.set_grad_enabled(False)
    torch.manual_seed(1)
    for kind, config in CONFIGS.items():
        folder = Path(sys.argv[1]) / kind.replace("_", "-")
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **COMMON | config), dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            parameter.copy_(random_tensor(name, parameter.shape))
        model.save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        stored = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        cases = [run_case(stored, length) for length in (1, 65, 200)]
        write_json(folder / "expected.json", {"transformers": transformers.__version__, "cases": cases})


if __name__ == "__main__":
    main()
