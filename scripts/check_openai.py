"""Hold a server to a file of expected texts through the official client, one case at a time and then all at once.

OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=... python scripts/check_openai.py smollm2.json
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from openai import OpenAI


def ask(client: OpenAI, case: dict[str, Any], streamed: bool) -> str | None:
    options: dict[str, Any] = {"model": client.models.list().data[0].id, "max_tokens": 48, "temperature": 0}
    if not case.get("messages"):
        if streamed:
            pieces = client.completions.create(prompt=case["prompt"], stream=True, **options)
            return "".join(piece.choices[0].text for piece in pieces)
        return str(client.completions.create(prompt=case["prompt"], **options).choices[0].text)
    if streamed:
        chunks = client.chat.completions.create(messages=case["messages"], stream=True, **options)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return str(client.chat.completions.create(messages=case["messages"], **options).choices[0].message.content)


def main() -> None:
    client, cases = OpenAI(), json.loads(Path(sys.argv[1]).read_text())["cases"]
    alone = [ask(client, case, False) for case in cases]
    with ThreadPoolExecutor(len(cases)) as pool:
        together = list(pool.map(lambda case: ask(client, case, True), cases))
    for case, *texts in zip(cases, alone, together, strict=True):
        if texts != [case["text"]] * 2:
            sys.exit(f"expected {case['text']!r}, and got {texts}")


if __name__ == "__main__":
    main()
