"""Looped transformers in JAX. The names listed here are the whole public interface."""

import logging
import sys

from etils import epy

from loopjax.terminal import printable

# Each import is carried out on first use: JAX, Flax and Orbax take seconds to import, and
# `loopjax --help` needs none of them. `NAME as NAME` tells type checkers that a name is public.
with epy.lazy_api_imports(globals()):
    # isort: off
    from loopjax.analysis.answers import (
        answers_by_loop as answers_by_loop,
        arrival_loops as arrival_loops,
        frontier_loops as frontier_loops,
    )
    from loopjax.analysis.checks.command import check as check
    from loopjax.analysis.diagnosis.command import diagnose as diagnose
    from loopjax.analysis.geometry import (
        anisotropy as anisotropy,
        cka as cka,
        curvature as curvature,
        entropy as entropy,
    )
    from loopjax.analysis.readout_comparison import compare_readouts as compare_readouts
    from loopjax.analysis.trajectory import Trajectory as Trajectory, record as record
    from loopjax.api import branch as branch, train as train
    from loopjax.config.names import default_config as default_config, load_config as load_config
    from loopjax.data.prepare import prepare as prepare
    from loopjax.errors import UserError as UserError
    from loopjax.evaluation.evaluate import evaluate as evaluate
    from loopjax.evaluation.solve import solve as solve
    from loopjax.generation.engine import Engine as Engine
    from loopjax.generation.generate import generate as generate
    from loopjax.halting.gates import (
        exit_distribution as exit_distribution,
        exit_loops as exit_loops,
    )
    from loopjax.layers.attention import Attention as Attention
    from loopjax.layers.block import Block as Block
    from loopjax.layers.context import Context as Context
    from loopjax.layers.experts import Experts as Experts
    from loopjax.layers.feed_forward import FeedForward as FeedForward
    from loopjax.layers.parameters import Buffer as Buffer
    from loopjax.model.cell import Cell as Cell
    from loopjax.model.config import ModelConfig as ModelConfig
    from loopjax.model.iteration import Iteration as Iteration
    from loopjax.model.network import Network as Network
    from loopjax.model.transformer import LoopedTransformer as LoopedTransformer
    from loopjax.parallel.cluster import join_hosts as join_hosts
    from loopjax.parallel.mesh import make_mesh as make_mesh
    from loopjax.planning.catalogue import describe as describe, shipped as shipped
    from loopjax.planning.command import plan as plan
    from loopjax.pretrained.convert import convert as convert
    from loopjax.pretrained.export import export as export
    from loopjax.pretrained.loading import load as load
    from loopjax.recurrence.edits import Freeze as Freeze, Reset as Reset, Swap as Swap
    from loopjax.recurrence.loop import loop as loop
    from loopjax.recurrence.observers import Capture as Capture, Fold as Fold, Trace as Trace
    from loopjax.recurrence.plan import Plan as Plan
    from loopjax.report.page import Page as Page
    from loopjax.report.results import Results as Results
    from loopjax.report.runs import report_runs as report_runs
    from loopjax.runs.metrics import read_metrics as read_metrics
    from loopjax.serving.server import serve as serve
    from loopjax.studies.baselines import (
        same_flops as same_flops,
        same_parameters as same_parameters,
    )
    from loopjax.studies.definition import Run as Run, Study as Study
    from loopjax.studies.runner import study as study
    from loopjax.tasks.task import Task as Task

__all__ = sorted(set(dir(sys.modules[__name__])) - set(globals()))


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
