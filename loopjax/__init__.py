"""Looped transformers in JAX. The names listed here are the whole public interface."""

import importlib
import logging
import sys
from typing import Any

from loopjax.terminal import printable

# Imported on first use: JAX, Flax and Orbax take seconds, and `loopjax --help` needs none of them.
_EXPORTS = {
    "analysis.answers": ("answers_by_loop", "arrival_loops", "frontier_loops"),
    "analysis.geometry": ("anisotropy", "cka", "curvature", "entropy"),
    "analysis.trajectory": ("Trajectory", "record"),
    "api": ("train",),
    "config.names": ("default_config", "load_config"),
    "data.prepare": ("prepare",),
    "tasks.task": ("Task",),
    "analysis.diagnosis.command": ("diagnose",),
    "errors": ("UserError",),
    "evaluation.evaluate": ("evaluate",),
    "generation.generate": ("generate",),
    "model.attention": ("Attention",),
    "model.block": ("Block",),
    "model.config": ("ModelConfig",),
    "recurrence.edits": ("Freeze", "Reset", "Swap"),
    "halting.gates": ("exit_distribution", "exit_loops"),
    "recurrence.loop": ("loop",),
    "model.network": ("Network",),
    "recurrence.observers": ("Capture", "Fold", "Trace"),
    "recurrence.plan": ("Plan",),
    "model.transformer": ("LoopedTransformer",),
    "parallel.cluster": ("join_hosts",),
    "parallel.mesh": ("make_mesh",),
    "planning.command": ("plan",),
    "pretrained.export": ("export",),
    "pretrained.loading": ("load",),
    "report.page": ("Page",),
    "report.results": ("Results",),
    "studies.definition": ("Run", "Study"),
    "analysis.readout_comparison": ("compare_readouts",),
    "studies.runner": ("study",),
    "studies.baselines": ("same_flops", "same_parameters"),
    "runs.metrics": ("read_metrics",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loopjax' has no attribute '{name}'")
    return getattr(importlib.import_module(f"loopjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


class _StandardError(logging.StreamHandler):
    """Follows `sys.stderr`, which notebooks and test runners replace."""

    stream = property(lambda self: sys.stderr, lambda self, stream: None)  # type: ignore[assignment]


class _Printable(logging.Formatter):
    """Messages quote the names of users' files, and what is in them."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


# Progress shows without any logging set-up. Raise this logger's level to silence it.
_log = logging.getLogger("loopjax")
_handler = _StandardError()
_handler.setFormatter(_Printable())
_log.addHandler(_handler)
_log.setLevel(logging.INFO)
_log.propagate = False
