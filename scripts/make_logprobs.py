"""Write the log probabilities that transformers gives the longest case of each tiny checkpoint, and its greedy tokens
under a repetition penalty.

python scripts/make_logprobs.py engine/tests/checkpoints/qwen3 engine/tests/checkpoints/qwen3-next
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from make_fixtures import numbers, write_json
from transformers import AutoModelForCausalLM

REPETITION_PENALTY = 1.3


def main() -> None:
    torch.set_grad_enabled(False)
    for folder in map(Path, sys.argv[1:]):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        cases = json.loads((folder / "expected.json").read_text())["cases"]
        tokens = torch.tensor(cases[-1]["input_ids"] + cases[-1]["greedy"])
        logprobs = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)

        prompt = cases[1]["input_ids"]
        penalised = model.generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=len(cases[1]["greedy"]),
            repetition_penalty=REPETITION_PENALTY,
        )
        expected = {
            "transformers": transformers.__version__,
            "chosen": numbers(logprobs.gather(1, tokens[1:, None])[:, 0]),
            "likeliest": numbers(logprobs.max(-1).values),
            "repetition_penalty": REPETITION_PENALTY,
            "penalised": penalised[0, len(prompt) :].tolist(),
        }
        write_json(folder / "logprobs.json", expected)


if __name__ == "__main__":
    main()
