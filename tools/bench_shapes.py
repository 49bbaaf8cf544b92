#!/usr/bin/env python3
"""Run full-size synthetic K3 in the shapes of several machines, each beside its limit and what `plan` forecast.

It needs an NVIDIA GPU with 100 GB, and 128 GB of RAM. Drives are emulated, but for the folder that --disk names.
Unified memory is stood in for by the card's, with a little of the host's. Other options are passed on to `bench`.
"""

import argparse
import functools
import json
import subprocess
import sys
import time
from typing import Any, NamedTuple
from xml.etree import ElementTree

GB = 1e9


class Machine(NamedTuple):
    host: float
    gpu: float
    drive: str


class Shape(NamedTuple):
    machine: Machine
    spine: str
    work: str


def decode(tokens: int, warm_up: int = 0, streams: int = 1) -> str:
    return f"--only decode --decode {tokens} --warm-up {warm_up} --streams {streams}"


USUAL, NEVER = "--acceptance 79,61,46,35,27,21,17", "--acceptance 0,0,0,0,0,0,0"
LAPTOP, LARGE_LAPTOP = Machine(3, 45, "6.6GB/s"), Machine(10, 95, "28GB/s")
DESKTOP, WORKSTATION = Machine(100, 22, "14GB/s"), Machine(100, 75, "36GB/s")
THREE_DRIVES = LAPTOP._replace(drive="6.6GB/s:300GB,3GB/s:1TB,3GB/s:1TB")
FOUR_DRIVES = LARGE_LAPTOP._replace(drive=",".join(["7GB/s:500GB"] * 4))
SHAPES = {
    "laptop-int8": Shape(LAPTOP, "int8", decode(8)),
    "laptop-packed": Shape(LAPTOP, "packed", decode(8)),
    "large-laptop": Shape(LARGE_LAPTOP, "packed", decode(40, 4)),
    "desktop": Shape(DESKTOP, "packed", decode(16, 2)),
    "laptop-drafts": Shape(LAPTOP, "packed", f"{decode(54)} {USUAL}"),
    "laptop-wrong-drafts": Shape(LAPTOP, "packed", f"{decode(40)} {NEVER}"),
    "large-laptop-drafts": Shape(LARGE_LAPTOP, "packed", f"{decode(40, 4)} {USUAL}"),
    "desktop-drafts": Shape(DESKTOP, "packed", f"{decode(64, 2)} {USUAL}"),
    "laptop-3-drives": Shape(THREE_DRIVES, "packed", decode(8)),
    "laptop-3-drives-drafts": Shape(THREE_DRIVES, "packed", f"{decode(40)} {USUAL}"),
    "large-laptop-4-drives": Shape(FOUR_DRIVES, "packed", decode(40, 4)),
    "workstation-int8": Shape(WORKSTATION, "int8", decode(16, 12)),
    "workstation-packed": Shape(WORKSTATION, "packed", decode(8, 8)),
    "workstation-prefill": Shape(WORKSTATION, "packed", "--only prefill --prefill 4096"),
    "real-disk": Shape(Machine(80, 8, "{disk}"), "int8", decode(8)),
    "laptop-4-streams": Shape(LAPTOP, "packed", decode(3, streams=4)),
    "laptop-16-streams": Shape(LAPTOP, "packed", decode(3, streams=16)),
    "workstation-64-streams": Shape(WORKSTATION, "packed", decode(3, streams=64)),
}


def on_the_card(pid: int) -> int:
    """The bytes that a process holds there, by the driver's count."""
    report = ElementTree.fromstring(subprocess.check_output(["nvidia-smi", "--query", "--xml-format"]))
    ours = (each for each in report.iter("process_info") if each.findtext("pid") == str(pid))
    return sum(int(each.findtext("used_memory", "0").split()[0]) << 20 for each in ours)


def watched(command: list[str]) -> tuple[Any, int]:
    """What a command prints, and the most that it was seen to hold on the card."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak, next_look = 0, time.monotonic()
        while process.poll() is None:
            if time.monotonic() >= next_look:
                peak, next_look = max(peak, on_the_card(process.pid)), time.monotonic() + 3
            time.sleep(0.1)
        output = process.communicate()[0].decode()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    print(output, end="", file=sys.stderr)
    return json.loads(output), peak


@functools.cache
def plans(moonwell: str, *machine: str) -> Any:
    return watched([moonwell, "plan", "--json", "--prefill=4096", *machine])[0]["spines"]


def row(name: str, moonwell: str, disk: str, more: list[str]) -> str:
    (host, gpu, drive), spine, work = SHAPES[name]
    machine = ["--model", f"synthetic:k3@{drive.format(disk=disk)}", f"--memory={host}GB", f"--gpu-memory={gpu}GB"]
    report, card = watched([moonwell, *f"bench --json --rounds 1 --spine {spine} {work}".split(), *machine, *more])
    result, limit, pipe = (report["measurements"][0][field] for field in ("result", "limit", "limited_by"))
    forecast = ""
    if not name.endswith("streams"):
        plan = next(each for each in plans(moonwell, *machine) if each["spine"] == spine)
        plan = (USUAL in work and plan["with_drafts"]) or plan
        rate = 4096 / plan["prefill_seconds"] if "prefill" in work else 1 / plan["seconds_per_token"]
        forecast = f"{rate / result - 1:+.0%}"
    peaks = f"{report['peak_memory'] / GB:.1f} of {host} | {card / GB:.1f} of {gpu}"
    return f"| {name} | {result:.3g} | {limit:.3g} ({pipe}) | {result / limit:.1%} | {forecast} | {peaks} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--moonwell", default="target/release/moonwell")
    parser.add_argument("--disk", default=".", help="a folder with 10 GB free, for the real disk's row")
    args, for_moonwell = parser.parse_known_args()
    print("| Shape | Tokens a second | Limit | Share | `plan` is off by | Host's peak, GB | GPU's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in args.shapes:
        print(row(name, args.moonwell, args.disk, for_moonwell), flush=True)


if __name__ == "__main__":
    main()
