"""The PyTorch peer: LoopFormer and the Mealy model, written as a careful user would write them.

It has fused projections, PyTorch's own norm and attention kernels, and fused AdamW. Its weights
are loopjax's, under loopjax's names, so that both compute the same numbers.
"""

from collections.abc import Mapping, Sequence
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


class Block(nn.Module):
    def __init__(self, config: Mapping[str, Any], weights: Weights, name: str) -> None:
        super().__init__()
        self.heads, self.eps = config["heads"], config["norm_eps"]
        self.activation = getattr(functional, config["ffn"])
        self.qkv = linear(weights, *(f"{name}.attention.{x}" for x in ("query", "key", "value")))
        self.out = linear(weights, f"{name}.attention.out")
        self.up, self.down = linear(weights, f"{name}.ffn.up"), linear(weights, f"{name}.ffn.down")
        self.attention_gain = parameter(weights, f"{name}.attention_norm.gain")
        self.ffn_gain = parameter(weights, f"{name}.ffn_norm.gain")
        modulated = config["modulation"] != "none"
        self.modulation = linear(weights, f"{name}.modulation") if modulated else None

    def forward(self, x: Tensor, condition: Tensor | None, slot: Slot | None, start: int) -> Tensor:
        if self.modulation is None or condition is None:
            x = x + self.attend(self.norm(x, self.attention_gain), slot, start)
            return x + self.feed(self.norm(x, self.ffn_gain))
        signals = self.modulation(functional.silu(condition)).float()
        attention_gate, ffn_gate, attention_gain, ffn_gain = signals.chunk(4)
        x = x + attention_gate * self.attend(self.norm(x, 1 + attention_gain), slot, start)
        return x + ffn_gate * self.feed(self.norm(x, 1 + ffn_gain))

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], gain, self.eps)

    def feed(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))

    def attend(self, x: Tensor, slot: Slot | None, start: int) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = self.qkv(x).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        if slot is not None:
            end = start + length
            slot[0, :, :, start:end], slot[1, :, :, start:end] = k, v
            k, v = slot[0, :, :, :end], slot[1, :, :, :end]
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=length > 1)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, -1))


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
        if config["modulation"] != "none":
            self.time = ScalarEmbedding(weights, "groups.0.time_embedding")
            self.step = ScalarEmbedding(weights, "groups.0.step_embedding")

    def compile_blocks(self) -> None:
        """Block by block, as PyTorch advises for repeated layers: no depth compiles anew."""
        for block in self.blocks:
            block.compile()

    def forward(
        self,
        tokens: Tensor,
        schedule: Sequence[float],
        cache: Sequence[Sequence[Slot]] | None = None,
        start: int = 0,
    ) -> Tensor:
        """What the head reads. `start` tokens are in the cache already."""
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
        return x if config["loop_norm"] else self.normed(x)

    def normed(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.final_gain, self.config["norm_eps"])

    def logits(self, features: Tensor) -> Tensor:
        if self.head is None:
            return functional.linear(features, self.embedding)
        return self.head(features).unflatten(-1, tuple(self.config["outputs"]))
