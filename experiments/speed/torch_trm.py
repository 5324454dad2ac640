"""The PyTorch peer of TRM, with the mixer block or attention, under deep supervision."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from loopjax_experiments.speed.peers import adamw, require_compiler, usage
from loopjax_experiments.speed.sides import Job
from loopjax_experiments.speed.torch_model import Attention, FeedForward, Weights, linear, parameter

__all__ = ["train", "usage"]


class Stack(nn.Module):
    """Each layer is added to its input, and the sum is normed."""

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__()
        self.mixes, self.eps = config["block"] == "mixer", config["norm_eps"]
        across = ("mixer", FeedForward) if self.mixes else ("attention", Attention)
        self.layers = nn.ModuleList(
            layer(config, weights, f"groups.0.blocks.{index}.{name}")
            for index in range(config["blocks"])
            for name, layer in (across, ("ffn", FeedForward))
        )

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x.transpose(1, 2).contiguous() if self.mixes else x
            x = functional.rms_norm(x + layer(x), x.shape[-1:], None, self.eps).to(x.dtype)
        return x


class Recursive(nn.Module):
    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        super().__init__()
        self.config, self.stack = config, Stack(config, weights)
        self.embedding, self.head = parameter(weights, "embedding"), linear(weights, "head")
        self.halt = linear(weights, "groups.0.halt")
        self.vectors = parameter(weights, "identifier_vectors")
        self.first = [torch.tensor(weights[f"groups.0.first_{x}"]) for x in ("answer", "latent")]

    def forward(
        self, tokens: Tensor, identifiers: Tensor, y: Tensor, z: Tensor
    ) -> tuple[Tensor, ...]:
        config, options = self.config, self.config["options"]
        x = functional.embedding(tokens, self.embedding)
        x = functional.pad(x, (0, 0, config["registers"], 0))
        if self.vectors is not None:  # The first register holds the puzzle's own vector.
            x = torch.cat([functional.embedding(identifiers, self.vectors), x[:, 1:]], 1)
        x = (config["embedding_scale"] * x).to(y.dtype)
        for cycle in range(1, options["cycles"] + 1):
            with torch.set_grad_enabled(cycle == options["cycles"]):
                for _ in range(options["latent_steps"]):
                    z = self.stack(z + y + x)
                y = self.stack(y + z)
        return self.head(y[:, config["registers"] :]), self.halt(y[:, 0])[:, 0], y, z


def train(
    scratch: Path, compiled: bool = False, bfloat16: bool = False, device: str = "cpu"
) -> Job:
    """Every step is offered the same puzzles, no row explores, and the optimizer is AdamW.

    In bfloat16 the states have that type too, as the authors' do.
    """
    recipe = json.loads((scratch / "recipe.json").read_text())
    config, batch = recipe["model"], dict(np.load(scratch / "batch.npz"))
    model = Recursive(config, dict(np.load(scratch / "weights.npz"))).to(device)
    if compiled:
        if device == "cpu":
            require_compiler()
        model.stack.compile()
    optimizer, clip = adamw(model, recipe["optimizer"]), recipe["optimizer"]["clip"] or math.inf
    rows, length = batch["inputs"].shape
    identifiers = batch.get("identifiers", np.zeros(rows)).reshape(rows, 1)
    ids = batch["inputs"], identifiers, batch["targets"]
    offered = [torch.tensor(x, device=device).long() for x in ids]
    shares = batch["weights"] / batch["weights"].sum(1, keepdims=True)
    offered.append(torch.tensor(shares, device=device))
    first = [x.to(device, torch.bfloat16 if bfloat16 else None) for x in model.first]
    states = [first[0].new_zeros(rows, config["registers"] + length, config["width"])] * 2
    example, done = offered, torch.zeros(rows, dtype=torch.long, device=device)

    def step() -> list[float]:
        nonlocal example, states, done
        fresh = (done == 0)[:, None]
        example = [torch.where(fresh, *pair) for pair in zip(offered, example, strict=True)]
        starts = [torch.where(fresh[..., None], *x) for x in zip(first, states, strict=True)]
        inputs, identifiers, targets, shares = example
        # A cached cast from a cycle without gradient would have none in the last cycle.
        with torch.autocast(device, torch.bfloat16, enabled=bfloat16, cache_enabled=False):
            logits, halt, *states = model(inputs, identifiers, *starts)
        logits, halt = logits.float(), halt.float()
        scores = torch.where(logits < 0, 1 / (1 - logits.clamp(max=0)), 1 + logits)
        chances = scores.gather(-1, targets[..., None])[..., 0] / scores.sum(-1)
        solved = ((logits.argmax(-1) == targets) | (shares == 0)).all(1).float()
        halting = functional.binary_cross_entropy_with_logits(halt, solved)
        cells = -(chances.log() * shares).sum(1).mean()
        loss = cells + recipe["objective"]["halt_weight"] * halting
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        states = [state.detach() for state in states]
        done = torch.where((done + 1 >= config["loops"]) | (halt > 0), 0, done + 1)
        return [loss.item(), norm.item()]

    return step
