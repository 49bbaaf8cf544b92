#!/usr/bin/env python3
"""Run full-size synthetic K3 in the shapes of several machines, each beside its limit and what `plan` forecast.

It needs a GPU with 80 GB and 128 GB of RAM. Drives are emulated, and unified memory is stood in for by the two together.
"""

import argparse
import json
import subprocess
from typing import Any, NamedTuple

GB = 1e9


class Machine(NamedTuple):
    host: float
    gpu: float
    drive: float


class Shape(NamedTuple):
    machine: Machine
    spine: str
    work: str = "--only decode --decode 8"


def streams(count: int) -> str:
    return f"--only decode --decode 3 --streams {count}"


LAPTOP, LARGE_LAPTOP = Machine(3, 45, 6.6), Machine(30, 75, 28)
DESKTOP, WORKSTATION = Machine(100, 22, 14), Machine(100, 75, 36)
WARM = "--only decode --decode 8 --warm-up 8"
SHAPES = {
    "laptop-int8": Shape(LAPTOP, "int8"),
    "laptop-packed": Shape(LAPTOP, "packed"),
    "large-laptop": Shape(LARGE_LAPTOP, "packed", WARM),
    "desktop": Shape(DESKTOP, "packed", WARM),
    "workstation-int8": Shape(WORKSTATION, "int8", WARM),
    "workstation-packed": Shape(WORKSTATION, "packed", WARM),
    "workstation-prefill": Shape(WORKSTATION, "packed", "--only prefill --prefill 4096"),
    "laptop-4-streams": Shape(LAPTOP, "packed", streams(4)),
    "laptop-16-streams": Shape(LAPTOP, "packed", streams(16)),
    "workstation-64-streams": Shape(WORKSTATION, "packed", streams(64)),
}


def row(name: str, moonwell: str, more: list[str]) -> str:
    (host, gpu, drive), spine, work = SHAPES[name]

    def output_of(words: str) -> Any:
        machine = f"--json --model synthetic:k3@{drive}GB/s --memory {host}GB --gpu-memory {gpu}GB"
        command = [moonwell, *words.split(), *machine.split(), *more]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    report = output_of(f"bench --rounds 1 --spine {spine} {work}")
    result, limit, pipe = (report["measurements"][0][field] for field in ("result", "limit", "limited_by"))
    forecast = ""
    if "--streams" not in work:
        plan = next(each for each in output_of("plan --prefill 4096")["spines"] if each["spine"] == spine)
        rate = 4096 / plan["prefill_seconds"] if "prefill" in work else 1 / plan["seconds_per_token"]
        forecast = f"{rate / result - 1:+.0%}"
    peak = f"{report['peak_memory'] / GB:.1f} of {host} GB"
    return f"| {name} | {result:.3g} | {limit:.3g} ({pipe}) | {result / limit:.0%} | {forecast} | {peak} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--moonwell", default="target/release/moonwell")
    args, for_moonwell = parser.parse_known_args()
    print("| Shape | Tokens a second | Limit | Share | `plan` is off by | Host's peak |\n|---|--:|--:|--:|--:|--:|")
    for name in args.shapes:
        print(row(name, args.moonwell, for_moonwell), flush=True)


if __name__ == "__main__":
    main()
