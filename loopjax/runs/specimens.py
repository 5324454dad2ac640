"""Small models with a run's own code in them, and made-up batches to run them on."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from loopjax.config.run import Component
from loopjax.layers.parameters import count_parameters, skeleton_of
from loopjax.model.config import ModelConfig
from loopjax.model.network import Batch, Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.runs.behaviour import Unmeasurable, draws

# For each array of a batch: its `shape`, `dtype`, `least` and `most`, and whether it `is_whole`.
BatchForm = dict[str, dict[str, Any]]

ROWS, LENGTH, VOCABULARY = 2, 72, 320
# The sizes among a network's options are halved down to this.
SMALLEST = 16
# Of parameters times positions times iterations, which takes a CPU about a second.
MOST_WORK, MOST_PARAMETERS = 3e9, 4e6


class Specimen(NamedTuple):
    """Only numbers from specimens of one `size` can be compared."""

    size: str
    make: Callable[[nnx.Rngs], Network]
    inputs: BatchForm

    def skeleton(self) -> Network:
        """The network with shapes in place of arrays, unless it is too large to run."""
        skeleton, shape = skeleton_of(self.make), self.inputs["inputs"]["shape"]
        has_channels = self.inputs["inputs"]["dtype"] == "float32" and len(shape) > 2
        positions = math.prod(shape[:-1] if has_channels else shape)
        size = count_parameters(skeleton)
        if size > MOST_PARAMETERS or size * positions * deepest(skeleton) > MOST_WORK:
            raise Unmeasurable("it is too large")
        return skeleton

    def batch(self) -> dict[str, np.ndarray]:
        return {name: _made_up(name, **each) for name, each in self.inputs.items()}


def _made_up(
    name: str, shape: list[int], dtype: str, least: int, most: int, is_whole: bool
) -> np.ndarray:
    if not is_whole:
        return np.asarray(draws(name).uniform(least, most, shape), dtype)
    if name == "positions" and len(shape) == 2:
        return np.tile(np.arange(shape[1], dtype=dtype), (shape[0], 1))
    values = np.asarray(draws(name).randint(least, most + 1, shape, np.int64), dtype)
    if values.size > 8:  # The ends are the likeliest to have a meaning, as padding has.
        values.flat[1:3], values.flat[-4:-2] = least, most
    return np.sort(values) if name == "segments" else values


def deepest(network: Network) -> int:
    """A model is also run past its trained depth, where it can be."""
    is_limited = isinstance(network, LoopedTransformer) and network.config.depth_limit
    return network.loops if is_limited else max(2 * network.loops, 16)


def _array(
    shape: tuple[int, ...], dtype: str, least: int, most: int, is_whole: bool = True
) -> dict[str, Any]:
    return dict(shape=list(shape), dtype=dtype, least=least, most=most, is_whole=is_whole)


def inputs_like(batch: Batch) -> BatchForm:
    """Of a task's batch, cut to a few rows. It keeps none of the data."""
    inputs = {}
    for name, value in batch.items():
        x = np.asarray(value)
        shape = (ROWS, *x.shape[1:]) if x.ndim else ()
        dtype = {"b": "bool", "i": "int32", "u": "int32"}.get(x.dtype.kind, "float32")
        x = np.nan_to_num(x.astype(float), posinf=0, neginf=0)
        if (x == x.round()).all():
            inputs[name] = _array(shape, dtype, int(x.min()), int(x.max()))
        else:  # The range of real numbers would differ from one draw to the next.
            inputs[name] = _array(shape, dtype, -1 if x.min() < 0 else 0, 1, is_whole=False)
    return inputs


