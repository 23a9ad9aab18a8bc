"""Hold a server's log probabilities, and lm-eval's scores through it, to those of transformers on the same model.

pip install 'lm-eval[api,hf]' openai
twinfer serve --model HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --max-num-batched-tokens 64 &
python scripts/check_scores.py http://127.0.0.1:8000

The small token budget makes the prompts run in chunks. The two tasks are made up here, so that no data set is needed.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

Json = dict[str, Any]

TOLERANCE = 1e-3
NEW_TOKENS = 16
QUESTIONS = 200
NAMES = ["Ada", "Ben", "Cleo", "Dan", "Eve", "Finn", "Gus", "Hana"]
THINGS = ["kite", "drum", "lamp", "boat", "coat", "book", "ring", "cake"]
# The metric of each task, and the rest of its file.
TASKS: dict[str, tuple[str, Json]] = {
    "owners_choice": ("acc", {"output_type": "multiple_choice", "doc_to_choice": "things", "doc_to_target": "label"}),
    "owners_free": (
        "exact_match",
        {
            "output_type": "generate_until",
            "doc_to_target": " {{things[label]}}",
            "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
        },
    ),
}


def made_up_question(rng: random.Random) -> Json:
    """Who owns what, with a swap that a small model often loses track of."""
    names, things = rng.sample(NAMES, 4), rng.sample(THINGS, 4)
    story = " ".join(f"{name} has the {thing}." for name, thing in zip(names, things, strict=True))
    asked = rng.randrange(4)
    label = {0: 1, 1: 0}.get(asked, asked)
    return {
        "text": f"{story} {names[0]} and {names[1]} swap. Now {names[asked]} has the",
        "things": things,
        "label": label,
    }


def check_logprobs(url: str, name: str) -> bool:
    """An echoed prompt, and then an answer to it whose prompt comes from the prefix cache."""
    rng = random.Random(1)
    prompt = AutoTokenizer.from_pretrained(name)(" ".join(made_up_question(rng)["text"] for _ in range(20))).input_ids
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    client = OpenAI(base_url=f"{url}/v1", api_key="none")
    request: Json = {"model": name, "prompt": prompt, "max_tokens": NEW_TOKENS, "logprobs": 1, "temperature": 0}
    request["extra_body"] = {"return_token_ids": True, "ignore_eos": True}
    client.completions.create(**request)

    errors = []
    for echo in (True, False):
        response: Any = client.completions.create(echo=echo, **request)
        found = torch.tensor([each for each in response.choices[0].logprobs.token_logprobs if each is not None])
        tokens = torch.tensor(prompt + response.choices[0].token_ids)
        expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[-len(found) :, 0]
        errors.append(float((found - expected).abs().max()))
        cached = response.usage.prompt_tokens_details.cached_tokens
        print(f"{len(found)} log probabilities, after {cached} cached tokens: the largest error is {errors[-1]:.1e}")
    return max(errors) < TOLERANCE and cached > 0


def write_tasks(folder: Path) -> None:
    rng = random.Random(0)
    data = folder / "questions.jsonl"
    data.write_text("".join(json.dumps(made_up_question(rng)) + "\n" for _ in range(QUESTIONS)))
    for name, (metric, settings) in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        task = {"task": name, "doc_to_text": "text", "metric_list": [{"metric": metric}]}
        (folder / f"{name}.yaml").write_text(json.dumps(task | source | settings))


def run_lm_eval(folder: Path, kind: str, model_args: str) -> Json:
    line = [sys.executable, "-m", "lm_eval", "--model", kind, "--model_args", model_args, "--batch_size", "16"]
    line += ["--tasks", ",".join(TASKS), "--include_path", str(folder), "--output_path", str(folder / kind)]
    subprocess.run([*line, "--device", "cpu"], check=True, stdout=subprocess.DEVNULL)
    return dict(json.loads(next((folder / kind).rglob("results_*.json")).read_text())["results"])


def check_lm_eval(url: str, name: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder))
        served = run_lm_eval(Path(folder), "local-completions", f"model={name},base_url={url}/v1/completions")
        direct = run_lm_eval(Path(folder), "hf", f"pretrained={name},dtype=float32")
    agreements = []
    for task, (metric, _) in TASKS.items():
        found, expected = served[task][f"{metric},none"], direct[task][f"{metric},none"]
        error = direct[task][f"{metric}_stderr,none"]
        print(f"{task}: {metric} is {found:.3f} through the server, and {expected:.3f} ± {error:.3f} in transformers")
        agreements.append(abs(found - expected) <= error and expected > 0)
    return all(agreements)


def main() -> None:
    torch.set_grad_enabled(False)
    url = sys.argv[1]
    name = OpenAI(base_url=f"{url}/v1", api_key="none").models.list().data[0].id
    if not all([check_logprobs(url, name), check_lm_eval(url, name)]):
        sys.exit("the server does not score as transformers does")


if __name__ == "__main__":
    main()
