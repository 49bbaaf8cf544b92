#!/usr/bin/env python3
"""Measure, on the trained demo model, what random weights cannot show.

bench_demo.py drafts    speed with and without drafts, from an emulated drive
bench_demo.py lossy     how far the int8 spine and --approx are from the exact model
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

EXAM = Path(__file__).parents[1] / "tests/reference/demo/exam.jsonl"
TEXT = "the old mill by the river turns all night, and the miller counts his sacks of flour before the sun is up"
QUESTIONS = {
    "Repeating a text": ["--think", "off", f"Repeat after me: {TEXT}"],
    "A greeting, where nothing repeats": ["--think", "off", "Hello!"],
    "A sum worked out, where a little does": ["What is 478 + 256?"],
}


class Moonwell:
    """With a store of its own."""

    def __init__(self, program: str, home: str) -> None:
        self.program, self.home = program, Path(home)

    def __call__(self, *words: object, text: str = "") -> str:
        command = [self.program, *map(str, words), "--model", "demo"]
        variables = os.environ | {"MOONWELL_HOME": str(self.home), "MOONWELL_STATE": "off"}
        return subprocess.run(command, input=text, env=variables, check=True, capture_output=True, text=True).stdout


def drafts(moonwell: Moonwell, rounds: int) -> None:
    print("| Reply | Tokens | Sweeps | Tokens a second, drafts off | On | Gain |\n|---|--:|--:|--:|--:|--:|")
    for name, words in QUESTIONS.items():
        speeds: dict[str, list[float]] = {"off": [], "ngram": []}
        for _ in range(rounds):
            for draft, rates in speeds.items():
                options = f"--chat --json --weight-memory 0 --limit-rate 100MB/s --draft {draft}".split()
                reply = json.loads(moonwell("run", *options, *words))
                rates.append((len(reply["tokens"]) - 1) / reply["stats"]["decode_seconds"])
        off, on = map(statistics.median, speeds.values())
        counts = f"{len(reply['tokens'])} | {reply['stats']['sweeps']}"
        print(f"| {name} | {counts} | {off:.1f} | {on:.1f} | {on / off:.2f} |")


def complete(moonwell: Moonwell, bodies: list[dict[str, Any]], *options: str) -> list[Any]:
    lines = [{"custom_id": str(index), "url": "/v1/completions", "body": body} for index, body in enumerate(bodies)]
    output = moonwell.home / "results.jsonl"
    output.unlink(missing_ok=True)
    moonwell("batch", "-", "--output", output, *options, text="\n".join(map(json.dumps, lines)))
    results = sorted(map(json.loads, output.read_text().splitlines()), key=lambda result: int(result["custom_id"]))
    return [result["response"]["body"]["choices"][0] for result in results]


def divergence(exact: dict[str, float], other: dict[str, float]) -> float:
    """Kullback-Leibler, in nats, over the tokens that both list and one outcome for all the rest."""
    pairs = [(math.exp(exact[token]), math.exp(other[token])) for token in exact.keys() & other.keys()]
    rest = [max(1 - sum(side), 1e-7) for side in zip(*pairs, strict=True)]
    return sum(p * math.log(p / q) for p, q in [*pairs, (rest[0], rest[1])])


def lossy(moonwell: Moonwell, questions: int) -> None:
    exam, texts = [json.loads(line)["request"] for line in EXAM.read_text().splitlines()], []
    for request in exam[:: len(exam) // questions]:
        prompt = moonwell("tokenize", "--chat", text=json.dumps(request))
        reply = json.loads(moonwell("run", "--json", "--max-new", 200, "--tokens", prompt))
        texts.append((len(reply["prompt_tokens"]), reply["prompt_tokens"] + reply["tokens"]))
    bodies = [{"prompt": tokens, "echo": True, "logprobs": 20, "max_tokens": 0} for _, tokens in texts]

    def scores(*options: str) -> list[list[dict[str, float]]]:
        """At each token of the prompts, and of the exact model's replies."""
        tops = [choice["logprobs"]["top_logprobs"] for choice in complete(moonwell, bodies, *options)]
        cuts = list(zip(tops, (start for start, _ in texts), strict=True))
        return [[at for top, cut in cuts for at in top[1:cut]], [at for top, cut in cuts for at in top[cut:]]]

    moonwell("convert", "--spine", "int8")
    exact = scores("--spine", "bf16")
    print("| Way | Over | Mean divergence, nats | Same likeliest token |\n|---|---|--:|--:|")
    for way in "--spine int8", "--spine bf16 --approx --device gpu":
        for part, ours, theirs in zip(["prompts", "replies"], exact, scores(*way.split()), strict=True):
            mean = statistics.mean(map(divergence, ours, theirs))
            same = statistics.mean(next(iter(a)) == next(iter(b)) for a, b in zip(ours, theirs, strict=True))
            print(f"| `{way}` | {len(ours):,} tokens of {part} | {mean:.1e} | {same:.2%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["drafts", "lossy"])
    parser.add_argument("--moonwell", default="target/release/moonwell")
    parser.add_argument("--rounds", type=int, default=5, help="of each arm, for drafts")
    parser.add_argument("--questions", type=int, default=30, help="from the exam, for lossy")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        moonwell = Moonwell(args.moonwell, home)
        if args.what == "drafts":
            drafts(moonwell, args.rounds)
        else:
            lossy(moonwell, args.questions)


if __name__ == "__main__":
    main()