def specimens(model: ModelConfig | Component, inputs: BatchForm | None) -> Iterator[Specimen]:
    """In the order in which to try them: code may be too large, or hold sizes of its own.

    Without `inputs`, a transformer reads tokens.
    """
    if isinstance(model, Component):
        yield from _networks(model, inputs or {})
        return
    sharing = "none" if model.cache_budget else model.cache_sharing
    whole = dataclasses.replace(
        model, dtype="float32", attention="xla", remat="none", cache_sharing=sharing
    )
    outer = 1 if callable(model.block) else 0
    short: dict[str, Any] = {
        "vocab_size": min(model.vocab_size, VOCABULARY),
        "context": min(model.context, LENGTH),
        "prelude": min(model.prelude, outer),
        "groups": min(model.groups, 2),
        "blocks": min(model.blocks, 4 if model.groups == 1 else 2),
        "coda": min(model.coda, outer),
        "value_tables": bool(model.value_tables),
        "identifiers": min(model.identifiers, 4),
    }
    thin = short | {"heads": 4, "kv_heads": 2 if model.key_heads < model.heads else None}
    thin |= {"head_size": 8, "ffn_width": 64, "identifier_width": None}
    sizes = {
        "short": short,
        "narrow": thin | {"width": 32},
        "thin": thin | {"context": min(model.context, 8)},
        "whole": {},
    }
    for size, changes in sizes.items():
        small = whole.changed(**changes)
        fitting = _tokens(small) if inputs is None else _fitted(inputs, small)
        yield Specimen(size, functools.partial(LoopedTransformer, small), fitting)


def _tokens(model: ModelConfig) -> BatchForm:
    shape, outputs = (ROWS, model.context), model.outputs or (model.vocab_size,)
    inputs = {
        "inputs": _array(shape, "int32", 0, model.vocab_size - 1),
        "targets": _array((*shape, *outputs[:-1]), "int32", 0, outputs[-1] - 1),
        "weights": _array(shape, "float32", 0, 1),
    }
    if model.visibility == "causal":
        inputs["segments"] = _array(shape, "int32", 1, 2)
        inputs["positions"] = _array(shape, "int32", 0, model.context - 1)
    if model.visibility == "prefix":
        inputs["prefix"] = _array((ROWS,), "int32", 1, model.context)
    if model.identifiers:
        inputs["identifiers"] = _array((ROWS,), "int32", 0, model.identifiers - 1)
    return inputs


def _fitted(inputs: BatchForm, model: ModelConfig) -> BatchForm:
    """A task's arrays, within the context and the vocabulary of a smaller model."""
    length, fitted = inputs["inputs"]["shape"][1], {}
    for name, each in inputs.items():
        shape = [
            min(size, model.context) if axis == 1 and size == length else size
            for axis, size in enumerate(each["shape"])
        ]
        limit = model.context if name in ("positions", "prefix") else model.vocab_size
        fitted[name] = _below(each, limit) | {"shape": shape}
    return fitted


def _networks(model: Component, inputs: BatchForm) -> Iterator[Specimen]:
    """Its options are all that is known of its size, so the large whole numbers are halved."""
    options = dict(model.options)
    if "dtype" in options:
        options["dtype"] = "float32" if isinstance(options["dtype"], str) else jnp.float32
    of_inputs = {size for each in inputs.values() for size in each["shape"]}
    sizes = {
        name: int(value)
        for name, value in options.items()
        if isinstance(value, Integral) and int(value) > SMALLEST and value not in of_inputs
    }
    sizes.pop("loops", None)
    # Ids must stay within a vocabulary that is halved too.
    low_ids = {name: _below(each, SMALLEST) for name, each in inputs.items()}
    for halvings in range((max(sizes.values(), default=SMALLEST) // SMALLEST).bit_length()):
        halved = {name: max(value >> halvings, SMALLEST) for name, value in sizes.items()}
        small = dataclasses.replace(model, options=options | halved)
        yield Specimen(
            f"1/{2**halvings}",
            lambda rngs, small=small: small.make({}, rngs=rngs),  # type: ignore[misc]
            low_ids if halvings else inputs,
        )


def _below(array: Mapping[str, Any], limit: int) -> dict[str, Any]:
    if array["dtype"] != "int32" or not array["shape"]:
        return dict(array)
    return {**array, **{end: min(array[end], limit - 1) for end in ("least", "most")}}
