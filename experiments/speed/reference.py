"""Computes each tensor that a reference checkpoint's authors' code gave for it."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Int
from safetensors.numpy import load_file

import loopjax
from loopjax.config.run import parse_config
from loopjax.families.loopformer.checkpoint import LoopFormer
from loopjax.families.loopformer.objective import Shortcut, draw_shortcut
from loopjax.families.trm.checkpoint import TRM
from loopjax.layers.parameters import named_parameters
from loopjax.model.spec import RunSpec, objective_batch
from loopjax.training.objectives import make_objective

Model: TypeAlias = "loopjax.LoopedTransformer"
Ids = Int[np.ndarray, "batch length"]
Tensors = dict[str, Any]


def _at_depths(
    model: Model, ids: Ids, depths: Sequence[int], suffix: str = "", **options: Any
) -> Tensors:
    plans = {n: loopjax.Plan.fixed(n, max(depths)) for n in depths}
    return {f"logits_loops_{n}{suffix}": model(ids, plan=plans[n], **options).logits for n in plans}


def _ouro(model: Model, ids: Ids, exit_threshold: np.ndarray) -> Tensors:
    found = _at_depths(model, ids, (1, 2, 3, 4, 6))
    gates: Any = model(ids, plan=loopjax.Plan.fixed(4, 6)).gate_logits
    distribution = loopjax.exit_distribution(gates[0])
    steps = np.asarray(loopjax.exit_loops(distribution, exit_threshold)) - 1
    by_depth = [found[f"logits_loops_{n}"] for n in (1, 2, 3, 4)]
    return found | {
        "gate_logits": gates[0],
        "exit_distribution": distribution,
        "exit_steps": steps,
        "logits_exit": np.choose(steps[..., None], by_depth),
    }


def _from_state(model: Model, ids: Ids, initial_state: np.ndarray) -> Tensors:
    return _at_depths(model, ids, (1, 3, 6), "_from_state", state=initial_state)


def _hrm_text(model: Model, ids: Ids, token_type_ids: Ids) -> Tensors:
    prefixes = {"causal": np.zeros(len(ids), int), "prefix": token_type_ids.sum(1)}
    return {f"logits_{name}": model(ids, prefix=n).logits for name, n in prefixes.items()}


def _routed(model: Model, ids: Ids) -> Tensors:
    output = model(ids, causal_routing=False)
    terms = output.side_terms(np.ones(ids.shape))  # type: ignore[arg-type]
    losses = (name.removesuffix("_loss") for name in output.side if name.endswith("_loss"))
    return {
        "logits": output.logits,
        "active": output.side["active"][0],
        "router_logits": output.side["router_logit"][0],
        **{f"loss_{name}": np.divide(*terms[f"cell/{name}_loss"]) for name in losses},
    }


def _huginn(model: Model, ids: Ids, initial_state: np.ndarray) -> Tensors:
    depths = (1, 2, 4, 8)
    from_state = _at_depths(model, ids, depths, "_from_state", state=initial_state)
    return _at_depths(model, ids, depths) | from_state


def _adaptive_memory(model: Model, ids: Ids) -> Tensors:
    output: Any = model(ids)
    distribution = np.asarray(loopjax.exit_distribution(output.gate_logits))
    return _at_depths(model, ids, (1, 2, 3, 4)) | {
        "logits": output.logits,
        "halt_probs": jax.nn.sigmoid(output.gate_logits),
        "expected_steps": distribution @ np.arange(1, 5),
    }


def _loopformer(model: Model, ids: Ids, schedule: Any, targets: Ids) -> Tensors:
    """Through the configured objective, with a key for which it draws the stored schedule."""
    objective = make_objective(parse_config(loopjax.load_config("loopformer:paper")).objective)
    assert isinstance(objective, Shortcut)
    keys = jax.random.split(jax.random.key(0), 2000)
    drawn = jax.vmap(lambda key: draw_shortcut(key, 8, 8, objective.sampler).step_size)(keys)
    key = keys[np.flatnonzero((np.asarray(drawn)[:, :3] == schedule).all(1))[0]]
    batch = {"inputs": ids, "targets": targets, "weights": np.ones(ids.shape, np.float32)}

    def loss(model: Model) -> tuple[jax.Array, Tensors]:
        terms = objective(model, batch | {"plan": loopjax.Plan.fixed(8)}, key)
        means = {name: total / weight for name, (total, weight) in terms.items() if "loss" in name}
        means["loss_total"] = means.pop("loss")
        return means["loss_total"], means

    gradient, losses = jax.jit(jax.grad(loss, has_aux=True))(model)
    gradient = named_parameters(gradient)
    stored = {t.key: t for t in LoopFormer().layout(model.config, gradient)}
    names = (
        "gpt.transformer.wte.weight",
        "gpt.transformer.h.blocks.0.attn.c_attn.weight",
        "gpt.dt_embedder.mlp.0.weight",
    )
    return {
        **_at_depths(model, ids, (1, 2, 3, 4, 8, 12)),
        "logits_schedule": model(ids, plan=loopjax.Plan.from_schedule(schedule, 12)).logits,
        **losses,
        **{f"grad.{name}": stored[name].join(gradient) for name in names},
    }


def _segments(model: Model, ids: Ids, identifiers: np.ndarray) -> Tensors:
    found: Tensors = {}
    for n in (1, 2, 3):
        output = model(ids, plan=loopjax.Plan.fixed(n, 3), identifiers=identifiers)
        head = [output.side[f"{name}_logit"][0, :, 0, n - 1] for name in ("halt", "continue")]
        found |= {
            f"logits_segment_{n}": output.logits,
            f"halt_logits_segment_{n}": np.stack(head, 1),
        }
    return found


def _trm(model: Model, ids: Ids, identifiers: np.ndarray, labels: Ids) -> Tensors:
    """The first step of the configured objective."""
    objective: Any = make_objective(parse_config(loopjax.load_config("trm:paper")).objective)
    key, scored = jax.random.key(0), labels >= 0
    data = {"inputs": ids, "identifiers": identifiers, "targets": labels * scored}
    data |= {"weights": scored.astype(np.float32)}
    batch = objective_batch(
        data, RunSpec(loopjax.Plan.fixed(1), keys=jax.random.split(key, len(ids)))
    )

    def loss(model: Model) -> tuple[jax.Array, Tensors]:
        terms, rows = objective(model, batch, key, objective.initial_carry(model, batch))
        found = {name: terms[name][0] for name in ("loss_cells", "loss_halt")}
        found |= {"y_segment_1": rows.state.answer, "z_segment_1": rows.state.latent}
        return terms["loss"][0], found | {"loss_total": terms["loss"][0]}

    gradient, found = jax.jit(jax.grad(loss, has_aux=True))(model)
    gradient = named_parameters(gradient)
    wanted = r".*(embedding_weight|q_head.weight|\.0\.(self_attn.qkv_proj|mlp_t.down_proj).weight)"
    stored = (t for t in TRM().layout(model.config, gradient) if re.match(wanted, t.key))
    found |= {f"grad.{tensor.key}": tensor.join(gradient) for tensor in stored}
    return found | _segments(model, ids, identifiers)


# Each checkpoint's function, and the stored tensors that are its inputs besides the ids.
OUTPUTS: dict[str, tuple[Callable[..., Tensors], tuple[str, ...]]] = {
    "ouro": (_ouro, ("exit_threshold",)),
    "huginn": (_huginn, ("initial_state",)),
    "adaptive_memory": (_adaptive_memory, ()),
    "loopformer": (_loopformer, ("schedule", "targets")),
    **dict.fromkeys(("trm", "trm_mlp"), (_trm, ("puzzle_identifiers", "labels"))),
    "hrm": (_segments, ("puzzle_identifiers",)),
    **dict.fromkeys(("parcae", "retrofit_llama"), (_from_state, ("initial_state",))),
    "hrm_text": (_hrm_text, ("token_type_ids",)),
    **dict.fromkeys(("mor_expert", "mor_token"), (_routed, ())),
}


def reference_outputs(folder: Path, dtype: str = "float32") -> tuple[Tensors, Tensors]:
    """Ours, and the authors'."""
    (outputs, inputs), expected = OUTPUTS[folder.name], load_file(folder / "expected.safetensors")
    given = [expected.pop(key) for key in ("input_ids", *inputs)]
    return outputs(loopjax.load(folder, dtype=dtype), *given), expected
