#!/usr/bin/env python3
"""Run full-size synthetic K3 in the shapes of several machines, each beside its limit and what `plan` forecast.

It needs an NVIDIA GPU with 120 GB, and 128 GB of RAM. Drives are emulated, but for the folder that --disk names.
Unified memory is stood in for by the card's, with a little of the host's, and several machines by processes on
loopback. Other options are passed on to `bench`.
"""

import argparse
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

GB = 1e9
# For unified memory, where the CPU does not help, and for the rows that measure the GPU and its link alone.
GPU_ONLY = "--cpu-help off"


class Machine(NamedTuple):
    host: float
    gpu: float
    drive: str
    options: str = ""
    gpus: int = 1

    def words(self, disk: str) -> list[str]:
        gpus = f"--gpu-memory={self.gpu}GB" + " --gpu=0" * self.gpus if self.gpu else "--device=cpu"
        model = f"synthetic:k3@{self.drive.format(disk=disk)}"
        return ["--model", model, *f"--memory={self.host}GB {gpus} {self.options}".split()]


class Shape(NamedTuple):
    machine: Machine
    spine: str
    work: str
    workers: int = 0
    link: str = "10Gbit/s:0.3ms"


def decode(tokens: int, warm_up: int = 0, streams: int = 1) -> str:
    return f"--only decode --decode {tokens} --warm-up {warm_up} --streams {streams}"


USUAL, NEVER = "--acceptance 79,61,46,35,27,21,17", "--acceptance 0,0,0,0,0,0,0"
LAPTOP, LARGE_LAPTOP = Machine(3, 45, "6.6GB/s", GPU_ONLY), Machine(10, 95, "28GB/s", GPU_ONLY)
DESKTOP, WORKSTATION = Machine(100, 22, "14GB/s"), Machine(100, 75, "36GB/s", GPU_ONLY)
SMALL_LAPTOP, GPU_DESKTOP = LAPTOP._replace(gpu=29), DESKTOP._replace(options=GPU_ONLY)
PREFILL = "--only prefill --prefill 4096"
THREE_DRIVES = LAPTOP._replace(drive="6.6GB/s:300GB,3GB/s:1TB,3GB/s:1TB")
FOUR_DRIVES = LARGE_LAPTOP._replace(drive=",".join(["7GB/s:500GB"] * 4))
SHAPES = {
    "laptop-int8": Shape(LAPTOP, "int8", decode(8)),
    "laptop-packed": Shape(LAPTOP, "packed", decode(8)),
    "large-laptop": Shape(LARGE_LAPTOP, "packed", decode(40, 4)),
    "desktop": Shape(DESKTOP, "packed", decode(12, 2)),
    "desktop-pcie4": Shape(DESKTOP._replace(options="--upload-rate 25GB/s"), "packed", decode(12, 2)),
    "desktop-gpu-only": Shape(GPU_DESKTOP, "packed", decode(12, 2)),
    "desktop-cpu-only": Shape(DESKTOP._replace(gpu=0), "packed", decode(8, 2)),
    "desktop-44": Shape(DESKTOP._replace(gpu=44), "packed", decode(12, 2)),
    "desktop-2-gpus": Shape(DESKTOP._replace(gpus=2), "packed", decode(12, 2)),
    "laptop-drafts": Shape(LAPTOP, "packed", f"{decode(48)} {USUAL}"),
    "laptop-wrong-drafts": Shape(LAPTOP, "packed", f"{decode(40)} {NEVER}"),
    "large-laptop-drafts": Shape(LARGE_LAPTOP, "packed", f"{decode(40, 4)} {USUAL}"),
    "desktop-drafts": Shape(GPU_DESKTOP, "packed", f"{decode(42)} {USUAL}"),
    "laptop-3-drives": Shape(THREE_DRIVES, "packed", decode(8)),
    "laptop-3-drives-drafts": Shape(THREE_DRIVES, "packed", f"{decode(40)} {USUAL}"),
    "large-laptop-4-drives": Shape(FOUR_DRIVES, "packed", decode(40, 4)),
    "workstation-int8": Shape(WORKSTATION, "int8", decode(16, 12)),
    "workstation-packed": Shape(WORKSTATION, "packed", decode(8, 8)),
    "workstation-prefill": Shape(WORKSTATION, "packed", PREFILL),
    "real-disk": Shape(Machine(80, 8, "{disk}", GPU_ONLY), "int8", decode(8)),
    "laptop-4-streams": Shape(LAPTOP, "packed", decode(3, streams=4)),
    "laptop-16-streams": Shape(LAPTOP, "packed", decode(3, streams=16)),
    "workstation-64-streams": Shape(WORKSTATION, "packed", decode(3, streams=64)),
    "laptop-prefill": Shape(LAPTOP, "packed", PREFILL),
    "2-laptops": Shape(LAPTOP, "packed", decode(8, 1), 1),
    "2-laptops-1gbit": Shape(LAPTOP, "packed", decode(8, 1), 1, "1Gbit/s:1ms"),
    "2-laptops-prefill": Shape(LAPTOP, "packed", PREFILL, 1),
    "4-laptops": Shape(SMALL_LAPTOP, "packed", decode(12, 2), 3),
}


