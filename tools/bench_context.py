#!/usr/bin/env python3
"""Time decoding at several lengths of context, in turn, on one server. Other options are passed on to `serve`."""

import argparse
import json
import random
import socket
import statistics
import subprocess
import time
import urllib.request

REPLY = 64


def complete(port: int, prompt: list[int], tokens: int) -> tuple[float, int]:
    """The seconds that a reply took, and its tokens."""
    body = json.dumps({"prompt": prompt, "max_tokens": tokens, "temperature": 0}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"}
    )
    began = time.perf_counter()
    with urllib.request.urlopen(request) as answer:
        count = json.load(answer)["usage"]["completion_tokens"]
    return time.perf_counter() - began, count


def seconds_a_token(port: int, prompt: list[int]) -> float:
    """The prompt is cached, and what is left of its cost is taken off."""
    (start, _), (whole, count) = complete(port, prompt, 1), complete(port, prompt, 1 + REPLY)
    return (whole - start) / (count - 1)


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise SystemExit("the server did not start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 32000], help="at the reply's end")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--port", type=int, default=8731)
    parser.add_argument("--moonwell", default="target/release/moonwell")
    args, more = parser.parse_known_args()
    prompts = [random.Random(length).choices(range(500), k=length - REPLY) for length in args.lengths]
    options = f"--port {args.port} --context {max(args.lengths) + 8} --parallel 2 --state memory --draft off".split()
    with subprocess.Popen([args.moonwell, "serve", *options, *more]) as server:
        try:
            wait_for(server, args.port)
            rounds = [[seconds_a_token(args.port, prompt) for prompt in prompts] for _ in range(1 + args.rounds)]
        finally:
            server.kill()
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    print("| Positions | Milliseconds a token | Times the first |\n|--:|--:|--:|")
    for length, seconds in zip(args.lengths, medians, strict=True):
        print(f"| {length:,} | {1000 * seconds:.2f} | {seconds / medians[0]:.2f} |")


if __name__ == "__main__":
    main()
