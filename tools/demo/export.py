"""Writes a trained network in K3's published format."""

import base64
import json
import re
from pathlib import Path

import torch
from conversations import CONTROL_TOKENS, END, RANKS
from network import CONFIG, C, Network, mxfp4
from safetensors.torch import save_file
from torch import Tensor

KEPT_AS_F32 = re.compile("A_log|dt_bias|conv1d|o_norm|e_score_correction_bias")


def published(name: str, weight: Tensor) -> dict[str, Tensor]:
    """A parameter as the checkpoint holds it: a stack of experts becomes two tensors for each."""
    name = f"language_model.{'' if name.startswith('lm_head') else 'model.'}{name}"
    if ".experts." not in name:
        return {name: weight if KEPT_AS_F32.search(name) else weight.bfloat16()}
    _, codes, exponents = mxfp4(weight)
    parts = {"packed": codes[..., 0::2] + 16 * codes[..., 1::2], "scale": exponents + 127}
    stem, matrix = name.rsplit(".", 1)
    return {
        f"{stem}.{expert}.{matrix}.weight_{kind}": stack[expert].to(torch.uint8)
        for kind, stack in parts.items()
        for expert in range(len(weight))
    }


def export(network: Network, ranks: dict[bytes, int], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shards: list[dict[str, Tensor]] = [{} for _ in range(C["num_hidden_layers"] + 1)]
    for name, weight in network.state_dict().items():
        shards[int(name.split(".")[1]) if name.startswith("layers.") else -1] |= published(name, weight.cpu())
    files = [f"model-{number:05}-of-{len(shards):06}.safetensors" for number in range(1, len(shards) + 1)]
    for file, tensors in zip(files, shards, strict=True):
        save_file(tensors, folder / file)
    documents = {
        "config": CONFIG,
        "generation_config": {"eos_token_id": END},
        "model.safetensors.index": {
            "weight_map": {name: file for file, tensors in zip(files, shards, strict=True) for name in tensors}
        },
        "tokenizer_config": {
            "added_tokens_decoder": {RANKS + offset: {"content": text} for offset, text in CONTROL_TOKENS.items()}
        },
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document, indent=1) + "\n")
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
