#!/usr/bin/env python3
"""A DSpark drafter (`model_type: k3_dspark`) in plain numpy, and a seeded one for `k3-tiny`.

dspark.py make CONFIG DIR                          writes a drafter; CONFIG is one of dspark-tiny/*.json
dspark.py draft TARGET_DIR DRAFTER_DIR TOKEN...    prints a block; the last token is the anchor
dspark.py expect TARGET_DIR                        rewrites dspark-tiny/expected.safetensors
"""

import json
import math
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import make_checkpoint as make
import numpy as np
from forward import Model, Trace, sigmoid, softmax

HERE = Path(__file__).parent


@dataclass
class Block:
    context: np.ndarray  # the last context row, [hidden]
    hidden: np.ndarray  # after `final_norm`, [block, hidden]
    logits: np.ndarray  # with the Markov bias, [block, vocabulary]
    drafts: np.ndarray  # row j guesses the token j + 1 places after the anchor
    confidence: np.ndarray  # the chance that a draft is kept, given that those before it are


class Drafter(Model):
    def __init__(self, folder: Path, target: Model) -> None:
        super().__init__(folder, target.dtype)
        self.target = target
        self.c.setdefault("hidden_act", "silu")
        assert self.c.get("aux_hidden_stream", "prefix") == "prefix" and not self.c.get("fc_norm")

    def loudness(self, key: str) -> float:
        yarn = self.c["rope_parameters"]
        return 1 + 0.1 * yarn[key] * math.log(yarn["factor"])

    def rotated(self, x: np.ndarray, first: int) -> np.ndarray:
        """YaRN on adjacent pairs of [rows, heads, dim]. It applies at every position, not only at late ones."""
        yarn, dim = self.c["rope_parameters"], x.shape[-1]
        pairs = np.arange(dim // 2)

        def pair_that_turns(times: float) -> float:
            return dim / 2 * math.log(yarn["original_max_position_embeddings"] / (math.tau * times), yarn["rope_theta"])

        low, high = (
            max(math.floor(pair_that_turns(yarn["beta_fast"])), 0),
            min(math.ceil(pair_that_turns(yarn["beta_slow"])), dim - 1),
        )
        frequency = yarn["rope_theta"] ** (-2 * pairs / dim) * np.interp(pairs, [low, high], [1, 1 / yarn["factor"]])
        length = self.loudness("mscale") / self.loudness("mscale_all_dim") * yarn.get("attn_factor", 1)
        turned = (
            (x[..., 0::2] + 1j * x[..., 1::2])
            * length
            * np.exp(1j * np.outer(first + np.arange(len(x)), frequency))[:, None]
        )
        return np.stack([turned.real, turned.imag], -1).reshape(x.shape).astype(self.dtype)

    def attend(self, p: str, context: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The block's rows read the context and each other. A cache needs only the context's `latent` and `shared_key`."""
        n, past, heads, rank, nope = (
            len(x),
            len(context),
            self.c["num_attention_heads"],
            self.c["kv_lora_rank"],
            self.c["qk_nope_head_dim"],
        )
        q = self.linear(f"{p}.q_b_proj", self.norm(f"{p}.q_a_layernorm", self.linear(f"{p}.q_a_proj", x))).reshape(
            n, heads, -1
        )
        compressed = self.linear(f"{p}.kv_a_proj_with_mqa", np.concatenate([context, x]))
        latent, shared_key = (
            self.norm(f"{p}.kv_a_layernorm", compressed[:, :rank]),
            self.rotated(compressed[:, None, rank:], 0)[:, 0],
        )
        kv = self.linear(f"{p}.kv_b_proj", latent).reshape(past + n, heads, -1)
        scores = np.einsum("thd,shd->hts", q[..., :nope], kv[..., :nope]) + np.einsum(
            "thd,sd->hts", self.rotated(q[..., nope:], past), shared_key
        )
        scores *= self.loudness("mscale_all_dim") ** 2 / math.sqrt(q.shape[-1])
        if self.c.get("dflash_config", {}).get("causal"):
            scores = np.where(np.tri(n, past + n, past, dtype=bool), scores, -np.inf)
        return self.linear(f"{p}.o_proj", np.einsum("hts,shd->thd", softmax(scores), kv[..., nope:]).reshape(n, -1))

    def context(self, tokens: list[int]) -> np.ndarray:
        """From the target's running sums: not from the residual mixtures, and with no finished block added back."""
        trace = Trace()
        self.target.logits(self.target.embed(tokens), trace)
        taps = np.concatenate([trace.hidden[i] for i in self.c["target_layer_ids"]], -1)
        return self.norm("context_norm", self.linear("context_proj", taps))

    def draft(self, tokens: list[int], anchor: int) -> Block:
        """The target has run `tokens` and has chosen `anchor`, which it has not yet run."""
        context = self.context(tokens)
        x = self.target.embed([anchor] + [self.c["mask_token_id"]] * (self.c.get("block_size", 7) - 1))
        for i in range(self.c["num_hidden_layers"]):
            x = x + self.attend(f"layers.{i}.self_attn", context, self.norm(f"layers.{i}.input_layernorm", x))
            x = x + self.mlp(f"layers.{i}.mlp", self.norm(f"layers.{i}.post_attention_layernorm", x))
        hidden = self.norm("final_norm", x)
        logits = self.target.linear(f"{self.target.root}lm_head", hidden)

        chain, markov = [anchor], self.weight("markov_head.markov_w1")
        for row in logits:
            row += self.linear("markov_head.markov_w2", markov[chain[-1]])
            chain.append(int(row.argmax()))
        odds = self.linear("confidence_head.proj", np.concatenate([hidden, markov[chain[:-1]]], -1)) + self.get(
            "confidence_head.proj.bias"
        )
        return Block(context[-1], hidden, logits, np.array(chain[1:]), sigmoid(odds[:, 0]))


def tensors(c: make.Config) -> Iterator[make.Tensor]:
    w, hidden, vocabulary, rank = make.Weights(2), c["hidden_size"], c["vocab_size"], c["markov_rank"]
    yield replace(
        next(make.ends(make.Weights(1), c, "language_model.")), name="embed_tokens.weight"
    )  # the target's, and never read
    yield w.linear("context_proj", hidden, c["target_hidden_size"] * len(c["target_layer_ids"]))
    yield from (w.norm("context_norm", hidden), w.norm("final_norm", hidden))
    for i in range(c["num_hidden_layers"]):
        yield from make.mla(w, c, f"layers.{i}.self_attn")
        yield from make.mlp(w, f"layers.{i}.mlp", hidden, c["intermediate_size"])
        yield from (
            w.norm(f"layers.{i}.input_layernorm", hidden),
            w.norm(f"layers.{i}.post_attention_layernorm", hidden),
        )
    yield from (
        w.normal("markov_head.markov_w1.weight", (vocabulary, rank), 1),
        w.linear("markov_head.markov_w2", vocabulary, rank, 3),
    )
    yield from (
        w.linear("confidence_head.proj", 1, hidden + rank),
        w.normal("confidence_head.proj.bias", (1,), 0.1, 0.5),
    )


def write_drafter(config: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(config.read_text())
    make.write_shard(folder / "model.safetensors", list(tensors(json.loads(config.read_text()))))


def write_expected(target: Model) -> None:
    """`CONFIG.CASE.FIELD` for each field of `Block`. The context is a case's prompt, and the anchor its first greedy token."""
    from safetensors.numpy import save

    found = {}
    for config in sorted((HERE / "dspark-tiny").glob("*.json")):
        with tempfile.TemporaryDirectory() as folder:
            write_drafter(config, Path(folder))
            for name, case in json.loads((HERE / "k3-tiny/cases.json").read_text())["cases"].items():
                if name != "image":
                    for key, x in vars(Drafter(Path(folder), target).draft(case["prompt"], case["greedy"][0])).items():
                        found[f"{config.stem}.{name}.{key}"] = x.astype(np.int32 if key == "drafts" else np.float32)
    (HERE / "dspark-tiny/expected.safetensors").write_bytes(save(found))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["make", config, folder]:
            write_drafter(Path(config), Path(folder))
        case ["draft", target, folder, *tokens, anchor] if tokens:
            block = Drafter(Path(folder), Model(Path(target))).draft([int(t) for t in tokens], int(anchor))
            for token, confidence, row in zip(block.drafts, block.confidence, block.logits, strict=True):
                print(
                    f"draft {token:6}  confidence {confidence:.4f}  its logit {row[token]:7.4f}  first logits",
                    *(f"{x:7.4f}" for x in row[:6]),
                )
        case ["expect", target]:
            write_expected(Model(Path(target)))
        case _:
            sys.exit(__doc__)
