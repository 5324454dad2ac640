"""Prints a table of the published configs, each planned for a TPU slice.

It needs `loopjax[tpu]`, and makes no network request. `--lower-only` needs no libtpu: it stops
before the compiler, and leaves empty the columns that only the compiler can fill.
"""

import argparse
from typing import Any

import loopjax
from loopjax_experiments.speed.abstract import lower_for_tpu
from loopjax_experiments.speed.plan_table import TIME, cells, markdown, settings

SPLASH = {"model.attention": "splash"}
ROWS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("mealy:paper", "v5e-8", {}),
    ("mealy:paper", "v5e-8", SPLASH),
    ("maze:paper", "v5e-8", {}),
    ("halting:paper", "v5e-8", {}),
    ("halting:paper", "v5e-8", SPLASH),
    ("memory:paper", "v5p-16", {}),
    ("loopformer:paper", "v5e-16", {"train.micro_batches": 5}),
    ("loopformer:paper", "v5e-64", {}),
    ("loopformer:paper", "v5e-256", {}),
    ("loopformer:paper", "v5e-256", {"mesh.gather_once": False}),
    ("ouro:paper", "v5p-512", {}),
)
KEYS = (
    *("mesh", "fused_attention", "flops_per_step", "fits", "peak_bytes_per_chip"),
    *("weight_collectives_in_loop", "collective_bytes_per_step"),
    *TIME,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lower-only", action="store_true")
    plan = lower_for_tpu if parser.parse_args().lower_only else loopjax.plan

    for index, (config, topology, overrides) in enumerate(ROWS):
        try:
            found = plan(config, topology, overrides)
        except loopjax.UserError as error:
            parser.exit(1, f"{error}\n")
        names = {"Config": f"`{config}`", "Slice": topology, "Keys set": settings(overrides)}
        print(markdown([names | cells(found, KEYS)], heading=index == 0), end="", flush=True)


if __name__ == "__main__":
    main()
