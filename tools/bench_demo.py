#!/usr/bin/env python3
"""Measure, on the trained demo model, what random weights cannot show.

bench_demo.py drafts    speed with and without drafts, from an emulated drive
bench_demo.py journal   what writing each token down costs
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


class Moonwell:
    """With a store of its own."""

    def __init__(self, program: str, home: str) -> None:
        self.program, self.home = program, Path(home)

    def __call__(self, *words: object, text: str = "") -> str:
        command = [self.program, *map(str, words), "--model", "demo"]
        variables = os.environ | {"MOONWELL_HOME": str(self.home), "MOONWELL_STATE": "off"}
        return subprocess.run(command, input=text, env=variables, check=True, capture_output=True, text=True).stdout


def exam_prompts(moonwell: Moonwell, count: int) -> list[tuple[str, str]]:
    """Each one's skill and tokens."""
    exam = [json.loads(line) for line in EXAM.read_text().splitlines()]
    return [
        (question["skill"], moonwell("tokenize", "--chat", text=json.dumps(question["request"])))
        for question in exam[:: len(exam) // count]
    ]


def drafts(moonwell: Moonwell, questions: int, rounds: int) -> None:
    """The first token is the prompt's, and is left out."""

    def decode(prompts: list[str], draft: str) -> tuple[float, float]:
        options = f"--json --max-new 200 --weight-memory 0 --limit-rate 100MB/s --draft {draft} --tokens".split()
        replies = [json.loads(moonwell("run", *options, prompt)) for prompt in prompts]
        tokens = sum(len(reply["tokens"]) - 1 for reply in replies)
        sweeps = sum(reply["stats"]["sweeps"] - 1 for reply in replies)
        return tokens / sweeps, tokens / sum(reply["stats"]["decode_seconds"] for reply in replies)

    exam, kinds = exam_prompts(moonwell, questions), ["off", "ngram", "auto"]
    print("| Skill | `--draft` | Tokens a sweep | Tokens a second | Gain |\n|---|---|--:|--:|--:|")
    for skill in dict(exam):
        prompts = [prompt for own, prompt in exam if own == skill]
        results = zip(*([decode(prompts, draft) for draft in kinds] for _ in range(rounds)), strict=True)
        medians = [[statistics.median(figures) for figures in zip(*arm, strict=True)] for arm in results]
        for draft, (a_sweep, a_second) in zip(kinds, medians, strict=True):
            print(f"| {skill} | {draft} | {a_sweep:.2f} | {a_second:.1f} | {a_second / medians[0][1]:.2f} |")


def journal(moonwell: Moonwell, rounds: int) -> None:
    def token_seconds(options: str) -> float:
        words = f"--json --chat --draft off {options}".split()
        reply = json.loads(moonwell("run", *words, text="What is 478 + 256?"))
        return float(reply["stats"]["decode_seconds"]) / (len(reply["tokens"]) - 1)

    print("| Drive | Tokens a second, in memory | On disk | More for each token |\n|---|--:|--:|--:|")
    for drive, options in ("Emulated, 1.3 GB/s", "--weight-memory 0 --limit-rate 1.3GB/s"), ("None", ""):
        pairs = [[token_seconds(f"{options} --state {state}") for state in ("memory", "disk")] for _ in range(rounds)]
        memory, disk = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {drive} | {1 / memory:.1f} | {1 / disk:.1f} | {1e6 * (disk - memory):.0f} µs |")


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
    texts = []
    for _, prompt in exam_prompts(moonwell, questions):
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
    parser.add_argument("what", choices=["drafts", "journal", "lossy"])
    parser.add_argument("--moonwell", default="target/release/moonwell")
    parser.add_argument("--rounds", type=int, default=3, help="of each arm")
    parser.add_argument("--questions", type=int, default=30, help="from the exam")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        moonwell = Moonwell(args.moonwell, home)
        if args.what == "drafts":
            drafts(moonwell, args.questions, args.rounds)
        elif args.what == "journal":
            journal(moonwell, args.rounds)
        else:
            lossy(moonwell, args.questions)


if __name__ == "__main__":
    main()