def on_the_card(pids: list[int]) -> int:
    """The most bytes that any of some processes holds there, by the driver's count."""
    report = ElementTree.fromstring(subprocess.check_output(["nvidia-smi", "--query", "--xml-format"]))
    ours = (each for each in report.iter("process_info") if int(each.findtext("pid", "0")) in pids)
    return max((int(each.findtext("used_memory", "0").split()[0]) << 20 for each in ours), default=0)


def on_the_host(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


def watched(command: list[str], others: list[int]) -> tuple[Any, int]:
    """What a command prints, and the most that it or another process was seen to hold on the card."""
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak, next_look = 0, time.monotonic()
        while process.poll() is None:
            if time.monotonic() >= next_look:
                peak, next_look = max(peak, on_the_card([process.pid, *others])), time.monotonic() + 3
            time.sleep(0.1)
        output = process.communicate()[0].decode()
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed")
    print(output, end="", file=sys.stderr)
    return json.loads(output), peak


@contextlib.contextmanager
def worker(command: list[str]) -> Iterator[tuple[str, int]]:
    """Its address, once it listens, and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with subprocess.Popen([*command, "--listen", address], stderr=subprocess.PIPE, text=True) as process:
        try:
            if not any("waiting at" in line for line in process.stderr or []):
                sys.exit(f"{' '.join(command)} failed")
            yield address, process.pid
        finally:
            process.kill()


def forecast_of(plans: Any, spine: str, work: str) -> float:
    plan = next(each for each in plans if each["spine"] == spine)
    plan = (USUAL in work and plan["with_drafts"]) or plan
    return float(4096 / plan["prefill_seconds"] if "prefill" in work else 1 / plan["seconds_per_token"])


def row(name: str, args: argparse.Namespace, more: list[str]) -> str:
    machine, spine, work, workers, link = SHAPES[name]
    options = machine.words(args.disk)
    with contextlib.ExitStack() as stack:
        command = [args.moonwell, "worker", f"--spine={spine}", *options]
        started = [stack.enter_context(worker(command)) for _ in range(workers)]
        options += [f"--worker={address}" for address, _ in started] + [f"--worker-link={link}"] * bool(workers)
        pids = [pid for _, pid in started]
        bench = f"bench --json --rounds 1 --spine {spine} {work}".split()
        report, card = watched([args.moonwell, *bench, *options, *more], pids)
        host = max(report["peak_memory"], *map(on_the_host, pids), 0)
        result, limit, pipe = (report["measurements"][0][field] for field in ("result", "limit", "limited_by"))
        forecast = ""
        if not name.endswith("streams") and not args.no_plan:
            plans = watched([args.moonwell, "plan", "--json", "--prefill=4096", *options], [])[0]["spines"]
            forecast = f"{forecast_of(plans, spine, work) / result - 1:+.0%}"
    peaks = f"{host / GB:.1f} of {machine.host} | {card / GB:.1f} of {machine.gpus * machine.gpu}"
    return f"| {name} | {result:.3g} | {limit:.3g} ({pipe}) | {result / limit:.1%} | {forecast} | {peaks} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--moonwell", default="target/release/moonwell")
    parser.add_argument("--disk", default=".", help="a folder with 10 GB free, for the real disk's row")
    parser.add_argument("--no-plan", action="store_true", help="leave the forecasts out")
    args, for_moonwell = parser.parse_known_args()
    print("| Shape | Tokens a second | Limit | Share | `plan` is off by | Host's peak, GB | GPU's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(MOONWELL_HOME=home, MOONWELL_CLUSTER_KEY=secrets.token_hex(16))
        for name in args.shapes:
            print(row(name, args, for_moonwell), flush=True)


if __name__ == "__main__":
    main()
