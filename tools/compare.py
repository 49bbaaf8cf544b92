#!/usr/bin/env python3
"""Run `moonwell bench` and another engine in turn, and print the medians of both beside the limit.

compare.py llama.cpp --model DIR --llama-bench PATH --gguf FILE    decoding and prefill on the CPU
compare.py pytorch --model DIR                                     the BF16 matrix-vector product on the GPU
"""

import argparse
import json
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Measurement = dict[str, Any]
PREFILL, DECODE = 128, 16


def output_of(*command: object) -> Any:
    return json.loads(subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE).stdout)


def all_memory_but(spared: int) -> bytes:
    """While this is kept, an engine has only so many bytes, its page cache included. Needs Linux, and no swap."""
    kilobytes = {line.split(":")[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
    if kilobytes["SwapTotal"]:
        raise SystemExit("--gigabytes holds nothing back while there is swap: turn that off")
    return b"\1" * (kilobytes["MemAvailable"] * 1024 - spared)


def llama_cpp(args: argparse.Namespace, _: list[Measurement]) -> list[float]:
    """Tokens a second in decoding and in prefill."""
    prefill, loading = (0, "mmap") if args.gigabytes else (PREFILL, "none")
    options = ["-t", args.threads, "-p", prefill, "-n", DECODE, "-r", args.rounds, "--load-mode", loading, "-o", "json"]
    rows = output_of(args.llama_bench, "-m", args.gguf, *options)
    return [statistics.median(row["samples_ts"]) for row in sorted(rows, key=lambda row: row["n_prompt"])]


def pytorch(args: argparse.Namespace, ours: list[Measurement]) -> list[float]:
    """GB/s, timed as we time ours: by the wall clock over many launches, on 1 GiB of matrices in rotation."""
    import torch

    outputs, depth = map(int, re.findall(r"\d+", ours[0]["name"])[1:3])
    size = 2 * outputs * depth
    matrices = [torch.randn(outputs, depth, device="cuda", dtype=torch.bfloat16) for _ in range(2**30 // size)]
    x = torch.randn(1, depth, device="cuda", dtype=torch.bfloat16)

    def rate(launches: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for turn in range(launches):
            torch.nn.functional.linear(x, matrices[turn % len(matrices)])
        torch.cuda.synchronize()
        return launches * size / (time.perf_counter() - start) / 1e9

    rate(8192)
    return [statistics.median(rate(2048) for _ in range(args.rounds))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rival", choices=["llama.cpp", "pytorch"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--moonwell", default="target/release/moonwell")
    parser.add_argument("--llama-bench")
    parser.add_argument("--gguf")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--gigabytes", type=float, help="decode only, with both engines held to this much RAM")
    parser.add_argument("--turns", type=int, default=3, help="how often each engine is started")
    parser.add_argument("--rounds", type=int, default=3, help="measurements in each turn")
    args = parser.parse_args()

    rival: Callable[[argparse.Namespace, list[Measurement]], list[float]]
    if args.rival == "pytorch":
        rival, options = pytorch, ["--device", "gpu", "--only", "kernels"]
    elif args.llama_bench and args.gguf:
        rival = llama_cpp
        work = f"--only decode --memory {args.gigabytes}GB" if args.gigabytes else f"--only model --prefill {PREFILL}"
        options = f"--device cpu --threads {args.threads} --decode {DECODE} {work}".split()
    else:
        parser.error("llama.cpp needs --llama-bench and --gguf")

    _ballast = args.gigabytes and all_memory_but(int(args.gigabytes * 1e9))
    ours, theirs = [], []
    for _ in range(args.turns):
        report = output_of(args.moonwell, "bench", "--json", "--model", args.model, "--rounds", args.rounds, *options)
        ours.append(report["measurements"])
        theirs.append(rival(args, ours[-1]))

    print(f"{report['device']}\n\n| What | Limit | moonwell | {args.rival} |\n|---|--:|--:|--:|")
    for index, row in enumerate(ours[0]):
        limit, result = (statistics.median(turn[index][field] for turn in ours) for field in ("limit", "result"))
        results = [result] + ([statistics.median(turn[index] for turn in theirs)] if index < len(theirs[0]) else [])
        cells = " | ".join(f"{value:.4g} ({value / limit:.1%})" for value in results)
        print(f"| {row['name']} | {limit:.4g} {row['unit']} | {cells} |")


if __name__ == "__main__":
    main()
