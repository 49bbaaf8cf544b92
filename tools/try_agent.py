#!/usr/bin/env python3
"""Have Claude Code read a file through `moonwell serve`, and say how much of its second request was cached.

No small model can follow an agent's prompt, so `k3-tiny` is rewritten to follow a script: it calls `Read`, and once it
has seen the file's last word, it answers. Run it with no network, as in `unshare -rn`, with loopback up.
"""

import argparse
import base64
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

TINY = Path(__file__).parents[1] / "tests/fixtures/k3-tiny"
WORD, ANSWER = " XYZZY", "The file has been read."
SEPARATOR, END, FIRST_CONTROL = 517, 514, 600
# The parts of the hidden state that stand for any other token, for the word, and for having seen the word.
OTHER, IS_WORD, HAS_SEEN = 125, 126, 127


def spell(*parts: str) -> list[str]:
    """A part that starts with + opens an element, and one with - closes it."""
    tags = {"+": "<|open|>", "-": "<|close|>"}
    return [piece for part in parts for piece in ([tags[part[0]], part[1:], "<|sep|>"] if part[0] in tags else [part])]


def add_tokens(folder: Path, pieces: list[str]) -> list[int]:
    """Each gets an id of its own, even if it repeats another, so that a token alone can decide the next."""
    ranks = (folder / "tiktoken.model").read_text().splitlines()
    config = json.loads((folder / "tokenizer_config.json").read_text())
    ids = []
    for index, piece in enumerate(pieces):
        ids.append(FIRST_CONTROL + index if piece.startswith("<|") else len(ranks) - 1 - index)
        if piece.startswith("<|"):
            config["added_tokens_decoder"][str(ids[-1])] = {"content": piece}
        else:
            ranks[ids[-1]] = f"{base64.b64encode(piece.encode()).decode()} {ids[-1]}"
    (folder / "tiktoken.model").write_text("\n".join(ranks))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return ids


def write_script(folder: Path, file: Path) -> None:
    call = ['+call tool="Read" index="1"', '+argument key="file_path" type="string"', str(file), "-argument", "-call"]
    calling = spell("I will read it.", "-think", "+tools", *call, "-tools")
    answering = spell("I have it.", "-think", "+response", ANSWER, "-response")
    word, *ids = add_tokens(folder, [WORD, *calling, *answering])
    embedding, head = np.zeros((768, 128), np.float32), np.zeros((768, 128), np.float32)
    embedding[:, OTHER] = 1
    embedding[[*ids, SEPARATOR, word]] = np.eye(128)[[*range(len(ids) + 1), IS_WORD]]
    for script in ids[: len(calling)], ids[len(calling) :]:
        for token, following in zip([SEPARATOR, *script], [*script, END], strict=True):
            head[following] += embedding[token]
    head[ids[0], [len(ids), HAS_SEEN]] = 2, -100
    # One head attends to all positions alike, and so finds whether the word has come.
    entries = {"kv_a_proj_with_mqa": (0, IS_WORD, 1), "kv_b_proj": (32, 0, 1), "o_proj": (HAS_SEEN, 0, 1e4)}

    for shard in folder.glob("*.safetensors"):
        data = bytearray(shard.read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        for name, tensor in json.loads(data[8:start]).items():
            if tensor.get("dtype") != "BF16" or not name.startswith("language_model"):
                continue
            # Next to nothing, as a shard of zeros would be taken for a download that broke off.
            values = np.full(tensor["shape"], 1 if "norm" in name else 1e-12, np.float32)
            values += embedding if "embed_tokens" in name else head if "lm_head" in name else 0
            if ".layers.3.self_attn." in name and name.split(".")[-2] in entries:
                row, column, value = entries[name.split(".")[-2]]
                values[row, column] = value
            first, last = (start + offset for offset in tensor["data_offsets"])
            data[first:last] = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
        shard.write_bytes(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("claude", help="the agent's program")
    parser.add_argument("--moonwell", default="target/release/moonwell")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        model, file = shutil.copytree(TINY, home / "model"), home / "note.txt"
        file.write_text(f"say{WORD}\n")
        write_script(model, file)
        command = [args.moonwell, "serve", "--model", str(model), "--port", "0", "--context", "100000"]
        with subprocess.Popen(command, env={"HOME": name}, stderr=subprocess.PIPE, text=True) as server:
            assert server.stderr
            address = next(found[1] for line in server.stderr if (found := re.search(r"(http://\S+)/v1", line)))
            variables = {
                "HOME": name,
                "PATH": "/usr/bin:/bin",
                "ANTHROPIC_BASE_URL": address,
                "ANTHROPIC_API_KEY": "any",
                "ANTHROPIC_MODEL": "kimi-k3",
                "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "100000",
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
                "API_TIMEOUT_MS": "86400000",
            }
            try:
                agent = [args.claude, "--max-turns", "3", "--print", "Read note.txt"]
                said = subprocess.check_output(agent, env=variables, cwd=home, stdin=subprocess.DEVNULL, text=True)
            finally:
                server.terminate()
                log = server.stderr.read()
                print(log, end="")
    (first, _), (_, cached) = [map(int, counts) for counts in re.findall(r"(\d+) tokens in \((\d+) cached", log)]
    print(f"{said.strip()}\n{cached / first:.1%} of the first request was cached in the second")
    assert said.strip() == ANSWER and cached > 0.95 * first


if __name__ == "__main__":
    main()
