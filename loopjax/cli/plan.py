"""Say whether a job fits in TPU or GPU memory. It only compiles the job, so it needs no chips."""

import argparse
import json
from typing import Any

import loopjax
from loopjax.cli import accept_dtypes, accept_mesh, accept_overrides

OPTIONS = ("job", "memory", "batch_size", "length", "loops", "dtype", "param_dtype", "mesh")
EXCHANGES = {
    "step": "step: weights and gradients move once",
    "micro_batch": "micro_batch: weights move once, and gradients after each micro-batch",
    "iteration": "iteration: weights and gradients move in every loop (mesh.gather_once=False)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "config",
        metavar="CONFIG",
        help="a config such as loopformer:paper or FILE.py[:SIZE], or a model's folder",
    )
    add(
        "--topology",
        required=True,
        metavar="NAME",
        help="the chips and their number. TPUs are v4, v5e, v5p, v6e or tpu7x, as in v5e-256, or "
        "4xv5e-256 for four slices. GPUs are a100, h100, h200 or l4, as in h100-8 or h100-64",
    )
    add("--job", metavar="NAME", help="train (the default), generate or score")
    add(
        "--memory",
        type=float,
        metavar="GB",
        help="the memory of each device (default: that of the real chip)",
    )
    add("--json", action="store_true", help="print only the plan, as JSON")
    inference = parser.add_argument_group("for --job generate and --job score")
    add = inference.add_argument
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="sequences in a batch (default: what memory allows)",
    )
    add(
        "--length",
        type=int,
        metavar="N",
        help="tokens in a sequence, with its prompt (default: up to 4096)",
    )
    add("--loops", type=int, metavar="N", help="the number of loops (default: as trained)")
    accept_dtypes(inference)
    accept_mesh(inference, "a copy of the model on every device")
    accept_overrides(parser)


def run(args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in OPTIONS if getattr(args, name) is not None}
    found = loopjax.plan(args.config, args.topology, args.overrides, **given)
    print(json.dumps(found, indent=1, allow_nan=False) if args.json else _summary(found))


def _summary(found: dict[str, Any]) -> str:
    def gb(key: str) -> str:
        return "unknown" if found[key] is None else f"{found[key] / 1e9:.3g} GB"

    in_loop = found["weight_collectives_in_loop"]
    rows = {
        "Mesh": " x ".join(f"{axis} {size}" for axis, size in found["mesh"].items()),
        "Parameters": f"{found['parameters']:,}",
        "Peak memory a chip": gb("peak_bytes_per_chip"),
        "JAX allocates": f"{gb('allocatable_bytes_per_chip')} of {gb('memory_bytes_per_chip')}",
        "Fused attention": "yes" if found["fused_attention"] else "no",
        "Weight collectives in loops": "unknown" if in_loop is None else in_loop,
        "FLOPs a step": f"{found['flops_per_step']:.3g}",
        "Sent by a chip in a step": gb("collective_bytes_per_step"),
        **_time(found),
    }
    if "loops" in found:
        rows = {
            "Work": "{batch_size} rows of {length:,} tokens, at {loops} loops".format(**found),
            "Types": "{dtype} from {param_dtype} weights".format(**found),
        } | rows
    if "micro_batches" in found:
        rows |= {"Micro-batches": found["micro_batches"], "Remat": found["remat"] or "its own"}
        rows["Exchange"] = EXCHANGES[found["exchange"]]
    verdict = "fits" if found["fits"] else "does not fit"
    lines = [f"The job {verdict} on {found['topology']}."]
    lines += [f"  {name:<29}{value}" for name, value in rows.items()]
    if found["compiler_error"]:
        lines.append(f"The compiler said: {found['compiler_error']}")
    if found["advice"]:
        lines += ["What to change:", *(f"  - {change}" for change in found["advice"])]
    return "\n".join(lines)


def _time(found: dict[str, Any]) -> dict[str, str]:
    seconds, shares = found["modelled_step_seconds"], found["modelled_step_shares"]
    if seconds is None:
        cause = "was refused" if found["compiler_error"] else "has kernels that cannot be read"
        return {"Modelled time a step": f"none, since the program {cause}"}
    parts = (
        f"{kind} left out, at an unknown speed" if share is None else f"{kind} {share:.0%}"
        for kind, share in shares.items()
    )
    return {
        "Modelled time a step": f"{seconds:.3g} s (a model of its kernels, not a measurement)",
        "Shares of the modelled time": ", ".join(parts),
        "Other work is": "norms, activations, sums, copies and the optimizer",
    }
