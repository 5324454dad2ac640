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


def compared(work: str, ours: Timing, peer: Timing, target: float, **more: Any) -> Row:
    """The spread is that of the ratio in each turn. A peer timed once stands for all its turns."""
    ratios = np.resize(peer.seconds, len(ours.seconds)) / ours.seconds
    return {
        "work": work,
        "peer": peer.name.partition(":")[0],
        "ratio": peer.median / ours.median,
        "ratio_low": float(ratios.min()),
        "ratio_high": float(ratios.max()),
        "target": target,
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
        cells = [
            f"`{row['work']}`",
            f"`{row['theirs']['name']}`",
            "**{ratio:.2f}** ({ratio_low:.2f} to {ratio_high:.2f})".format(**row),
            " / ".join(f"{np.median(side['seconds']):.2f}" for side in sides),
            " / ".join(f"{side['peak_bytes'] / 1e9:.2f}" for side in sides),
            " / ".join(f"{side['compile_seconds'][0]:.0f}" for side in sides),
            " / ".join(f"{share:.0%}" for share in shares if share),
        ]
        return f"| {' | '.join(cells)} |"

    head = "| Work | Peer | Speed-up | Seconds | Peak GB | Compiling, s | Of product rate |"
    return "\n".join([head, "|---" * 7 + "|", *map(line, rows)])
