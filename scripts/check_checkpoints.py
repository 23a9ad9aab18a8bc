"""Hold `twinfer generate` to the expected outputs of the checkpoints in a folder, with graphs and without.

[RANKS=2] python3 scripts/check_checkpoints.py TWINFER FOLDER BACKEND...
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TOLERANCE = 1e-3


def check(twinfer: str, folder: Path, backend: str, eager: bool) -> bool:
    case = json.loads((folder / "expected.json").read_text())["cases"][-1]
    model = folder if (folder / "config.json").exists() else min(folder.glob("*.gguf"))
    command = [twinfer, "generate", "--json", "--logits", "--ignore-eos", "--dtype=float32", f"--model={model}"]
    command += [f"--backend={backend}", f"--set=engine.enforce_eager={json.dumps(eager)}"]
    command += [f"--max-tokens={len(case['greedy'])}", f"--token-ids={','.join(map(str, case['input_ids']))}"]
    command += [f"--set=engine.tensor_parallel_size={os.environ.get('RANKS', '1')}"]
    answer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    error: float = max(abs(ours - theirs) for ours, theirs in zip(answer["prompt_logits"], case["logits"], strict=True))
    same: bool = answer["token_ids"] == case["greedy"]
    print(f"{folder.name} on {backend}, enforce_eager {eager}: logits within {error:.1e}, same tokens: {same}")
    return same and error < TOLERANCE


def main() -> None:
    twinfer, root, *backends = sys.argv[1:]
    folders = sorted(path.parent for path in Path(root).glob("*/expected.json"))
    runs = [(folder, backend, eager) for folder in folders for backend in backends for eager in (False, True)]
    with ThreadPoolExecutor(1 if "RANKS" in os.environ else 4) as pool:
        passed = list(pool.map(lambda run: check(twinfer, *run), runs))
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
