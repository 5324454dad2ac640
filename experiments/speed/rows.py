"""Timings as rows of results, and rows as a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopjax_experiments.speed.sides import Timing

Row = dict[str, Any]


def fastest(timings: Mapping[str, Timing], family: str) -> Timing:
    """Of the sides named `family`, or `family: some variant`."""
    own = (timing for name, timing in timings.items() if name.partition(":")[0] == family)
    return min(own, key=lambda timing: timing.median)


def compared(work: str, ours: Timing, peer: Timing, **more: Any) -> Row:
    ratio, low, high = _ratios(ours.seconds, peer.seconds)
    return {
        "work": work,
        "peer": peer.name.partition(":")[0],
        "ratio": ratio,
        "ratio_low": low,
        "ratio_high": high,
        "memory_ratio": ours.peak_bytes / peer.peak_bytes,
        **more,
        "ours": vars(ours),
        "theirs": vars(peer),
    }


def with_rates(row: Row, flops: float, rate: float, timings: Mapping[str, Timing]) -> Row:
    """Adds each side's share of the matrix-product rate, and the timings of every variant."""
    ours, theirs = (flops / np.median(row[side]["seconds"]) / rate for side in ("ours", "theirs"))
    shares = {"share_of_product_rate": float(ours), "peer_share_of_product_rate": float(theirs)}
    every = [vars(timing) for timing in timings.values()]
    return row | shares | {"step_flops": flops, "product_rate": rate, "variants": every}


def table(rows: Sequence[Row]) -> str:
    """In Markdown. Each pair is loopjax's figure and then the peer's."""

    def line(row: Row) -> str:
        sides = row["ours"], row["theirs"]
        shares = [row.get(f"{side}share_of_product_rate") for side in ("", "peer_")]
        other = row["ours"]["other_version_seconds"]
        cells = [
            f"`{row['work']}`",
            f"`{row['theirs']['name']}`",
            _speed_up(*(side["seconds"] for side in sides)),
            _speed_up(row["ours"]["seconds"], other) if other else "",
            " / ".join(f"{np.median(side['seconds']):.2f}" for side in sides),
            " / ".join(f"{side['peak_bytes'] / 1e9:.2f}" for side in sides),
            " / ".join(f"{side['compile_seconds'][0]:.0f}" for side in sides),
            " / ".join(f"{share:.0%}" for share in shares if share),
        ]
        return f"| {' | '.join(cells)} |"

    head = (
        "| Work | Peer | Speed-up | Speed-up over the other version | Seconds | Peak GB "
        "| Seconds to compile | Share of the best FLOP rate |"
    )
    return "\n".join([head, "|---" * 8 + "|", *map(line, rows)])


def _ratios(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float, float]:
    """Of the medians, and the least and greatest of a turn. A side timed once stands for all."""
    each = np.resize(theirs, len(ours)) / ours
    return float(np.median(theirs) / np.median(ours)), float(each.min()), float(each.max())


def _speed_up(ours: Sequence[float], theirs: Sequence[float]) -> str:
    return "**{:.2f}** ({:.2f} to {:.2f})".format(*_ratios(ours, theirs))
