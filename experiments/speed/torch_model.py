"""The PyTorch peer: LoopFormer, Ouro and the Mealy model, as a careful user would write them.

It has fused projections, PyTorch's own norm and attention kernels, and fused AdamW. Its weights
are loopjax's, under loopjax's names, so that both compute the same numbers.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Weights = Mapping[str, np.ndarray]
# Keys and values of one block in one iteration: [2, batch, heads, capacity, head].
Slot: TypeAlias = Tensor


def linear(weights: Weights, *names: str) -> nn.Linear:
    """One layer whose outputs are those of the named layers, side by side."""
    kernel = np.concatenate([weights[f"{name}.kernel"] for name in names], axis=1)
    layer = nn.Linear(kernel.shape[0], kernel.shape[1], bias=False)
    layer.weight = nn.Parameter(torch.tensor(kernel.T).contiguous())
    if f"{names[0]}.bias" in weights:
        layer.bias = parameter(weights, f"{names[0]}.bias")
    return layer


def parameter(weights: Weights, name: str) -> Any:
    return nn.Parameter(torch.tensor(weights[name])) if name in weights else None


class FeedForward(nn.Module):
    def __init__(self, config: Mapping[str, Any], weights: Weights, name: str) -> None:
        super().__init__()
        self.kind = config["ffn"]
        sides = ("gate", "up") if self.kind == "swiglu" else ("up",)
        self.up = linear(weights, *(f"{name}.{side}" for side in sides))
        self.down = linear(weights, f"{name}.down")

    def forward(self, x: Tensor) -> Tensor:
        if self.kind != "swiglu":
            return self.down(getattr(functional, self.kind)(self.up(x)))
        gate, up = self.up(x).chunk(2, -1)
        return self.down(functional.silu(gate) * up)


class Attention(nn.Module):
    # The cosines and sines of rotary positions: [2, position, half of a head].
    turns: Tensor | None

    def __init__(self, config: Mapping[str, Any], weights: Weights, name: str) -> None:
        super().__init__()
        self.heads, self.is_causal = config["heads"], config["visibility"] == "causal"
        self.qkv = linear(weights, *(f"{name}.{x}" for x in ("query", "key", "value")))
        self.out = linear(weights, f"{name}.out")
        self.register_buffer("turns", None)
        if config["positions"] == "rotary":
            head = self.out.in_features // self.heads
            rates = config["rotary_base"] ** -(torch.arange(0, head, 2) / head)
            angles = torch.arange(config["registers"] + config["context"])[:, None] * rates
            self.turns = torch.stack([angles.cos(), angles.sin()])

    def forward(self, x: Tensor, slot: Slot | None = None, start: int = 0) -> Tensor:
        (batch, length, _), end = x.shape, start + x.shape[1]
        q, k, v = self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        if self.turns is not None:
            q, k = (rotate(each, *self.turns[:, start:end]) for each in (q, k))
        if slot is not None:
            slot[0, :, :, start:end], slot[1, :, :, start:end] = k, v
            k, v = slot[0, :, :, :end], slot[1, :, :, :end]
        is_causal = self.is_causal and length > 1
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, -1))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config: Mapping[str, Any], weights: Weights, name: str) -> None:
        super().__init__()
        self.eps = config["norm_eps"]
        self.attend = Attention(config, weights, f"{name}.attention")
        self.feed = FeedForward(config, weights, f"{name}.ffn")
        self.attention_gain = parameter(weights, f"{name}.attention_norm.gain")
        self.ffn_gain = parameter(weights, f"{name}.ffn_norm.gain")
        self.attention_post_gain = parameter(weights, f"{name}.attention_post_norm.gain")
        self.ffn_post_gain = parameter(weights, f"{name}.ffn_post_norm.gain")
        modulated = config["modulation"] != "none"
        self.modulation = linear(weights, f"{name}.modulation") if modulated else None

    def forward(self, x: Tensor, condition: Tensor | None, slot: Slot | None, start: int) -> Tensor:
        if self.modulation is None or condition is None:
            update = self.attend(self.norm(x, self.attention_gain), slot, start)
            x = x + self.post_norm(update, self.attention_post_gain)
            return x + self.post_norm(self.feed(self.norm(x, self.ffn_gain)), self.ffn_post_gain)
        signals = self.modulation(functional.silu(condition)).float()
        attention_gate, ffn_gate, attention_gain, ffn_gain = signals.chunk(4)
        x = x + attention_gate * self.attend(self.norm(x, 1 + attention_gain), slot, start)
        return x + ffn_gate * self.feed(self.norm(x, 1 + ffn_gain))

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], gain, self.eps)

    def post_norm(self, update: Tensor, gain: Tensor | None) -> Tensor:
        return update if gain is None else self.norm(update.float(), gain)


class ScalarEmbedding(nn.Module):
    rates: Tensor

    def __init__(self, weights: Weights, name: str) -> None:
        super().__init__()
        self.first, self.second = (linear(weights, f"{name}.{x}") for x in ("first", "second"))
        count = self.first.in_features // 2
        self.register_buffer("rates", 10000.0 ** -(torch.arange(count) / count))

    def forward(self, value: float) -> Tensor:
        waves = torch.cat([torch.cos(value * self.rates), torch.sin(value * self.rates)])
        return self.second(functional.silu(self.first(waves)))


class Looped(nn.Module):
    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        super().__init__()
        self.config = config
        self.embedding = parameter(weights, "embedding")
        self.positions = parameter(weights, "position_embedding")
        self.blocks = nn.ModuleList(
            Block(config, weights, f"groups.0.blocks.{index}") for index in range(config["blocks"])
        )
        self.final_gain = parameter(weights, "final_norm.gain")
        self.head = None if config["tie_head"] else linear(weights, "head")
        if config["gate"] == "linear":
            self.gate = linear(weights, "groups.0.gate")
        if config["modulation"] != "none":
            self.time = ScalarEmbedding(weights, "groups.0.time_embedding")
            self.step = ScalarEmbedding(weights, "groups.0.step_embedding")

    def compile_blocks(self) -> None:
        """Block by block, as PyTorch advises for repeated layers: no depth compiles anew."""
        for block in self.blocks:
            block.compile()

    def forward(self, *arguments: Any) -> Tensor:
        """What the head reads. It takes the arguments of `states`."""
        *_, x = self.states(*arguments)
        return x if self.config["loop_norm"] else self.normed(x)

    def states(
        self,
        tokens: Tensor,
        schedule: Sequence[float],
        cache: Sequence[Sequence[Slot]] | None = None,
        start: int = 0,
    ) -> Iterator[Tensor]:
        """After each iteration. `start` tokens are in the cache already."""
        config, source = self.config, functional.embedding(tokens, self.embedding)
        source = source.sum(2) if tokens.ndim == 3 else source
        if self.positions is not None:
            source = source + self.positions[start : start + tokens.shape[1]]
        injects = config["injection"] == "add"
        x, time, condition = torch.zeros_like(source) if injects else source, 0.0, None
        for iteration, size in enumerate(schedule):
            if config["modulation"] != "none":
                condition = self.time(time) + self.step(size)
            x = x + source if injects else x
            for index, block in enumerate(self.blocks):
                x = block(x, condition, None if cache is None else cache[iteration][index], start)
            x, time = self.normed(x) if config["loop_norm"] else x, time + size
            yield x

    def normed(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.final_gain, self.config["norm_eps"])

    def logits(self, features: Tensor) -> Tensor:
        if self.head is None:
            return functional.linear(features, self.embedding)
        return self.head(features).unflatten(-1, tuple(self.config["outputs"] or [-1]))
