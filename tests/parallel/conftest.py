"""Lowers, for a TPU and for CUDA, each program that a call of loopjax would run on its weights."""

import contextlib
import importlib
import pkgutil
import re
import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import loopjax
from loopjax.training import tuning


class Lowering:
    """Stands in for a jitted function. Given weights, it runs nothing, and returns ones."""

    def __init__(self, jitted, programs, lower):
        self.jitted, self.programs, self.lower, self.seen = jitted, programs, lower, []

    def __getattr__(self, name):
        return getattr(self.jitted, name)

    def __call__(self, *arguments, **options):
        leaves = jax.tree.leaves_with_path(arguments)
        weights = [x for path, x in leaves if "kernel" in jax.tree_util.keystr(path)]
        if not weights or any(isinstance(x, jax.core.Tracer) for _, x in leaves):
            return self.jitted(*arguments, **options)
        for program in self.lower(self.jitted, *arguments, **options):
            if not any(program.traced.jaxpr is jaxpr for jaxpr in self.seen):
                self.seen.append(program.traced.jaxpr)
                assert program.text  # Lowered now, under the caller's mesh.
                self.programs.append(program)
        whole = NamedSharding(weights[0].sharding.mesh, PartitionSpec())

        def filled(path, x):
            value = not re.search("failed|skips", jax.tree_util.keystr(path))
            return jax.device_put(np.full(x.shape, value, x.dtype), whole)

        return jax.tree.map_with_path(filled, program.traced.out_info)


def our_modules():
    for package in map(importlib.import_module, ("loopjax", "loopjax_experiments")):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not re.search(
                r"__main__|\.speed|\.harness|\.tfds|\.modeling_|\.serving", found.name
            ):
                importlib.import_module(found.name)
    return [module for name, module in sys.modules.items() if name.startswith("loopjax")]


@pytest.fixture
def lowered(lower, monkeypatch):
    """A context that gives the list of programs. It finds every jitted function by itself."""
    programs, jit = [], jax.jit
    for module in our_modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.stages.Wrapped) and module is not loopjax:
                monkeypatch.setattr(module, name, Lowering(value, programs, lower))

    def lowering_jit(function, **options):
        jitted = jit(function, **options)
        is_ours = getattr(function, "__module__", None) and "loopjax" in function.__module__
        return Lowering(jitted, programs, lower) if is_ours else jitted

    monkeypatch.setattr(jax, "jit", lowering_jit)
    monkeypatch.setattr(tuning, "search", lambda *given: (given[2][0], 0))  # It would compile.

    @contextlib.contextmanager
    def collecting():
        programs.clear()
        yield programs

    return collecting
