"""Benchmark files as requests for a model to score, and scores as metrics. Runs no model."""

from loopjax.evaluation.benchmarks.items import Benchmark, Item, Request
from loopjax.evaluation.benchmarks.metrics import measure
from loopjax.evaluation.benchmarks.reading import FORMATS, TASKS, read_benchmark

__all__ = ["FORMATS", "TASKS", "Benchmark", "Item", "Request", "measure", "read_benchmark"]
