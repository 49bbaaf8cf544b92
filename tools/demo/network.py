"""K3's architecture in PyTorch, for training. Names are the checkpoint's; tests/reference/forward.py is the maths."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONFIG = json.loads((Path(__file__).parents[2] / "engine/demo/config.json").read_text())
C = CONFIG["text_config"]
HIDDEN = C["hidden_size"]
# The delta rule is solved this many tokens at a time. More could decay by over e^80, and overflow.
CHUNK = 16


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.RMSNorm):
    def __init__(self, width: int, eps: float = C["rms_norm_eps"]) -> None:
        super().__init__(width, eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def situ(gate: Tensor, up: Tensor) -> Tensor:
    a, b = C["activation_situ_beta"], C["activation_situ_linear_beta"]
    return (gate / a).tanh() * gate.sigmoid() * (up / b).tanh() * (a * b)


def mxfp4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The nearest MXFP4 weights: their values, their 4-bit codes, and each block's power of two."""
    blocks = weight.detach().unflatten(-1, (-1, 32))
    exponent = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(min=2**-40).log2().ceil()
    size = blocks.abs() / exponent.exp2()
    # The eight magnitudes are 0 to 2 in halves, then 3, 4 and 6.
    code = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4)).round()
    value = torch.where(code < 4, code / 2, torch.where(code < 6, code - 2, code * 2 - 8))
    return (
        (value.copysign(blocks) * exponent.exp2()).flatten(-2),
        (code + 8 * (blocks < 0)).flatten(-2),
        exponent[..., 0],
    )


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, goes_on: Tensor) -> Tensor:
    """Over [batch, heads, chunks, CHUNK, dim]. The state is cleared before each chunk where `goes_on` is 0."""
    total = log_decay.cumsum(-2)
    centred = total - total[..., CHUNK // 2, None, :]
    rising, falling, since_start = (k * (-centred).exp()).mT, centred.exp(), total.exp()
    # (I + L)^-1 = (I - L)(I + L^2)(I + L^4)(I + L^8), as L is strictly lower triangular.
    power = -((k * beta * falling) @ rising).tril(-1)
    inverse = power + torch.eye(CHUNK, device=q.device)
    for _ in range(3):
        power = power @ power
        inverse = inverse + inverse @ power
    # A chunk's corrections are u - w @ state, and it turns the state into keep @ state + gain.
    u, w = inverse @ (v * beta), inverse @ (k * beta * since_start)
    to_end = (k * (total[..., -1:, :] - total).exp()).mT
    keep, gain = torch.diag_embed(since_start[..., -1, :]) - to_end @ w, to_end @ u
    carried = goes_on[:, None, 1:, None, None]
    states = [torch.zeros_like(gain[:, :, 0]).flatten(0, 1)]
    for a, b in zip(*((x[:, :, :-1] * carried).flatten(0, 1).unbind(1) for x in (keep, gain)), strict=True):
        states.append(torch.baddbmm(b, a, states[-1]))
    state = torch.stack(states, 1).unflatten(0, q.shape[:2])
    return (q * since_start) @ state + ((q * falling) @ rising).tril() @ (u - w @ state)


class Packing:
    """Where the conversations in a batch lie. Each starts at a chunk's start, after some padding (owner 0)."""

    def __init__(self, owner: Tensor) -> None:
        self.is_text = (owner > 0)[..., None]
        firsts = owner[:, ::CHUNK]
        self.goes_on = (firsts == firsts.roll(1, 1)).float()
        self.sees = (owner[:, None, :, None] == owner[:, None, None, :]).tril()


class Kda(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.config = C["linear_attn_config"]
        heads, dim = self.config["num_heads"], self.config["head_dim"]
        inner, taps = heads * dim, self.config["short_conv_kernel_size"]
        self.q_proj, self.k_proj, self.v_proj, self.g_proj = (linear(HIDDEN, inner) for _ in range(4))
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            nn.Conv1d(inner, inner, taps, padding=taps - 1, groups=inner, bias=False) for _ in range(3)
        )
        self.f_a_proj, self.f_b_proj, self.b_proj = linear(HIDDEN, dim), linear(dim, inner), linear(HIDDEN, heads)
        self.dt_bias, self.A_log = nn.Parameter(torch.empty(inner).uniform_(-7, -1)), nn.Parameter(torch.zeros(dim))
        self.o_norm, self.o_proj = Norm(dim), linear(inner, HIDDEN)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        heads, dim, x = self.config["num_heads"], self.config["head_dim"], x * packing.is_text

        def chunked(y: Tensor) -> Tensor:
            y = y.unflatten(2, (heads, -1)).transpose(1, 2).unflatten(2, (-1, CHUNK))
            return y.to(torch.float32, memory_format=torch.contiguous_format).contiguous()

        pairs = (self.q_proj, self.q_conv1d), (self.k_proj, self.k_conv1d), (self.v_proj, self.v_conv1d)
        q, k, v = (chunked(F.silu(conv(proj(x).mT)[..., : x.shape[1]]).mT) for proj, conv in pairs)
        q, k = (F.rms_norm(y, (dim,), eps=1e-6 / dim) * dim**-0.5 for y in (q, k))
        z = chunked(self.f_b_proj(self.f_a_proj(x)) + self.dt_bias) * self.A_log[:heads, None, None, None].exp()
        log_decay, beta = self.config["gate_lower_bound"] * z.sigmoid(), chunked(self.b_proj(x)).sigmoid()
        with torch.autocast(x.device.type, enabled=False):
            out = delta_rule(q * dim**-0.5, k, v, log_decay, beta, packing.goes_on)
        return self.o_proj(self.o_norm(out).flatten(2, 3).transpose(1, 2).flatten(2) * self.g_proj(x).sigmoid())


class Mla(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        heads, rank, q_rank = C["num_attention_heads"], C["kv_lora_rank"], C["q_lora_rank"]
        own, shared, value = C["qk_nope_head_dim"], C["qk_rope_head_dim"], C["v_head_dim"]
        self.q_a_proj, self.q_a_layernorm = linear(HIDDEN, q_rank), Norm(q_rank, 1e-6)
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = linear(HIDDEN, rank + shared), Norm(rank, 1e-6)
        self.q_b_proj, self.kv_b_proj = linear(q_rank, heads * (own + shared)), linear(rank, heads * (own + value))
        self.g_proj, self.o_proj = linear(HIDDEN, heads * value), linear(heads * value, HIDDEN)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        heads, rank, own = C["num_attention_heads"], C["kv_lora_rank"], C["qk_nope_head_dim"]
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))).unflatten(2, (heads, -1))
        latent, shared = self.kv_a_proj_with_mqa(x).tensor_split([rank], -1)
        k, v = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(2, (heads, -1)).tensor_split([own], -1)
        k = torch.cat([k, shared[:, :, None].expand(-1, -1, heads, -1)], -1)
        out = F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in (q, k, v)), packing.sees)
        return self.o_proj(out.transpose(1, 2).flatten(2) * self.g_proj(x).sigmoid())


