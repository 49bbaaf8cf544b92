#!/usr/bin/env python3
"""Run `moonwell bench` and another engine in turn, and print the medians of both beside the limit.

compare.py llama.cpp --model DIR --llama-bench PATH --gguf FILE    decoding and prefill, on the CPU unless told
compare.py pytorch --model DIR                                     the BF16 matrix-vector product on the GPU

Other options are passed on to `bench`.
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
DECODE = 16


def output_of(*command: object) -> Any:
    return json.loads(subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE).stdout)


def all_memory_but(spared: int) -> bytes:
    """While this is kept, an engine has only so many bytes, its page cache included. Needs Linux, and no swap."""
    kilobytes = {line.split(":")[0]: int(line.split()[1]) for line in Path("/proc/meminfo").read_text().splitlines()}
    if kilobytes["SwapTotal"]:
        raise SystemExit("--gigabytes holds nothing back while there is swap: turn that off")
    return b"\1" * (kilobytes["MemAvailable"] * 1024 - spared)


def llama_placement(gpu_gigabytes: float | None, gguf: Path) -> list[object]:
    """Unless all of the model fits easily, it is told how much of the card to leave free."""
    if gpu_gigabytes is None:
        return ["-ngl", 0, "-dev", "none", "-nopo", 1]
    if gpu_gigabytes * 1e9 > 2 * gguf.stat().st_size:
        return ["-ngl", 999]
    free = output_of("nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits")
    return ["-fitt", max(512, free - int(gpu_gigabytes * 1e9 / 2**20))]


def llama_cpp(args: argparse.Namespace, _: list[Measurement]) -> list[float]:
    """Tokens a second in decoding and in prefill, each on all the threads or on half, whichever is quicker."""
    prefill, loading = (0, "mmap") if args.gigabytes else (args.prefill, "none")
    threads = f"{args.threads // 2},{args.threads}" if args.threads > 2 else args.threads
    options = ["-t", threads, "-p", prefill, "-n", DECODE, "-r", args.rounds, "--load-mode", loading, "-o", "json"]
    rows = output_of(args.llama_bench, "-m", args.gguf, *options, *llama_placement(args.gpu_gigabytes, args.gguf))
    prompts = sorted({row["n_prompt"] for row in rows})
    return [max(statistics.median(row["samples_ts"]) for row in rows if row["n_prompt"] == each) for each in prompts]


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
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prefill", type=int, default=128, help="tokens in the prompt")
    parser.add_argument(
        "--gpu-gigabytes", type=float, help="on an NVIDIA GPU, with both engines held to this much of it"
    )
    parser.add_argument("--gigabytes", type=float, help="decode only, with both engines held to this much RAM")
    parser.add_argument("--turns", type=int, default=3, help="how often each engine is started")
    parser.add_argument("--rounds", type=int, default=3, help="measurements in each turn")
    args, for_moonwell = parser.parse_known_args()

    rival: Callable[[argparse.Namespace, list[Measurement]], list[float]]
    if args.rival == "pytorch":
        rival, options = pytorch, ["--device", "gpu", "--only", "kernels"]
    elif args.llama_bench and args.gguf:
        rival = llama_cpp
        work = f"decode --memory {args.gigabytes}GB" if args.gigabytes else f"model --prefill {args.prefill}"
        device = f"gpu --gpu-memory {args.gpu_gigabytes}GB" if args.gpu_gigabytes else "cpu"
        options = f"--device {device} --threads {args.threads} --decode {DECODE} --only {work}".split()
    else:
        parser.error("llama.cpp needs --llama-bench and --gguf")

    options += for_moonwell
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
