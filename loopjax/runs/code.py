"""Knows a user's own code by what it computes, and tells when a saved model's code has changed.

A record has an entry for each config key that holds code. An entry has the code's `name`, and its
`measures` if it could be run. Those can be compared if they are of one `version`, `size` and
`inputs`. It lists the keys of any other code that it `ran_with`.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from loopjax.config.run import Component
from loopjax.errors import require
from loopjax.layers.parameters import Parameters, named_parameters, with_parameters
from loopjax.layers.scope import AUXILIARY_LOSS
from loopjax.model.config import ModelConfig
from loopjax.model.network import Network
from loopjax.model.output import CHANGE, OUTER_LOSSES
from loopjax.model.spec import RunSpec, Training
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.plan import Plan
from loopjax.runs import behaviour
from loopjax.runs.behaviour import Summary, summary
from loopjax.runs.specimens import ROWS, BatchForm, Specimen, deepest, specimens

log = logging.getLogger("loopjax")

CodeRecord = dict[str, Any]

# Shares of a run's steps, for code that follows `progress`. None is on a round threshold.
PROGRESS = (0.0317, 0.4129, 0.9531)


def is_code(saved: Any) -> bool:
    """Whether a value of a saved config stands for a class or function."""
    return isinstance(saved, dict) and "python" in saved


def parts_of(value: Any) -> dict[str, Any]:
    """The items of a section or of a list. Other values have none."""
    if isinstance(value, Component):
        return {"kind": value.kind, **value.options}
    if isinstance(value, ModelConfig):
        return {"cell": value.cell, "block": value.block}
    if isinstance(value, list | tuple):
        return {str(index): each for index, each in enumerate(value)}
    return {str(k): v for k, v in value.items()} if isinstance(value, Mapping | ConfigDict) else {}


def code_names(key: str, value: Any) -> dict[str, str]:
    """The name of each callable in a part of a config, saved or not, by its dotted key."""
    if is_code(value):
        return {key: value["python"]}
    if callable(value):
        return {key: getattr(value, "__qualname__", type(value).__qualname__)}
    names: dict[str, str] = {}
    for part, each in parts_of(value).items():
        names |= code_names(f"{key}.{part}", each)
    return names


def changed_code(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The keys in both records whose code differs. Where there are no numbers, its name decides."""
    return list(code_changes(saved, now))


def code_changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """For each of those keys, a clause that says how."""
    changes = {}
    for key in (key for key in saved if key in now):
        old, new = saved[key], now[key]
        alike = all(old.get(each) == new.get(each) for each in ("version", "size", "inputs"))
        if alike and "measures" in old and "measures" in new:
            if behaviour.differ(old["measures"], new["measures"]):
                changes[key] = f"the code in {key} now computes something else"
        elif old["name"] != new["name"]:
            changes[key] = (
                f"the code in {key} has another name ({new['name']}, and not {old['name']}), "
                "which is all that can be compared"
            )
    # An edited cell moves the numbers of an objective that nobody has touched.
    edited = (key for key in changes if changes.keys().isdisjoint(now[key].get("ran_with", ())))
    return {key: changes[key] for key in edited}


def entries(
    names: Mapping[str, str],
    attempts: Iterable[Any],
    probe: Callable[[Any], CodeRecord],
    ran_with: Iterable[str] = (),
) -> CodeRecord:
    """For code that runs as one: the same entry under each key, from the first attempt that works.

    `attempts` is lazy, as making them may run the user's code too.
    """
    if not names:
        return {}
    found, reasons = {}, []
    with behaviour.isolated():
        try:
            for attempt in attempts:
                try:
                    found = probe(attempt) | {"version": behaviour.VERSION}
                    break
                except Exception as error:  # Code that trains may fail in any way on other inputs.
                    reasons.append(error)
        except Exception as error:
            reasons.append(error)
    if not found:
        reason = str(reasons[0]).partition("\n")[0]
        log.info("Only the name of the code in %s can be compared: %s", " and ".join(names), reason)
    found["ran_with"] = list(ran_with)
    return {key: {"name": name, **found} for key, name in names.items()}


