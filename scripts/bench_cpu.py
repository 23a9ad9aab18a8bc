"""The measurements of scripts/bench-cpu, which builds what they run."""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf

TURNS = 3
PROMPT, OUTPUT, AT_ONCE = 512, 128, 16
CONTEXT = 4096
LONG_PROMPT = 3900
# The most tokens in a step, as by default in llama.cpp.
STEP_TOKENS = 512
POOL_BYTES = 512 << 20
THREADS = len(os.sched_getaffinity(0))
# llama.cpp gets the better of these in each figure.
FLASH_ATTENTION = ("on", "off")


@dataclass
class Speeds:
    """In tokens per second."""

    prefill: float
    decode: float
    long_decode: float
    at_once: float


@dataclass
class Twinfer:
    program: Path
    model: str
    peak_bytes: int = 0

    def speeds(self) -> Speeds:
        long_tpot_ms = self.run(clients=1, requests=1, prompt=LONG_PROMPT, output=OUTPUT)["mean_tpot_ms"]
        return Speeds(
            prefill=self.run(clients=1, requests=2, prompt=PROMPT, output=1)["total_token_throughput"],
            decode=self.run(clients=1, requests=1, prompt=1, output=OUTPUT)["output_throughput"],
            long_decode=1000 / long_tpot_ms,
            at_once=self.run(clients=AT_ONCE, requests=AT_ONCE, prompt=1, output=OUTPUT)["output_throughput"],
        )

    def run(self, clients: int, requests: int, prompt: int, output: int) -> dict[str, float]:
        settings = {
            "model.name": self.model,
            "engine.max_model_len": CONTEXT,
            "engine.max_num_batched_tokens": STEP_TOKENS,
            "engine.kv_cache_memory_bytes": POOL_BYTES,
            "workload.max_concurrency": clients,
            "workload.num_prompts": requests,
            "workload.input_len": prompt,
            "workload.output_len": output,
        }
        command = [str(self.program), "run", "--json", *(f"--set={key}={value}" for key, value in settings.items())]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert process.stdout
        summary = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("twinfer failed")
        self.peak_bytes = max(self.peak_bytes, usage.ru_maxrss * 1024)
        return json.loads(summary)


@dataclass
class LlamaCpp:
    bench: Path
    model: str

    def speeds(self) -> Speeds:
        return Speeds(
            prefill=max(self.alone(PROMPT, 0, flash) for flash in FLASH_ATTENTION),
            decode=max(self.alone(0, OUTPUT, flash) for flash in FLASH_ATTENTION),
            long_decode=max(self.alone(0, OUTPUT, flash, cached=LONG_PROMPT) for flash in FLASH_ATTENTION),
            at_once=max(self.at_once(flash) for flash in FLASH_ATTENTION),
        )

    def alone(self, prompt: int, output: int, flash: str, cached: int = 0) -> float:
        lengths = f"--n-depth {cached} --n-prompt {prompt} --n-gen {output}"
        flags = f"--repetitions 1 {lengths} --flash-attn {flash} --output jsonl"
        return self.run(self.bench, flags)["avg_ts"]

    def at_once(self, flash: str) -> float:
        flags = f"-c {CONTEXT} -npp 1 -ntg {OUTPUT} -npl {AT_ONCE} --flash-attn {flash} --output-format jsonl"
        return self.run(self.bench.with_name("llama-batched-bench"), flags)["speed_tg"]

    def run(self, program: Path, flags: str) -> dict[str, float]:
        command = [str(program), "--model", self.model, "--threads", str(THREADS), *flags.split()]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            sys.exit(result.stderr)
        return json.loads(next(line for line in result.stdout.splitlines() if line.startswith("{")))


def bytes_of_a_decode(path: str) -> float:
    """The weights that one token reads: its own experts, and no embedding but a tied one."""
    reader = gguf.GGUFReader(path)
    sizes = {tensor.name: float(tensor.n_bytes) for tensor in reader.tensors}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    architecture = reader.fields["general.architecture"].contents()
    if experts := reader.get_field(f"{architecture}.expert_count"):
        share = reader.fields[f"{architecture}.expert_used_count"].contents() / experts.contents()
        sizes |= {name: share * size for name, size in sizes.items() if "_exps." in name}
    return sum(sizes.values())


def main() -> None:
    built, bench, gguf_file, model = sys.argv[1:]
    twinfer, peer = Twinfer(Path(built, "twinfer"), model), LlamaCpp(Path(bench), gguf_file)
    turns, bandwidths = [], []
    for turn in range(TURNS):
        bandwidths.append(float(subprocess.check_output(Path(built, "read_bandwidth"))))
        turns.append((twinfer.speeds(), peer.speeds()))
        print(f"turn {turn + 1} of {TURNS} is done", file=sys.stderr)

    print(f"Tokens per second on {THREADS} threads: the median of {TURNS} turns, and the range of their ratios")
    labels = {
        "prefill": "prefill",
        "decode": "decode",
        "long_decode": f"after {LONG_PROMPT}",
        "at_once": f"{AT_ONCE} at once",
    }
    for figure, label in labels.items():
        pairs = [(getattr(ours, figure), getattr(theirs, figure)) for ours, theirs in turns]
        own_median, peer_median = map(statistics.median, zip(*pairs, strict=True))
        ratios = [ours / theirs for ours, theirs in pairs]
        print(
            f"{label:<10}  twinfer {own_median:7.1f}  llama.cpp {peer_median:7.1f}  "
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
    reading = statistics.median(ours.decode for ours, _ in turns) * bytes_of_a_decode(gguf_file) / 1e9
    bandwidth = statistics.median(bandwidths)
    print(f"A decode reads weights at {reading:.1f} GB/s: {reading / bandwidth:.0%} of the memory's {bandwidth} GB/s")
    file_and_pool = os.path.getsize(gguf_file) + POOL_BYTES
    print(f"Peak memory is {twinfer.peak_bytes / 1e6:.0f} MB: {twinfer.peak_bytes / file_and_pool:.2f} x file and pool")


if __name__ == "__main__":
    main()
