#!/usr/bin/env python3
"""Train the demonstration model's drafter, into engine/demo/drafter. Run it after train.py, and with what that needs.

It learns the tokens that the model itself would choose, on conversations that leave the exam's inputs out.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from conversations import read_vocabulary
from drafter import BLOCK, FOLDER, D, Drafter
from network import C, Network
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import DataLoader
from train import IGNORED, LENGTH, ROWS, Batches, optimisers

sys.path.append(str(Path(__file__).parents[2] / "tests/reference"))
from forward import Model

# In each row of a batch.
ANCHORS = 128
# A draft is of use only if those before it are right, so each counts this much less than the last.
FADING = 0.8


def trained_target() -> Network:
    checkpoint, network = Model(FOLDER.parent), Network()
    for name, weight in network.state_dict().items():
        name = f"language_model.{'' if name.startswith('lm_head') else 'model.'}{name}"
        stem, matrix = name.rsplit(".", 1)
        if stem.endswith(".experts"):
            for expert in range(C["num_experts"]):
                weight[expert] = torch.tensor(checkpoint.weight(f"{stem}.{expert}.{matrix}"))
        else:
            weight.copy_(torch.tensor(checkpoint.get(name)))
    return network.eval().requires_grad_(False)


def run_target(target: Network, tokens: Tensor, owner: Tensor) -> tuple[Tensor, Tensor]:
    """Its taps, side by side, and the token that it would choose after each."""
    taps: list[Tensor] = []
    layers = (target.layers[index] for index in D["target_layer_ids"])
    hooks = [layer.register_forward_hook(lambda _layer, _inputs, running: taps.append(running)) for layer in layers]
    chosen = target(tokens, owner).argmax(-1)
    for hook in hooks:
        hook.remove()
    return torch.cat(taps, -1), chosen


def loss_of(drafter: Drafter, target: Network, batch: Tensor) -> tuple[Tensor, Tensor]:
    """With the share of the blocks that are right up to each row."""
    tokens, targets, owner = batch
    taps, chosen = run_target(target, tokens, owner)
    is_reply = targets != IGNORED
    anchors = (torch.rand_like(tokens, dtype=torch.float) + is_reply)[:, : LENGTH - BLOCK].topk(ANCHORS).indices
    offsets = torch.arange(BLOCK, device=tokens.device)
    places = anchors[..., None] + offsets
    previous, labels, counts = (x.gather(1, places.flatten(1)).view_as(places) for x in (tokens, chosen, is_reply))
    counts = counts.cumprod(-1)

    hidden = drafter(taps, owner, places, target.embed_tokens(torch.where(offsets == 0, previous, D["mask_token_id"])))
    bias, odds = drafter.heads(hidden, previous)
    logits = (target.lm_head(hidden) + bias).float()
    is_right = (logits.argmax(-1) == labels).float()
    losses = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), reduction="none").view_as(labels)
    losses = losses + 0.3 * F.binary_cross_entropy_with_logits(odds.float(), is_right, reduction="none")
    weights = counts * FADING**offsets
    return (losses * weights).sum() / weights.sum(), (is_right.cumprod(-1) * counts).sum((0, 1)) / counts.sum((0, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--seed", type=int, default=2)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    batches = Batches(read_vocabulary(FOLDER.parent), args.seed, 1 << 20, args.rows)
    loader = iter(DataLoader(batches, batch_size=None, num_workers=min(10, os.cpu_count() or 1)))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    target, drafter, rate = trained_target().to(device), Drafter().to(device), torch.tensor(0.0, device=device)
    muon, adam = optimisers(drafter, rate)
    began = time.monotonic()
    for step, batch in enumerate(loader, 1):
        left = 1 - (time.monotonic() - began) / args.seconds
        rate.fill_(6e-3 * max(0, min(step / 50, 1, 1.5 * left)))
        drafter.zero_grad()
        with torch.autocast(device, torch.bfloat16, device == "cuda"):
            loss, kept = loss_of(drafter, target, batch.to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1)
        muon.step()
        adam.step()
        if step % 200 == 1 or left <= 0:
            print(f"step {step}: loss {loss.item():.4f}, kept", *(f"{share:.2f}" for share in kept), flush=True)
        if left <= 0:
            break
    weights = {name: weight.bfloat16().cpu() for name, weight in drafter.state_dict().items()}
    save_file(weights, FOLDER / "model.safetensors")


if __name__ == "__main__":
    main()
