#!/usr/bin/env python3
"""Write what the tests hold the demonstration model to, into tests/reference/demo. Run it after training.

exam.jsonl has requests whose operands, texts and places training left out, with their right answers.
cases.json and expected.safetensors have what tests/reference/forward.py computes, as for the other checkpoints.
"""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import skills
from conversations import conversation, encoding, read_vocabulary, setting
from safetensors.numpy import save_file
from tool_use import Json, Toolbox, tool_turn, toolbox
from words import Words

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests/reference"))
from forward import Model, Trace

QUESTIONS = 300
CONTINUED, COLUMNS = 4, 128


def questions(w: Words, skill: str, ask: Callable[[Toolbox], skills.Turn]) -> Iterator[Json]:
    count = 0
    while count < QUESTIONS:
        s, box = setting(w), toolbox(w)
        turn = ask(box)
        if turn.is_held_out and bool(turn.calls) == (skill == "tools"):
            system = [{"role": "system", "content": s.system}] if s.system else []
            messages = [*system, {"role": "user", "content": turn.question}]
            request = {"messages": messages, "reasoning_effort": s.effort or "none"}
            calls = [{"name": call.tool, "arguments": call.arguments, "result": call.result} for call in turn.calls]
            tools = {"tools": box.declarations} if calls else {}
            yield {"skill": skill, "request": request | tools, "calls": calls, "answer": turn.answer}
            count += 1


def reference(w: Words, folder: Path) -> None:
    encode = encoding(read_vocabulary(ROOT / "engine/demo")).encode_ordinary
    tensors: dict[str, np.ndarray] = {}
    model, cases = Model(ROOT / "engine/demo"), {}
    for name, length in [("short", 40), ("long", 300)]:
        tokens: list[int] = []
        while len(tokens) < length:
            parts = [part for segments in conversation(w) for part, _ in segments]
            tokens = [token for part in parts for token in ([part] if isinstance(part, int) else encode(part))][:length]
        for _ in range(CONTINUED):
            logits = model.logits(model.embed(tokens), trace := Trace())
            tokens.append(int(logits[-1].argmax()))
        last = logits[-CONTINUED:] - logits[-CONTINUED:].max(-1, keepdims=True)
        logprobs = (-np.log(np.exp(last).sum(-1))).tolist()
        cases[name] = {"prompt": tokens[:length], "greedy": tokens[length:], "greedy_logprobs": logprobs}
        floats = {"logits": logits[:, :COLUMNS], "max_logit": logits.max(-1), "hidden": np.stack(trace.hidden)[:, -1]}
        counts = {"argmax": logits.argmax(-1), "experts": np.stack(trace.experts)}
        for values, kind in (floats, np.float32), (counts, np.uint16):
            tensors |= {f"{name}.{key}": np.ascontiguousarray(value, kind) for key, value in values.items()}
    (folder / "cases.json").write_text(json.dumps({"cases": cases}) + "\n")
    save_file(tensors, folder / "expected.safetensors")


def main() -> None:
    w, folder = Words("exam"), ROOT / "tests/reference/demo"
    folder.mkdir(exist_ok=True)
    exam = [
        *questions(w, "sums", lambda _: skills.arithmetic(w)),
        *questions(w, "repeats", lambda _: skills.repeat(w)),
        *questions(w, "tools", lambda box: tool_turn(w, box)),
    ]
    (folder / "exam.jsonl").write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in exam))
    reference(w, folder)


if __name__ == "__main__":
    main()
