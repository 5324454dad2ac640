"""Prints the H100 tables of docs/results/planning.md, and fails if any answer is wrong.

It needs JAX's CUDA plugin, and no GPU or network.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import loopjax
from loopjax.families.huginn.checkpoint import Huginn
from loopjax_experiments.speed.plan_table import print_row

# Each answer must be so, unless its row expects otherwise. Those rows show that a check can fail.
SOUND = {
    "fits": True,
    "fused_attention": True,
    "weight_collectives_in_loop": False,
    "float32_matmuls_in_loop": False,
    "cache_copies": False,
}
TRAINING_KEYS = (
    *("mesh", "remat", "micro_batches", "fits", "peak_bytes_per_chip", "fused_attention"),
    *("weight_collectives_in_loop", "float32_matmuls_in_loop"),
    *("flops_per_step", "compiled_flops_per_step", "collective_bytes_per_step"),
)
INFERENCE_KEYS = (
    *("batch_size", "param_dtype", "memory_bytes_per_chip", "fits", "peak_bytes_per_chip"),
    "cache_copies",
)
POSITIONS = 2048
LORA = {"model.lora_rank": 16, "optimizer.only": "*.lora_*"}
# The config.json of the release, as far as it decides the work.
HUGINN = {
    "model_type": "huginn_raven",
    **{option: values[0] for option, values in Huginn.options.items()},
    "vocab_size": 65536,
    "block_size": 4096,
    "n_embd": 5280,
    "n_heads": 55,
    "intermediate_size": 17920,
    "n_layers_in_prelude": 2,
    "n_layers_in_recurrent_block": 4,
    "n_layers_in_coda": 2,
    "mean_recurrence": 32,
    "rope_base": 50000,
    "norm_eps": 1e-6,
    "qk_bias": True,
    "bias": False,
    "tie_embeddings": True,
}


class Case(NamedTuple):
    config: str
    topology: str
    overrides: Mapping[str, Any] = {}
    options: Mapping[str, Any] = {}
    expected: Mapping[str, bool] = {}


def _inference(model: str, job: str, memory: int, rows: int | None, **expected: bool) -> Case:
    options = {"job": job, "memory": memory, "batch_size": rows, "length": POSITIONS}
    return Case(model, "h100-1", {}, options | {"param_dtype": "bfloat16"}, expected)


TRAINING = (
    Case("mealy:paper", "h100-8"),
    Case("maze:paper", "h100-8", expected={"fused_attention": False}),
    Case("halting:paper", "h100-8"),
    Case(
        "halting:paper",
        "h100-8",
        {"model.dtype": "float32"},
        expected={"fused_attention": False, "float32_matmuls_in_loop": True},
    ),
    Case("memory:paper", "h100-8"),
    Case("reuse:paper", "h100-8"),
    Case("loopformer:paper", "h100-8"),
    # Nothing is repeated here, so its FLOPs are the model's own.
    Case("loopformer:paper", "h100-8", {"model.remat": "none", "train.micro_batches": 15}),
    Case("loopformer:paper", "h100-64"),
    Case("loopformer:paper", "h100-256"),
    Case(
        "loopformer:paper",
        "h100-8",
        {"mesh.gather_once": False},
        expected={"weight_collectives_in_loop": True},
    ),
    Case("ouro:paper", "h100-256"),
    Case(
        "ouro:paper",
        "h100-1",
        LORA | {"train.batch_size": 4, "train.length": POSITIONS},
        {"memory": 16},
    ),
)
INFERENCE = (
    _inference("ouro:paper", "generate", 16, 4),
    _inference("ouro:paper", "score", 16, 4),
    _inference("huginn", "generate", 80, 8),
    _inference("huginn", "score", 80, 8),
    _inference("huginn", "generate", 80, 16, fits=False),
    _inference("huginn", "generate", 24, None),
    _inference("huginn", "score", 16, None),
)


def faults(case: Case, found: Mapping[str, Any]) -> Iterator[str]:
    for key, wanted in {**SOUND, **case.expected}.items():
        unread = key == "cache_copies" and found["job"] != "generate"
        if not unread and (found[key] is None or bool(found[key]) != wanted):
            yield f"{case.config}, {found['job']} on {case.topology}: {key} is {found[key]}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as ouro:paper or huginn")
    only, wrong = parser.parse_args().only, list[str]()
    if unknown := set(only or ()) - {case.config for case in TRAINING + INFERENCE}:
        parser.error(f"no row has {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as huginn:
        Path(huginn, "config.json").write_text(json.dumps(HUGINN))
        for cases, keys in ((TRAINING, TRAINING_KEYS), (INFERENCE, INFERENCE_KEYS)):
            for index, case in enumerate(c for c in cases if not only or c.config in only):
                source = huginn if case.config == "huginn" else case.config
                try:
                    found = loopjax.plan(source, case.topology, case.overrides, **case.options)
                except loopjax.UserError as error:
                    parser.exit(1, f"{error}\n")
                if cases is INFERENCE:
                    names, overrides = {"Model": f"`{case.config}`", "Job": found["job"]}, None
                else:
                    names = {"Config": f"`{case.config}`", "H100s": str(found["chips"])}
                    overrides = case.overrides
                print_row(names, overrides, found, keys, index == 0)
                wrong += faults(case, found)
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    main()
