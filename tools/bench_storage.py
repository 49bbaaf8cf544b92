#!/usr/bin/env python3
"""Measure streaming, mirrors and `share` on loopback: bench_storage.py --model DIR --scratch DIR

Each but the last is `moonwell run` on one token with no weight kept in memory, so that storage is all that it waits for.
Needs nginx and curl, and room in the scratch folder for a copy of the model.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MB = 1e6
CONNECTIONS = 16
# For measuring the network alone, where the disk might write more slowly.
KEEP_NOTHING = ["--keep-free", "900TB"]


def emulated_server(folder: Path, rate: float, delay: float = 0) -> str:
    """Serves ranges at a rate that all connections share, each request after a delay. Returns its address."""
    lock, free_at = threading.Lock(), 0.0

    def wait_for_turn(size: int) -> None:
        nonlocal free_at
        with lock:
            free_at = done = max(free_at, time.monotonic()) + size / rate
        time.sleep(max(0, done - time.monotonic()))

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self) -> None:
            time.sleep(delay)
            path, asked = folder / Path(self.path).name, re.findall(r"\d+", self.headers.get("Range", ""))
            if not path.is_file() or not asked:
                self.send_response(200 if path.is_file() else 404)
                self.send_header("Content-Length", "0")
                return self.end_headers()
            first, last = map(int, asked)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{path.stat().st_size}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.end_headers()
            with path.open("rb") as file:
                for start in range(first, last + 1, 1 << 20):
                    wait_for_turn(size := min(1 << 20, last + 1 - start))
                    self.connection.sendfile(file, start, size)

        do_HEAD = do_GET

        def log_message(self, *_: object, **__: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


@contextlib.contextmanager
def nginx(folder: Path, scratch: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    paths = "".join(f"{kind}_temp_path temp;" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    (scratch / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid pid; events {{}}
        http {{ sendfile on; log_not_found off; log_format ranges '$uri $http_range'; access_log ranges.log ranges; {paths}
        server {{ listen 127.0.0.1:{port}; root "{folder}"; }} }}"""
    )
    with subprocess.Popen(["nginx", "-e", "stderr", "-c", "nginx.conf", "-p", scratch]) as server:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.program, self.rounds = args.moonwell, args.rounds
        self.model, self.scratch = args.model.resolve(), args.scratch.resolve() / "bench-storage"
        self.scratch.mkdir()
        self.home = self.scratch / "home"

    def clear(self) -> None:
        shutil.rmtree(self.home, ignore_errors=True)
        self.home.mkdir()
        os.sync()

    def moonwell(self, *words: object) -> str:
        environment = os.environ | {"MOONWELL_HOME": str(self.home), "MOONWELL_YES": "1", "MOONWELL_KEEP_FREE": "0"}
        done = subprocess.run(
            [self.program, *map(str, words)], env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise SystemExit(done.stderr)
        return done.stdout

    def rate(self, *words: object) -> float:
        options = ["--json", "--device", "cpu", "--tokens", "1", "--max-new", "1", "--weight-memory", "0"]
        stats = json.loads(self.moonwell("run", *options, *words))["stats"]
        return stats["bytes_read"] / stats["prefill_seconds"]

    def streamed(self, *words: object) -> float:
        self.clear()
        return self.rate(*words)

    def curl(self, address: str) -> float:
        """Fetches what nginx has logged since the last call, each range into a file."""
        log = self.scratch / "ranges.log"
        ranges = re.findall(r"(\S+) bytes=(\d+)-(\d+)", log.read_text())
        self.clear()
        jobs = [
            f'url="{address}{path}"\nrange={a}-{b}\noutput="{self.home}/{i}"' for i, (path, a, b) in enumerate(ranges)
        ]
        command = f"curl --parallel --parallel-immediate --parallel-max {CONNECTIONS} --no-progress-meter --config -"
        start = time.perf_counter()
        subprocess.run(command.split(), input="\nnext\n".join(jobs), text=True, check=True)
        seconds = time.perf_counter() - start
        log.write_text("")
        return sum(int(last) + 1 - int(first) for _, first, last in ranges) / seconds

    def report(self, what: str, ours: Callable[[], float], reference: Callable[[], float]) -> None:
        result, limit = map(statistics.median, zip(*((ours(), reference()) for _ in range(self.rounds)), strict=True))
        print(f"| {what} | {result / MB:.0f} MB/s | {limit / MB:.0f} MB/s | {result / limit:.0%} |", flush=True)

    def streaming(self) -> None:
        with nginx(self.model, self.scratch) as address:
            self.report("nginx, against curl", lambda: self.streamed("--model", address), lambda: self.curl(address))

    def mirrors(self) -> None:
        a, b, c = (emulated_server(self.model, rate * MB) for rate in (100, 200, 300))
        copies = ["--model", a, "--mirror", b, "--mirror", c, *KEEP_NOTHING]
        self.report("Three copies, against their sum", lambda: self.streamed(*copies), lambda: 600 * MB)

    def pulled(self, address: str) -> float:
        """A whole pull, with the model in no cache, as the real one would not fit there."""
        self.clear()
        for path in self.model.iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        self.moonwell("pull", "--full", "--spine", "bf16", "--drafter", "none", "--model", address)
        seconds = time.perf_counter() - start
        self.moonwell("verify")
        return sum(path.stat().st_size for path in self.model.iterdir()) / seconds

    def share(self) -> None:
        command = [self.program, "share", "--port", "0", "--model", str(self.model)]
        (home := self.scratch / "sharer").mkdir()
        environment = os.environ | {"MOONWELL_HOME": str(home)}
        with nginx(self.model, self.scratch) as theirs:
            server = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
            try:
                ours = next(line.split()[-1] for line in server.stderr or [] if "http://" in line)
                self.report("A pull from share, against nginx", lambda: self.pulled(ours), lambda: self.pulled(theirs))
            finally:
                server.terminate()

    def latency(self) -> None:
        address = emulated_server(self.model, 200 * MB, 0.05)
        self.report(
            "50 ms a request, against the cap",
            lambda: self.streamed("--model", address, *KEEP_NOTHING),
            lambda: 200 * MB,
        )


def main() -> None:
    parts = ["streaming", "mirrors", "latency", "share"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--moonwell", default="target/release/moonwell")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts, action="append")
    args = parser.parse_args()
    bench = Bench(args)
    print("| What | Result | Reference | Share |\n|---|--:|--:|--:|")
    try:
        for part in args.only or parts:
            getattr(bench, part)()
    finally:
        shutil.rmtree(bench.scratch)


if __name__ == "__main__":
    main()
