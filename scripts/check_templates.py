"""Hold the tokens of chats to those that transformers gives them, for every template in a folder.

pip install transformers jinja2 && pip install --no-deps --target published trl
python scripts/check_templates.py target/release/twinfer published/trl/chat_templates

The package trl has the published templates of many families. Further arguments are models, whose own tokenizers and
templates are compared too.
"""

import copy
import json
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

Json = dict[str, Any]

CONFIG = Path(__file__).parent.parent / "engine/tests/checkpoints/llama/config.json"
AWKWARD = "Is 1 < 2 & 'é' \"中\" 😀\tso?\n"
# fmt: off
TOOLS: list[Json] = [
    {"type": "function", "function": {"name": "weather", "description": AWKWARD, "parameters": {
        "type": "object", "required": ["city"], "properties": {
            "city": {"type": "string", "description": "Where <exactly>"},
            "unit": {"type": "string", "enum": ["C", "F"], "description": "It's a scale", "default": None},
            "days": {"type": "array", "items": {"type": "integer"}, "description": "When", "default": []},
            "error": {"type": "number", "minimum": 1e-07, "maximum": 2.0, "description": "How far off"}}}}},
    {"type": "function", "function": {"name": "clock", "description": "The time", "parameters": {
        "type": "object", "properties": {}}}},
]
ARGUMENTS = {"city": AWKWARD, "days": [1, 2], "exact": True, "error": 0.5, "area": {"z": None, "a": "b"}}
CALLS = [{"id": "abcdefgh1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}},
         {"id": "abcdefgh2", "type": "function", "function": {"name": "clock", "arguments": {}}}]
# fmt: on


def message(role: str, content: str, **others: Any) -> Json:
    return {"role": role, "content": content, **others}


SYSTEM = message("system", "Be brief. ")
QUESTION = message("user", AWKWARD)
RESULTS = [message("tool", '{"ok": 1}', tool_call_id=call["id"]) for call in CALLS]
CHATS: dict[str, Json] = {
    "one message": {"messages": [QUESTION]},
    "turns": {"messages": [SYSTEM, QUESTION, message("assistant", "<think>\nHm.\n</think>\n\nYes."), QUESTION]},
    "reasoning": {"messages": [QUESTION, message("assistant", "Yes.", reasoning="Hm."), QUESTION]},
    "no thinking": {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    "finished": {"messages": [QUESTION, message("assistant", "Yes.")], "add_generation_prompt": False},
    "continued": {
        "messages": [QUESTION, message("assistant", "It is ")],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
    "tools": {"messages": [SYSTEM, QUESTION], "tools": TOOLS},
    "one call": {"messages": [QUESTION, message("assistant", "", tool_calls=CALLS[:1]), RESULTS[0]], "tools": TOOLS},
    "two calls": {"messages": [QUESTION, message("assistant", "Wait.", tool_calls=CALLS), *RESULTS], "tools": TOOLS},
}


@contextmanager
def simulated_server(twinfer: str, folder: Path) -> Iterator[str]:
    shutil.copy(CONFIG, folder)
    line = [twinfer, "serve", "--simulated", "--model", str(folder), "--port", "0"]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            yield next(line.split()[-1] for line in server.stderr if line.startswith("Listening on"))
        finally:
            server.kill()


def tokens_of_server(url: str, body: Json) -> list[int] | str:
    """The tokens, or why there are none. A client sends a call's arguments as text."""
    body = copy.deepcopy(body)
    for each in body.get("messages", []):
        for call in each.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    try:
        with urllib.request.urlopen(f"{url}/tokenize", json.dumps(body).encode()) as response:
            return list(json.load(response)["tokens"])
    except urllib.error.HTTPError as error:
        return str(json.load(error)["error"]["message"])


def tokens_of_transformers(tokenizer: Any, body: Json) -> list[int] | None:
    """None if the template refuses the chat."""
    if "prompt" in body:
        return list(tokenizer(body["prompt"])["input_ids"])
    options: Json = {"add_generation_prompt": True} | copy.deepcopy(body)
    options |= options.pop("chat_template_kwargs", {})
    try:
        return list(tokenizer.apply_chat_template(options.pop("messages"), **options)["input_ids"])
    except Exception:  # noqa: BLE001 - a template may raise anything
        return None


def compare(twinfer: str, name: str, folder: Path) -> list[bool]:
    """Whether each prompt that transformers renders has the same tokens. One that has not is printed."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    agreements = []
    with simulated_server(twinfer, folder) as url:
        for case, body in (CHATS | {"raw": {"prompt": AWKWARD * 20}}).items():
            # A template may have the time in it, so a difference counts only if it lasts.
            for _ in range(2):
                expected = tokens_of_transformers(tokenizer, body)
                found = tokens_of_server(url, body)
                if expected in (None, found):
                    break
            else:
                print(f"{name}, {case}: {first_difference(tokenizer, expected or [], found)}")
            if expected is not None:
                agreements.append(found == expected)
    return agreements


def first_difference(tokenizer: Any, expected: list[int], found: list[int] | str) -> str:
    if isinstance(found, str):
        return found
    same = next((place for place, (a, b) in enumerate(zip(expected, found, strict=False)) if a != b), len(found))
    around = slice(max(same - 30, 0), same + 50)
    return f"expected {tokenizer.decode(expected[around])!r}, and found {tokenizer.decode(found[around])!r}"


def write_byte_tokenizer(folder: Path) -> None:
    """One token for each byte, with truncation and padding that must not be applied."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=4000)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def main() -> None:
    twinfer, published, *model_ids = sys.argv[1:]
    templates = sorted(Path(published).glob("*.jinja"))
    agreements = []
    for template in templates:
        with tempfile.TemporaryDirectory() as folder:
            write_byte_tokenizer(Path(folder))
            shutil.copy(template, Path(folder, "chat_template.jinja"))
            agreements += compare(twinfer, template.name, Path(folder))
    for model_id in model_ids:
        with tempfile.TemporaryDirectory() as folder:
            snapshot_download(model_id, allow_patterns=["*token*.json", "chat_template.*"], local_dir=folder)
            agreements += compare(twinfer, model_id, Path(folder))
    print(f"{sum(agreements)} of {len(agreements)} prompts agree, of {len(templates) + len(model_ids)} templates")
    if not templates or not all(agreements):
        sys.exit(1)


if __name__ == "__main__":
    main()