def model_record(model: ModelConfig | Component, inputs: BatchForm | None = None) -> CodeRecord:
    """Of a cell and a block, or of a network and the `inputs` that it reads."""
    names = code_names("model", model)
    if isinstance(model, Component):
        record = entries(names, specimens(model, inputs), _probe_model)
        return {key: entry | {"inputs": inputs} for key, entry in record.items()}
    block = {key: name for key, name in names.items() if key == "model.block"}
    cell = {key: name for key, name in names.items() if key == "model.cell"}
    of_block = entries(block, _around_block(model), _probe_model)
    return entries(cell, specimens(model, None), _probe_model, block) | of_block


def model_code_changes(
    saved: Mapping[str, Any], section: Mapping[str, Any], model: ModelConfig | Component
) -> dict[str, str]:
    """Of a model that is being loaded. Its saved `section` has the names, if `saved` is empty."""
    names = code_names("model", section)
    old = {key: saved.get(key, {"name": name}) for key, name in names.items()}
    if not any("measures" in entry for entry in old.values()):
        now = {key: {"name": name} for key, name in code_names("model", model).items()}
        return code_changes(old, now)
    return code_changes(old, model_record(model, saved.get("model.kind", {}).get("inputs")))


def require_same_code(changes: Mapping[str, str], owner: object) -> None:
    require(
        not changes,
        f"{owner} was saved with other code: {'; '.join(changes.values())}. Give the code that "
        "trained it. To use its weights with the new code, train a new run with "
        f"init.source={owner}.",
    )


def _around_block(model: ModelConfig) -> Iterable[Specimen]:
    """In a plain loop if it runs there, so that an edited cell does not count against it."""
    if callable(model.cell):
        options = model.plain_settings["options"]
        plain = model.changed(cell=None, options=options, state_std=0.0)
        yield from (each._replace(size=f"{each.size}, plain") for each in specimens(plain, None))
    yield from specimens(model, None)


def _probe_model(specimen: Specimen) -> CodeRecord:
    """A pass as in training with its gradient, and a call at several depths."""
    skeleton, batch = specimen.skeleton(), specimen.batch()
    shapes, loops, most = named_parameters(skeleton), skeleton.loops, deepest(skeleton)
    keys = jax.random.split(behaviour.fixed_key("rows"), ROWS)

    def called(weights: Parameters, batch: Any, depth: Any) -> dict[str, Summary]:
        return _results(with_parameters(skeleton, weights), batch, RunSpec(Plan.fixed(depth, most)))

    def trained(weights: Parameters, batch: Any, progress: Any) -> dict[str, Summary]:
        spec = RunSpec(Plan.fixed(loops), keys=keys, training=Training(progress))
        return _results(with_parameters(skeleton, weights), {"keys": keys, **batch}, spec)

    depths = sorted({loops, most, *(2**power for power in range(most.bit_length()))})
    by_depth = {f"at depth {depth}": (batch, np.int32(depth)) for depth in depths}
    by_progress = {f"at progress {share}": (batch, np.float32(share)) for share in PROGRESS}
    measures = behaviour.measure(trained, shapes, by_progress, gradient=True)
    with contextlib.suppress(Exception):  # Some code runs at its trained depth alone.
        measures |= behaviour.measure(called, shapes, by_depth)
    return {"size": specimen.size, "measures": measures}


def _results(model: Network, batch: Any, spec: RunSpec) -> dict[str, Summary]:
    """Not the state, whose layout is the code's own affair, nor values that are only logged."""
    output = model.with_logits(model.forward(batch, spec), batch)
    results: dict[str, Any] = {"logits": output.logits}
    if isinstance(model, LoopedTransformer):
        results["read"] = model.groups[-1].read(output.state)
        results |= {"gate": output.gate_logits, "loss": output.side.get(AUXILIARY_LOSS)}
        for name, (total, _) in output.side_terms(jnp.ones(())).items():
            if name.startswith(CHANGE) or name in OUTER_LOSSES:
                results[name] = total
    elif type(model).losses is not Network.losses:
        results["losses"] = model.losses(output.state, batch)
    return {name: summary(value) for name, value in results.items()}
