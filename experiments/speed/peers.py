"""The other side of each comparison on a model: PyTorch, transformers and lm_eval."""

import json
import os
import shutil
import sys
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loopjax_experiments.speed.sides import Job, Unavailable
from loopjax_experiments.speed.torch_model import Looped


def usage() -> tuple[float, int | None]:
    """The seconds spent compiling, and an accelerator's peak memory."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    seconds = dynamo.calculate_time_spent()["total_wall_time"] if dynamo else 0.0
    return seconds, torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else None


def require_compiler() -> None:
    if not shutil.which(os.environ.get("CXX", "c++")):
        raise Unavailable("torch.compile needs a C++ compiler.")


def adamw(model: torch.nn.Module, given: dict[str, Any]) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, given["weight_decay"]), (False, 0.0))
    ]
    betas = given["b1"], given["b2"]
    return torch.optim.AdamW(groups, given["learning_rate"], betas, given["eps"], fused=True)


def _stored(scratch: Path, compiled: bool, device: str) -> tuple[Looped, dict]:
    recipe = json.loads((scratch / "recipe.json").read_text())
    model = Looped(recipe["model"], dict(np.load(scratch / "weights.npz"))).to(device)
    if compiled:
        if device == "cpu":
            require_compiler()
        model.compile_blocks()
    return model, recipe


def _losses(model: Looped, features: Tensor, targets: Tensor) -> Tensor:
    logits = model.logits(features)
    each = functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
    return each.view(*features.shape[:2], -1).sum(-1)


def _gated(model: Looped, losses: list[Tensor], states: list[Tensor], beta: float) -> Tensor:
    """Ouro's loss: what is expected under the gate's exits, less a bonus for their entropy."""
    remaining, chances = torch.ones_like(losses[0]), []
    for state in states[:-1]:
        chances.append(remaining * model.gate(state)[..., 0].float().sigmoid())
        remaining = remaining - chances[-1]
    exits = torch.stack([*chances, remaining])
    return (exits * (torch.stack(losses) + beta * exits.clamp(min=1e-20).log())).sum(0)


def _bfloat16_is_emulated() -> bool:
    def seconds(x: Tensor) -> float:
        return min(timeit.repeat(lambda: x @ x, number=1, repeat=3))

    return seconds(torch.ones(512, 512).bfloat16()) > 4 * seconds(torch.ones(512, 512))


def train(
    scratch: Path,
    compiled: bool = False,
    micro_batches: int = 1,
    bfloat16: bool = False,
    device: str = "cpu",
) -> Job:
    if compiled and bfloat16 and device == "cpu" and _bfloat16_is_emulated():
        raise Unavailable("this CPU emulates bfloat16 products, which compiling does not change.")
    model, recipe = _stored(scratch, compiled, device)
    losses: Any = torch.compile(_losses) if compiled else _losses
    batch, draws = np.load(scratch / "batch.npz"), iter(recipe["draws"])
    inputs, targets = (torch.tensor(batch[name]).long() for name in ("inputs", "targets"))
    weights = torch.tensor(batch["weights"] / batch["weights"].sum())
    given, objective, loops = recipe["optimizer"], recipe["objective"], recipe["model"]["loops"]
    optimizer = adamw(model, given)

    def loss_of(inputs: Tensor, targets: Tensor, weights: Tensor, shortcut: list[float]) -> Tensor:
        if "beta" in objective:
            states = list(model.states(inputs, [1 / loops] * loops))
            by_loop = [losses(model, state, targets) for state in states]
            return (_gated(model, by_loop, states, objective["beta"]) * weights).sum()
        full = model(inputs, [1 / loops] * loops)
        each = losses(model, full, targets)
        if shortcut:
            short = model(inputs, shortcut)
            each = each + objective["shortcut_weight"] * losses(model, short, targets)
            each = each + objective["consistency_weight"] * (short - full.detach()).square().mean(
                -1
            )
        return (each * weights).sum()

    def step() -> list[float]:
        total, shortcut = torch.zeros((), device=device), next(draws)[1]
        parts = (x.to(device).chunk(micro_batches) for x in (inputs, targets, weights))
        for part in zip(*parts, strict=True):
            with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
                loss = loss_of(*part, shortcut)  # type: ignore[call-arg]
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), given["clip"])
        optimizer.step()
        optimizer.zero_grad()
        return [total.item(), norm.item()]

    return step


def generate(
    scratch: Path, prompts: list[list[int]], new: int, cached: bool, compiled: bool = False
) -> Job:
    """Without a cache it runs the whole text for each token, as LoopFormer's own code does."""
    model, recipe = _stored(scratch, compiled, "cpu")
    sizes, rows = recipe["model"], len(prompts)
    schedule, heads = [1 / sizes["loops"]] * sizes["loops"], sizes["heads"]
    slot = (2, rows, heads, len(prompts[0]) + new, sizes["width"] // heads)

    @torch.inference_mode()
    def job() -> list[list[int]]:
        tokens, start = torch.tensor(prompts), 0
        cache = [[torch.zeros(slot) for _ in model.blocks] for _ in schedule] if cached else None
        for _ in range(new):
            features = model(tokens[:, start:], schedule, cache, start)[:, -1:]
            start = tokens.shape[1] if cached else 0
            tokens = torch.cat([tokens, model.logits(features).argmax(-1)], dim=1)
        return tokens[:, -new:].tolist()

    return job


def generate_released(scratch: Path, source: str, prompts: list[list[int]], new: int) -> Job:
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokens = torch.tensor(prompts)
    model.generation_config.eos_token_id = None
    options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": new, "do_sample": False}
    return lambda: model.generate(tokens, **options)[:, -new:].tolist()


def score(scratch: Path, source: str, batch_size: int) -> Job:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(source, device="cpu", dtype="float32", batch_size=batch_size)
    pairs = json.loads((scratch / "requests.json").read_text())
    requests = [Instance("loglikelihood", {}, tuple(pair), n) for n, pair in enumerate(pairs)]
    return lambda: [value for value, _ in model.loglikelihood(requests, disable_tqdm=True)]


def multiply(scratch: Path, size: int, dtype: str, device: str = "cpu") -> Job:
    square = torch.ones(size, size, dtype=getattr(torch, dtype), device=device)

    def job() -> None:
        (square @ square)[0, 0].item()

    return job
