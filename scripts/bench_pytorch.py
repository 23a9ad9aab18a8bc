"""Time PyTorch (cuBLAS, flash attention) on the cases of a `twinfer kernels bench` result that it has kernels for.

python3 scripts/bench_pytorch.py bench.json

PyTorch gets bf16 weights and an unpaged bf16 cache. With no GPU it runs on the CPU, and says so.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REPEATS = 20


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def equivalent(op: str, shape: str) -> Callable[[], object] | None:
    if op == "gemm" and (sizes := re.match(r"(\d+) x (\d+) x (\d+)", shape)):
        rows, outputs, inputs = map(int, sizes.groups())
        x, weights = noise(rows, inputs), noise(outputs, inputs)
        return lambda: functional.linear(x, weights)
    sizes = re.match(r"(\d+)/(\d+) heads of (\d+),.* (\d+) x (\d+) tokens after (\d+)", shape)
    if op.startswith("attention") and sizes:
        heads, kv_heads, dim, batch, tokens, cached = map(int, sizes.groups())
        queries = noise(batch, heads, tokens, dim)
        keys, values = (noise(batch, kv_heads, cached + tokens, dim) for _ in range(2))
        attend = functional.scaled_dot_product_attention
        return lambda: attend(queries, keys, values, is_causal=cached == 0, enable_gqa=True)
    return None


def micros(call: Callable[[], object]) -> float:
    """As twinfer times: a graph of repeated calls, by device events."""
    call()
    if DEVICE == "cpu":
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1e6
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(REPEATS):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (start, end):
        graph.replay()
        event.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / REPEATS


def main() -> None:
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}")
    for case in json.loads(Path(sys.argv[1]).read_text())["cases"]:
        if call := equivalent(case["op"], case["shape"]):
            ours, theirs = case["micros"], micros(call)
            print(f"{case['label']}: {case['backend']} {ours:.1f} us, PyTorch {theirs:.1f} us, {ours / theirs:.2f} x")


if __name__ == "__main__":
    main()
