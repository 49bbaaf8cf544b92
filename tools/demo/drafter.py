"""A DSpark drafter in PyTorch, for training. Names are the checkpoint's; tests/reference/dspark.py is the maths."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from network import HIDDEN, Norm, linear
from torch import Tensor, nn

FOLDER = Path(__file__).parents[2] / "engine/demo/drafter"
D = json.loads((FOLDER / "config.json").read_text())
BLOCK = D["block_size"]


def rotated(x: Tensor, positions: Tensor) -> Tensor:
    """Adjacent pairs of [batch, rows, heads, dim]. With a factor of 1, YaRN is the plain rotation."""
    frequencies = D["rope_parameters"]["rope_theta"] ** (
        -torch.arange(0, x.shape[-1], 2, device=x.device) / x.shape[-1]
    )
    angles = positions[..., None, None] * frequencies
    a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)
    return turned.flatten(-2).to(x.dtype)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        heads, rank, q_rank = D["num_attention_heads"], D["kv_lora_rank"], D["q_lora_rank"]
        own, shared, value = D["qk_nope_head_dim"], D["qk_rope_head_dim"], D["v_head_dim"]
        self.q_a_proj, self.q_a_layernorm = linear(HIDDEN, q_rank), Norm(q_rank)
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = linear(HIDDEN, rank + shared), Norm(rank)
        self.q_b_proj, self.kv_b_proj = linear(q_rank, heads * (own + shared)), linear(rank, heads * (own + value))
        self.o_proj = linear(heads * value, HIDDEN)

    def forward(self, x: Tensor, context: Tensor, positions: Tensor, sees: Tensor) -> Tensor:
        """`positions` are the context's and then the blocks'."""
        heads, rank, own = D["num_attention_heads"], D["kv_lora_rank"], D["qk_nope_head_dim"]
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))).unflatten(2, (heads, -1))
        q = torch.cat([q[..., :own], rotated(q[..., own:], positions[:, context.shape[1] :])], -1)
        latent, shared = self.kv_a_proj_with_mqa(torch.cat([context, x], 1)).tensor_split([rank], -1)
        k, v = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(2, (heads, -1)).tensor_split([own], -1)
        k = torch.cat([k, rotated(shared[:, :, None], positions).expand(-1, -1, heads, -1)], -1)
        out = F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v)), sees[:, None])
        return self.o_proj(out.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        inner = D["intermediate_size"]
        self.input_layernorm, self.self_attn, self.post_attention_layernorm = Norm(HIDDEN), Attention(), Norm(HIDDEN)
        shapes = {"gate_proj": (HIDDEN, inner), "up_proj": (HIDDEN, inner), "down_proj": (inner, HIDDEN)}
        self.mlp = nn.ModuleDict({name: linear(*shape) for name, shape in shapes.items()})

    def forward(self, x: Tensor, context: Tensor, positions: Tensor, sees: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, positions, sees)
        y = self.post_attention_layernorm(x)
        return x + self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](y)) * self.mlp["up_proj"](y))


class Drafter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        vocabulary, rank = D["vocab_size"], D["markov_rank"]
        self.context_proj, self.context_norm = linear(len(D["target_layer_ids"]) * HIDDEN, HIDDEN), Norm(HIDDEN)
        self.layers, self.final_norm = nn.ModuleList(Layer() for _ in range(D["num_hidden_layers"])), Norm(HIDDEN)
        self.markov_head = nn.ModuleDict(
            {"markov_w1": nn.Embedding(vocabulary, rank), "markov_w2": linear(rank, vocabulary)}
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(HIDDEN + rank, 1)})

    def forward(self, taps: Tensor, owner: Tensor, places: Tensor, blocks: Tensor) -> Tensor:
        """The hidden states of embedded blocks, whose rows lie at `places`, [batch, blocks, BLOCK]."""
        earlier = torch.arange(owner.shape[1], device=owner.device).expand_as(owner)
        anchors = places[..., :1].expand_as(places).flatten(1)
        sees_context = (earlier[:, None] < anchors[..., None]) & (owner[:, None] == owner.gather(1, anchors)[..., None])
        sees = torch.cat([sees_context, anchors[:, None] == anchors[..., None]], -1)
        context, x = self.context_norm(self.context_proj(taps)), blocks.flatten(1, 2)
        for layer in self.layers:
            x = layer(x, context, torch.cat([earlier, places.flatten(1)], 1), sees)
        return self.final_norm(x).unflatten(1, (-1, BLOCK))

    def heads(self, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """What is added to the logits, and the log-odds that each draft is kept."""
        markov = self.markov_head["markov_w1"](previous)
        odds = self.confidence_head["proj"](torch.cat([hidden, markov], -1))
        return self.markov_head["markov_w2"](markov), odds[..., 0]
