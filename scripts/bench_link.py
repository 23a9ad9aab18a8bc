"""Measure transfers between two network namespaces, on links that `tc` slows.

sudo -E python scripts/bench_link.py target/release/twinfer [RATE ...]

For each rate, as `tc` writes it or `none`, this gives the error of the TTFT that `compare` simulates, and the rate of
twinfer's transfers beside that of NIXL's Python package reading as many bytes in one piece. The first core runs the
prefill side and the second the decode side. twinfer needs the feature `nixl`, and Python the packages `nixl-cu12` and
`numpy`.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

DEFAULT_RATES = ["200mbit", "1gbit", "none"]
TURNS = 3
PEER_READS = 9
# Within 198.18.0.0/15, which RFC 2544 keeps for tests. The command's own address ends in 254.
SUBNET = "198.19.255"
BRIDGE = "twinfer-bench"
PREFILL, DECODE = 0, 1
BYTES_PER_MIB = 1 << 20
SETTINGS = ["prefill.replicas=1", "decode.replicas=1", "workload.input_len=512", "workload.output_len=8"]
# Clients, each with the number of requests.
LOADS = {1: 16, 4: 32}


def shell(line: str) -> None:
    subprocess.run(line.split(), check=True)


def namespace(side: int) -> str:
    return f"twinfer-bench{side}"


def launcher(side: int) -> str:
    variables = f"UCX_TLS=tcp,self TWINFER_TRANSFER_HOST={SUBNET}.{side + 1}"
    return f"ip netns exec {namespace(side)} taskset -c {side} env {variables}"


@contextlib.contextmanager
def two_hosts(rate: str) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        shell(f"ip link add {BRIDGE} up type bridge")
        undo.callback(shell, f"ip link delete {BRIDGE}")
        shell(f"ip address add {SUBNET}.254/24 dev {BRIDGE}")
        for side in (PREFILL, DECODE):
            name = namespace(side)
            shell(f"ip netns add {name}")
            undo.callback(shell, f"ip netns delete {name}")
            shell(f"ip link add {name} up master {BRIDGE} type veth peer name eth0 netns {name}")
            undo.callback(shell, f"ip link delete {name}")
            shell(f"ip -n {name} address add {SUBNET}.{side + 1}/24 dev eth0")
            shell(f"ip -n {name} link set eth0 up")
            shell(f"ip -n {name} link set lo up")
        if rate != "none":
            shell(f"tc -n {namespace(PREFILL)} qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 20ms")
        yield


def compare(twinfer: str, clients: int) -> Any:
    settings = [*SETTINGS, f"workload.max_concurrency={clients}", f"workload.num_prompts={LOADS[clients]}"]
    command = [twinfer, "compare", "smollm2-cpu", "--json", *(f"--set={setting}" for setting in settings)]
    command += [f"--launcher={launcher(side)}" for side in (PREFILL, DECODE)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def be_nixl_side(side: int, size: int) -> None:
    """The prefill side prints where its memory is, and the decode side, which is told that, its bytes per second."""
    import numpy
    from nixl_cu12 import nixl_agent, nixl_agent_config

    agent = nixl_agent(namespace(side), nixl_agent_config(backends=["UCX"], enable_prog_thread=side == PREFILL))
    memory = numpy.ones(size, dtype=numpy.uint8)
    agent.register_memory(agent.get_reg_descs([(memory.ctypes.data, size, 0, "")], "DRAM"))
    if side == PREFILL:
        print("answer", memory.ctypes.data, agent.get_agent_metadata().hex(), flush=True)
        sys.stdin.read()
        return

    address, metadata = input().split()
    peer = agent.add_remote_agent(bytes.fromhex(metadata))
    own, remote = (agent.get_xfer_descs([(start, size, 0)], "DRAM") for start in (memory.ctypes.data, int(address)))
    handle = agent.initialize_xfer("READ", own, remote, peer)
    seconds = []
    for _ in range(PEER_READS):
        start = time.perf_counter()
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        seconds.append(time.perf_counter() - start)
        assert state == "DONE", state
    print("answer", size / statistics.median(seconds), flush=True)


def nixl_rate(size: int) -> float:
    def start(side: int) -> "subprocess.Popen[str]":
        command = [*launcher(side).split(), sys.executable, __file__, "--side", str(side), str(size)]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def answer(process: "subprocess.Popen[str]") -> str:
        assert process.stdout
        return next(line for line in process.stdout if line.startswith("answer ")).removeprefix("answer ")

    with start(PREFILL) as owner, start(DECODE) as reader:
        assert owner.stdin and reader.stdin
        print(answer(owner), file=reader.stdin, flush=True)
        rate = float(answer(reader))
        owner.stdin.close()
    return rate


def spread(figures: list[float], form: str) -> str:
    return f"{statistics.median(figures):{form}} ({min(figures):{form}} to {max(figures):{form}})"


def measure(twinfer: str, rate: str) -> None:
    columns: dict[str, list[float]] = {}
    with two_hosts(rate):
        for _ in range(TURNS):
            figures = {}
            for clients in LOADS:
                report = compare(twinfer, clients)
                measured, simulated = (report[twin]["mean_ttft_ms"] for twin in ("measured", "simulated"))
                figures[f"measured TTFT in ms, {clients} at once"] = measured
                figures[f"error of the simulated one in %, {clients} at once"] = 100 * (simulated / measured - 1)
                if clients == 1:
                    transfer = report["measured"]["transfer"]
            size = transfer["mean_mib"] * BYTES_PER_MIB
            own = size / transfer["mean_ms"] * 1e3
            peer = nixl_rate(round(size))
            figures |= {"twinfer, MB/s": own / 1e6, "NIXL alone, MB/s": peer / 1e6, "ratio in %": 100 * own / peer}
            for name, figure in figures.items():
                columns.setdefault(name, []).append(figure)
    print(f"Rate {rate}, caches of {size / 1e6:.1f} MB; the median of {TURNS} turns, and their range:")
    for name, column in columns.items():
        print(f"  {name}: {spread(column, '.1f')}", flush=True)


def main() -> None:
    match sys.argv[1:]:
        case ["--side", side, size]:
            be_nixl_side(int(side), int(size))
        case [twinfer, *rates]:
            for rate in rates or DEFAULT_RATES:
                measure(os.path.abspath(twinfer), rate)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
