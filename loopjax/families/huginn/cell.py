"""Huginn (Geiping et al. 2025): the loop's input is injected again at every iteration."""

import fnmatch

import jax.numpy as jnp
from flax import nnx

from loopjax.layers.linear import Hidden, Linear
from loopjax.layers.parameters import Parameters
from loopjax.model.config import ModelConfig
from loopjax.model.mechanism import Holder, Injection, Weights


class Add(Injection):
    def __call__(self, cell: Holder, state: Hidden, source: Hidden) -> Hidden:
        return state + source


class Adapter(Injection):
    joins_with = ("adapter_bias", "state_std")

    def weights(self, config: ModelConfig, rngs: nnx.Rngs) -> Weights:
        width = config.width
        return {"adapter": Linear(config, 2 * width, width, rngs, bias=config.adapter_bias)}

    def make_neutral(self, every: Parameters, fresh: Parameters, has_looped: bool) -> None:
        for name in fnmatch.filter(fresh, "groups.[0-9]*.adapter.kernel"):
            eye = jnp.eye(fresh[name].shape[1])
            every[name] = jnp.concatenate([has_looped * eye, eye])

    def __call__(self, cell: Holder, state: Hidden, source: Hidden) -> Hidden:
        return cell.adapter(jnp.concatenate([state, source], axis=-1)).astype(jnp.float32)


INJECTIONS = {"add": Add(), "adapter": Adapter()}
