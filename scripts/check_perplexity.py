"""Hold a server's tokens and perplexity to those of llama.cpp on the same GGUF file and text.

twinfer serve --model MODEL.gguf &
python scripts/check_perplexity.py http://127.0.0.1:8000 LLAMA_CPP/build/bin MODEL.gguf TEXT

`llama-perplexity` cuts the text into chunks, and scores the second half of each, so the same is done here.
"""

import json
import math
import re
import subprocess
import sys
import urllib.request
from pathlib import Path
from typing import Any

CHUNK = 512
SCORED = CHUNK // 2 - 1
TOLERANCE = 0.01


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def log_probabilities(url: str, tokens: list[int], prefix: list[int]) -> list[float]:
    """A model that begins each text with a token has it in place of each chunk's first."""
    found = []
    for start in range(0, len(tokens) - CHUNK + 1, CHUNK):
        chunk = prefix + tokens[start + len(prefix) : start + CHUNK]
        answer = post(f"{url}/v1/completions", {"prompt": chunk, "max_tokens": 0, "echo": True, "logprobs": 0})
        found += answer["choices"][0]["logprobs"]["token_logprobs"][-SCORED:]
    return found


def run_peer(program: Path, model: str, text: str, *flags: str) -> subprocess.CompletedProcess[str]:
    command = [str(program), "--model", model, "--file", text, "--no-escape", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def main() -> None:
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    url, tools, model, text = sys.argv[1:]
    tokens = post(f"{url}/tokenize", {"prompt": Path(text).read_text()})["tokens"]
    peer_tokens = json.loads(run_peer(Path(tools, "llama-tokenize"), model, text, "--ids").stdout)
    print(f"{len(tokens)} tokens, which {'are' if tokens == peer_tokens else 'are NOT'} those of llama.cpp")

    scores = log_probabilities(url, tokens, prefix=post(f"{url}/tokenize", {"prompt": ""})["tokens"])
    ours = math.exp(-sum(scores) / len(scores))
    log = run_peer(Path(tools, "llama-perplexity"), model, text, "--ctx-size", str(CHUNK))
    theirs = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log.stdout + log.stderr)[0])
    error = ours / theirs - 1
    print(f"Perplexity over {len(scores)} of them: twinfer {ours:.4f}, llama.cpp {theirs:.4f}, {error:+.2%}")
    sys.exit(tokens != peer_tokens or abs(error) > TOLERANCE)


if __name__ == "__main__":
    main()
