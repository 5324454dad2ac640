"""Lowers, for a TPU and for CUDA, each program that a call of loopjax would run on its weights."""

import contextlib
import importlib
import pkgutil
import re
import sys
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo
from jax.sharding import NamedSharding, PartitionSpec

import loopjax
from loopjax import backend
from loopjax.training import tuning

TARGETS = {"tpu": "tpu", "cuda": "gpu"}
# JAX keeps traces apart by this, so none made for another platform reaches other tests.
PRETENDED = jax.make_user_context(default_value=None)


class Program(NamedTuple):
    name: str
    target: str
    text: str

    @property
    def devices(self):
        return int(re.search(r"mhlo.num_partitions = (\d+)", self.text)[1])

    @property
    def is_fused(self):
        """On several devices, cuDNN's call is made when the program is partitioned."""
        return bool(re.search(r'"splash_|__cudnn\$fmha|CustomSPMDPartitioning', self.text))

    @property
    def rounded_matmuls(self):
        """Those of float32 that an accelerator would round to fewer bits."""
        lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", self.text)
        # Splash attention's gradient takes one sum for each row, of values that were bfloat16.
        lines = [x for x in lines if "[0, 1, 2] x [0, 1, 2], contracting_dims = [3]" not in x]
        return [x for x in lines if "f32>" in x.rpartition("->")[0] and "HIGHEST" not in x]


class Lowering:
    """Stands in for a jitted function. Given weights, it runs nothing, and returns ones."""

    def __init__(self, jitted, programs):
        self.jitted, self.programs, self.seen = jitted, programs, []

    def __getattr__(self, name):
        return getattr(self.jitted, name)

    def __call__(self, *arguments, **options):
        leaves = jax.tree.leaves_with_path(arguments)
        weights = [x for path, x in leaves if "kernel" in jax.tree_util.keystr(path)]
        if not weights or any(isinstance(x, jax.core.Tracer) for _, x in leaves):
            return self.jitted(*arguments, **options)
        for target, platform in TARGETS.items():
            with PRETENDED(platform):
                traced = self.jitted.trace(*arguments, **options)
                if not any(traced.jaxpr is jaxpr for jaxpr in self.seen):
                    self.seen.append(traced.jaxpr)
                    text = traced.lower(lowering_platforms=(target,)).as_text()
                    self.programs.append(Program(self.jitted.__name__, target, text))
        whole = NamedSharding(weights[0].sharding.mesh, PartitionSpec())

        def filled(path, x):
            value = "failed" not in jax.tree_util.keystr(path)
            return jax.device_put(np.full(x.shape, value, x.dtype), whole)

        return jax.tree.map_with_path(filled, traced.out_info)


def our_modules():
    for package in map(importlib.import_module, ("loopjax", "loopjax_experiments")):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not re.search(r"__main__|\.speed|\.harness|\.tfds", found.name):
                importlib.import_module(found.name)
    return [module for name, module in sys.modules.items() if name.startswith("loopjax")]


@pytest.fixture
def pretending(monkeypatch):
    """A context in which the model's code takes its devices for a `tpu` or a `gpu`."""
    real = backend.platform
    monkeypatch.setattr(backend, "platform", lambda: PRETENDED.value or real())
    monkeypatch.setattr(backend, "is_ampere_or_later", lambda: True)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    return PRETENDED


@pytest.fixture
def lowered(pretending, monkeypatch):
    """A context that gives the list of programs. It finds every jitted function by itself."""
    programs, jit = [], jax.jit
    for module in our_modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.stages.Wrapped) and module is not loopjax:
                monkeypatch.setattr(module, name, Lowering(value, programs))

    def lowering_jit(function, **options):
        jitted = jit(function, **options)
        is_ours = getattr(function, "__module__", None) and "loopjax" in function.__module__
        return Lowering(jitted, programs) if is_ours else jitted

    monkeypatch.setattr(jax, "jit", lowering_jit)
    monkeypatch.setattr(tuning, "search", lambda *given: (given[2][0], 0))  # It would compile.

    @contextlib.contextmanager
    def collecting():
        programs.clear()
        yield programs

    return collecting
