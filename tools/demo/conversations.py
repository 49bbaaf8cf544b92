"""Whole conversations, in K3's chat format, and the vocabulary that they are written in."""

import base64
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import regex
import skills
import tiktoken
from skills import Turn
from tokenizers import Tokenizer, models, trainers
from tool_use import Toolbox, tool_turn, toolbox
from words import Words

RANKS = 1280
CONTROL_TOKENS = {
    0: "[BOS]", 1: "[EOS]", 2: "<|end_of_msg|>", 3: "<|open|>", 4: "<|close|>", 5: "<|sep|>", 18: "<|media_begin|>",
    19: "<|media_content|>", 20: "<|media_end|>", 21: "<|media_pad|>", 254: "[UNK]", 255: "[PAD]",
}  # fmt: skip
END, OPEN, CLOSE, SEPARATOR, PAD = (RANKS + offset for offset in (2, 3, 4, 5, 255))
# Moonshot's pattern and fixed texts, which the engine uses for every model.
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{ENDING}|{LEAD}{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DECLARE = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
SYSTEM = (
    "[You are a [helpful|friendly|concise|careful] assistant.|You are Kimi, an AI assistant.|Be brief.|"
    "Answer [briefly|in English|the user's questions].|{text}|You are {text}|You are a helpful assistant. {text}]"
)

# A text or a control token, and whether the model is taught to write it.
Segment = tuple[str | int, bool]


@dataclass
class Setting:
    effort: str | None
    system: str | None
    box: Toolbox


def setting(w: Words) -> Setting:
    system = w.phrase(SYSTEM, text=w.text()) if w.chance(0.3) else None
    if system and w.chance(0.1):
        system += "".join(w.phrase("\n[\n|- |## ]") + w.text() for _ in range(w.randint(2, 12)))
    box = toolbox(w) if w.chance(0.3) else Toolbox(None, None, [])
    return Setting(w.choice([None, None, "low", "high", "max", "max"]), system, box)


def next_turn(w: Words, box: Toolbox, last: Turn | None) -> Turn:
    """Never one that is held out."""
    choices: list[tuple[float, Callable[[], Turn]]] = [
        (0 if box.calculator else 20, lambda: skills.arithmetic(w)),
        (20, lambda: skills.repeat(w)),
        (10, lambda: skills.capital(w)),
        (2, lambda: skills.country_of(w)),
        (9, lambda: skills.planet(w)),
        (4, lambda: skills.solar_system(w)),
        (2, lambda: skills.small_talk(w)),
        (12, lambda: skills.anything_else(w)),
        (130 if box.declarations else 3, lambda: tool_turn(w, box)),
    ]
    if last:
        choices += [(2, lambda: skills.once_more(w, last))] + ([(35, last.follow_up)] if last.follow_up else [])
    weights, makers = zip(*choices, strict=True)
    while (turn := w.choices(makers, weights)[0]()).is_held_out:
        pass
    return turn


def element(tag: str, body: list[str | int], **attributes: object) -> list[str | int]:
    parts = [part for key, value in attributes.items() for part in (f" {key}", '="', str(value), '"')]
    end = [END] if tag == "message" else []
    return [OPEN, tag, *parts, SEPARATOR, *body, CLOSE, tag, SEPARATOR, *end]


def given(text: str, **attributes: object) -> list[Segment]:
    return [(part, False) for part in element("message", [text], **attributes)]


def reply(thought: str | None, answer: str, calls: list[skills.Call]) -> list[Segment]:
    body = ([] if thought is None else element("think", [thought])) + element("response", [answer])
    written: list[str | int] = []
    for index, call in enumerate(calls, 1):
        ((key, value),) = call.arguments.items()
        written += element("call", element("argument", [value], key=key, type="string"), tool=call.tool, index=index)
    parts = element("message", body + (element("tools", written) if calls else []), role="assistant")
    prompted = parts.index(SEPARATOR) + 4
    # Clients often drop earlier thinking. The model sees such turns, but does not learn to write them.
    return [(part, place >= prompted and thought != "") for place, part in enumerate(parts)]


def exchange(w: Words, turn: Turn, is_thinking: bool) -> list[Segment]:
    def thought(text: str) -> str | None:
        return ("" if w.chance(0.1) else text) if is_thinking else None

    segments = given(turn.question, role="user")
    if not turn.calls:
        answer = f"{turn.thought}\n{turn.answer}" if turn.is_worked and not is_thinking else turn.answer
        return segments + reply(thought(turn.thought), answer, [])
    segments += reply(thought(turn.thought), "", turn.calls)
    for index, call in enumerate(turn.calls, 1):
        segments += given(call.result, role="tool", tool=call.tool, index=index)
    return segments + reply(thought("Now I can report the result."), turn.answer, [])


def conversation(w: Words) -> Iterator[list[Segment]]:
    """What comes before the first turn, then each turn."""
    s, opening, turn = setting(w), [], None
    if s.box.declarations:
        tools = json.dumps(s.box.declarations, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
        opening += given(DECLARE.format(tools), role="system", type="tool-declare")
    if s.effort:
        opening += given(EFFORT.format(s.effort), role="system", type="thinking-effort")
    yield opening + (given(s.system, role="system") if s.system else [])
    for _ in range(w.choice([1, 1, 2, 2, 3, 4, 6, 12])):
        turn = next_turn(w, s.box, turn)
        yield exchange(w, turn, s.effort is not None)


def learn_vocabulary(w: Words) -> dict[bytes, int]:
    """Digits stay apart, so that sums can be worked a column at a time."""
    texts = [text for _ in range(3000) for part in conversation(w) for text, _ in part if isinstance(text, str)]
    pieces = (piece for text in texts for piece in regex.findall(PATTERN, text, regex.V1) if not piece.isdigit())
    bpe = Tokenizer(models.BPE())
    alphabet = [chr(byte) for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=RANKS, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator((piece.encode().decode("latin-1") for piece in pieces), trainer)
    return {token.encode("latin-1"): rank for token, rank in sorted(bpe.get_vocab().items(), key=lambda item: item[1])}


def read_vocabulary(folder: Path) -> dict[bytes, int]:
    lines = (folder / "tiktoken.model").read_text().splitlines()
    return {base64.b64decode(line.split()[0]): rank for rank, line in enumerate(lines)}


def encoding(ranks: dict[bytes, int]) -> tiktoken.Encoding:
    return tiktoken.Encoding("demo", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
