"""Answers of `loopjax.plan` as the rows of a Markdown table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Cells = dict[str, str]
TIME = ("modelled_step_seconds", "matmuls", "attention", "other", "collectives")


def _yes(value: bool) -> str:
    return "Yes" if value else "No"


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.3g} GB" if size >= 1e7 or not size else "Under 0.01 GB"


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "mesh": ("data x fsdp x tensor", lambda mesh: " x ".join(map(str, mesh.values()))),
    "batch_size": ("Rows", str),
    "remat": ("Remat", str),
    "micro_batches": ("Micro-batches", str),
    "exchange": ("Exchange", str),
    "fused_attention": ("Fused attention", _yes),
    "flops_per_step": ("FLOPs a step", "{:.2e}".format),
    "compiled_flops_per_step": ("FLOPs as compiled", "{:.2e}".format),
    "fits": ("Fits", _yes),
    "peak_bytes_per_chip": ("Peak memory per chip", _gigabytes),
    "weight_collectives_in_loop": ("Weight collectives in loops", str),
    "float32_matmuls_in_loop": ("float32 matmuls in loops", str),
    "cache_copies": ("Cache copies", str),
    "collective_bytes_per_step": ("Sent by a chip", _gigabytes),
    "modelled_step_seconds": ("Modelled step", _time),
    "matmuls": ("In matmuls", "{:.0%}".format),
    "attention": ("In attention", "{:.0%}".format),
    "other": ("In other work", "{:.0%}".format),
    "collectives": ("In collectives", "{:.0%}".format),
}


def settings(overrides: Mapping[str, Any]) -> str:
    return ", ".join(f"`{key}={value}`" for key, value in overrides.items())


def cells(found: Mapping[str, Any], keys: Sequence[str]) -> Cells:
    """A cell is empty where the answer has no figure."""
    figures = {**found, **(found.get("modelled_step_shares") or {})}
    columns = ((*COLUMNS[key], figures.get(key)) for key in keys)
    return {heading: "" if value is None else show(value) for heading, show, value in columns}


def markdown(rows: Sequence[Cells], heading: bool = True) -> str:
    head = f"| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|\n" if heading else ""
    return head + "".join(f"| {' | '.join(row.values())} |\n" for row in rows)
