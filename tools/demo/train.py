#!/usr/bin/env python3
"""Train the demonstration model on one NVIDIA GPU: train.py engine/demo

Needs torch, safetensors, tiktoken and tokenizers 0.23. The model's shape is in engine/demo/config.json.
"""

import argparse
import functools
import os
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.nn.functional as F
from conversations import PAD, conversation, encoding, learn_vocabulary
from export import export
from network import CHUNK, Network
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from words import Words

ROWS, LENGTH = 16, 1024
IGNORED = -100
# Keeps the short convolution from reaching back into the conversation before.
GAP = 3


class Batches(Dataset):
    """Each is [tokens, targets, owners], with whole conversations packed into its rows."""

    def __init__(self, ranks: dict[bytes, int], seed: int, count: int, rows: int) -> None:
        self.encode = functools.lru_cache(1 << 14)(encoding(ranks).encode_ordinary)
        self.seed, self.count, self.rows = seed, count, rows

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor:
        w = Words(f"{self.seed} {index}")
        tokens, is_taught, owners = torch.tensor([self.row(w) for _ in range(self.rows)]).unbind(-1)
        return torch.stack([tokens, torch.where(is_taught > 0, tokens, IGNORED).roll(-1, 1), owners])

    def row(self, w: Words) -> list[tuple[int, bool, int]]:
        row: list[tuple[int, bool, int]] = []
        while len(row) < LENGTH:
            owner = len(row) + 1
            for segments in conversation(w):
                for part, is_taught in segments:
                    row += [
                        (token, is_taught, owner) for token in ([part] if isinstance(part, int) else self.encode(part))
                    ]
                if len(row) >= LENGTH:
                    break
            row += [(PAD, False, 0)] * (GAP + -(len(row) + GAP) % CHUNK)
        return row[:LENGTH]


class Muon:
    """Momentum, orthogonalised (Jordan et al., 2024). Matrices of one shape are treated together."""

    def __init__(self, matrices: list[Tensor], rate: Tensor) -> None:
        groups = defaultdict(list)
        for matrix in matrices:
            groups[matrix.shape].append(matrix)
        self.groups, self.rate = [(group, torch.zeros_like(torch.stack(group).data)) for group in groups.values()], rate

    @torch.no_grad()
    def step(self) -> None:
        for group, momentum in self.groups:
            gradient = torch.stack([matrix.grad for matrix in group])
            x = gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95).to(
                torch.bfloat16 if gradient.is_cuda else torch.float
            )
            is_tall = x.shape[-2] > x.shape[-1]
            x = x.mT if is_tall else x
            x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
            for _ in range(5):
                square = x @ x.mT
                x = 3.4445 * x + (2.0315 * square @ square - 4.775 * square) @ x
            # Scaled to move weights about as far as AdamW would at the same rate.
            update = (x.mT if is_tall else x) * 0.2 * x.shape[-1] ** 0.5 + 0.1 * torch.stack(group)
            torch._foreach_sub_(group, (update * self.rate).unbind())


def optimisers(network: nn.Module, rate: Tensor) -> tuple[Muon, torch.optim.AdamW]:
    """For the layers' matrices, and for all else."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, weight in network.named_parameters():
        is_matrix = name.startswith("layers.") and weight.dim() > 1 and min(weight.shape[-2:]) >= 32
        (matrices if is_matrix else others).append(weight)
    adam = torch.optim.AdamW(others, rate, (0.9, 0.98), weight_decay=0, fused=True, capturable=rate.is_cuda)
    return Muon(matrices, rate), adam


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    ranks = learn_vocabulary(Words(args.seed))
    batches = Batches(ranks, args.seed, args.steps, args.rows)
    loader = iter(DataLoader(batches, batch_size=None, num_workers=min(10, os.cpu_count() or 1)))

    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    network, rate, batch = Network().to(device), torch.tensor(0.0, device=device), batches[0].to(device)
    muon, adam = optimisers(network, rate)

    def step() -> Tensor:
        network.zero_grad()
        with torch.autocast(device, torch.bfloat16, has_gpu, cache_enabled=False):
            loss = F.cross_entropy(network(batch[0], batch[2]).flatten(0, 1), batch[1].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        muon.step()
        adam.step()
        return loss.detach()

    # A step is thousands of tiny kernels, so it is recorded once and replayed.
    if has_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            for _ in range(3):
                step()
        with torch.cuda.graph(graph, stream=stream):
            loss = step()
    began = time.monotonic()
    for index, fresh in enumerate(loader):
        rate.fill_(3e-3 * min((index + 1) / 100, 1, 1.5 * (1 - index / args.steps)))
        batch.copy_(fresh)
        if has_gpu:
            graph.replay()
        else:
            loss = step()
        if index % max(1, args.steps // 20) == 0 or index + 1 == args.steps:
            print(f"step {index + 1}: loss {loss.item():.5f} after {time.monotonic() - began:.1f} s", flush=True)
    export(network, ranks, args.folder)


if __name__ == "__main__":
    main()