class Mlp(nn.Module):
    def __init__(self, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (
            linear(HIDDEN, inner),
            linear(HIDDEN, inner),
            linear(inner, HIDDEN),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(situ(self.gate_proj(x), self.up_proj(x)))


class Moe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        count, inner, latent = C["num_experts"], C["moe_intermediate_size"], C["routed_expert_hidden_size"]
        self.gate = linear(HIDDEN, count)
        self.gate.register_buffer("e_score_correction_bias", torch.zeros(count))
        shapes = {"w1": (inner, latent), "w2": (latent, inner), "w3": (inner, latent)}
        self.experts = nn.ParameterDict({name: torch.randn(count, *shape) * 0.06 for name, shape in shapes.items()})
        self.routed_expert_down_proj, self.routed_expert_up_proj = linear(HIDDEN, latent), linear(latent, HIDDEN)
        self.routed_expert_norm, self.shared_experts = Norm(latent), Mlp(inner * C["num_shared_experts"])

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            scores, bias = self.gate(x).sigmoid(), self.gate.get_buffer("e_score_correction_bias")
        chosen = torch.zeros_like(scores).scatter(-1, (scores + bias).topk(C["num_experts_per_token"]).indices, 1.0)
        if self.training:
            # The bias drifts towards experts that get less than their share.
            load = chosen.mean((0, 1))
            bias += 1e-3 * (load.mean() - load).sign()
        weights = F.normalize(scores * chosen, p=1, dim=-1)
        # The rounded weights are used, and the gradient passes straight through to the unrounded ones.
        w1, w2, w3 = (w + (mxfp4(w)[0] - w).detach() for w in (self.experts[name] for name in ("w1", "w2", "w3")))
        # At this size it is quicker to run every expert, and weigh the unchosen ones by 0.
        latent = self.routed_expert_down_proj(x)
        inner = situ(F.linear(latent, w1.flatten(0, 1)), F.linear(latent, w3.flatten(0, 1)))
        inner = inner.unflatten(-1, (len(w1), -1)) * weights[..., None].to(inner.dtype)
        mixed = inner.flatten(-2) @ w2.mT.flatten(0, 1)
        return self.routed_expert_up_proj(self.routed_expert_norm(mixed)) + self.shared_experts(x)


def mix_residuals(norm: Norm, proj: nn.Linear, blocks: list[Tensor], running: Tensor) -> Tensor:
    if not blocks:
        return running
    stack = torch.stack([*blocks, running])
    scores = F.rms_norm(stack, (HIDDEN,), norm.weight * proj.weight[0], norm.eps).sum(-1, keepdim=True)
    return (scores.softmax(0) * stack).sum(0)


class Layer(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.starts_block, self.is_dense = index % C["attn_res_block_size"] == 0, index < C["first_k_dense_replace"]
        self.self_attn = Kda() if index + 1 in C["linear_attn_config"]["kda_layers"] else Mla()
        if self.is_dense:
            self.mlp = Mlp(C["intermediate_size"])
        else:
            self.block_sparse_moe = Moe()
        self.input_layernorm, self.post_attention_layernorm = Norm(HIDDEN), Norm(HIDDEN)
        self.self_attention_res_norm, self.self_attention_res_proj = Norm(HIDDEN), linear(HIDDEN, 1)
        self.mlp_res_norm, self.mlp_res_proj = Norm(HIDDEN), linear(HIDDEN, 1)

    def forward(self, blocks: list[Tensor], running: Tensor, packing: Packing) -> Tensor:
        x = mix_residuals(self.self_attention_res_norm, self.self_attention_res_proj, blocks, running)
        if self.starts_block:
            blocks.append(running)
            running = torch.zeros_like(running)
        running = running + self.self_attn(self.input_layernorm(x), packing)
        x = self.post_attention_layernorm(mix_residuals(self.mlp_res_norm, self.mlp_res_proj, blocks, running))
        return running + (self.mlp(x) if self.is_dense else self.block_sparse_moe(x))


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens, self.lm_head = nn.Embedding(C["vocab_size"], HIDDEN), linear(HIDDEN, C["vocab_size"])
        self.layers, self.norm = nn.ModuleList(map(Layer, range(C["num_hidden_layers"]))), Norm(HIDDEN)
        self.output_attn_res_norm, self.output_attn_res_proj = Norm(HIDDEN), linear(HIDDEN, 1)

    def forward(self, tokens: Tensor, owner: Tensor) -> Tensor:
        blocks: list[Tensor] = []
        running, packing = self.embed_tokens(tokens), Packing(owner)
        for layer in self.layers:
            running = layer(blocks, running, packing)
        x = mix_residuals(self.output_attn_res_norm, self.output_attn_res_proj, blocks, running)
        return self.lm_head(self.norm(x))
