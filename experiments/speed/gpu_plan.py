"""Plans the rows of the H100 tables in the manual, and fails if an answer is wrong.

It needs JAX's CUDA plugin, and no GPU, data or network. It prints each row when it is ready.
"""

import argparse
import importlib.metadata
import json
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import loopjax
from loopjax.families.huginn.checkpoint import Huginn
from loopjax_experiments.speed import made_up_arc
from loopjax_experiments.speed.plan_table import TIME, Cells, cells, markdown, settings

KEPT, PAGE = Path("experiments/results/h100.json"), Path("docs/results/planning.md")
DETAILS = Path("docs/developers/performance.md")
# A comment that names one of the `TABLES`, and then that table.
PLACE = re.compile(r"(^<!-- gpu_plan (\w+) -->\n)(?:\|.*\n)*", re.MULTILINE)
# Each answer must be so, unless its row expects otherwise.
SOUND = {
    "fits": True,
    "fused_attention": True,
    "weight_collectives_in_loop": False,
    "float32_matmuls_in_loop": False,
    "cache_copies": False,
}
MEMORY = ("fits", "peak_bytes_per_chip")
TABLES = {
    "training": (*MEMORY, TIME[0]),
    "steps": ("mesh", "remat", "micro_batches", "exchange", *TIME[1:]),
    "programs": (
        *("fused_attention", "weight_collectives_in_loop", "float32_matmuls_in_loop"),
        *("flops_per_step", "compiled_flops_per_step", "collective_bytes_per_step"),
    ),
    "inference": ("batch_size", *MEMORY, TIME[0]),
    "inference_steps": ("cache_copies", *TIME[1:-1]),
}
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

    @property
    def question(self) -> list[Any]:
        return [self.config, self.topology, dict(self.overrides), dict(self.options)]


def _inference(model: str, job: str, memory: int, rows: int | None, **expected: bool) -> Case:
    options = {"job": job, "memory": memory, "batch_size": rows, "length": POSITIONS}
    return Case(model, "h100-1", {}, options | {"param_dtype": "bfloat16"}, expected)


NOT_FUSED, MOVES_WEIGHTS = {"fused_attention": False}, {"weight_collectives_in_loop": True}
FLOAT32_ROUTERS = {"float32_matmuls_in_loop": True}
CASES = {
    "mealy": Case("mealy:paper", "h100-8"),
    "maze": Case("maze:paper", "h100-8", expected=NOT_FUSED | MOVES_WEIGHTS),
    "halting": Case("halting:paper", "h100-8"),
    # It shows that two of the checks can fail.
    "halting_float32": Case(
        "halting:paper",
        "h100-8",
        {"model.dtype": "float32"},
        expected=NOT_FUSED | {"float32_matmuls_in_loop": True},
    ),
    "trm": Case("trm:paper", "h100-1", expected=NOT_FUSED),
    "trm_arc": Case("trm:paper_arc", "h100-8"),
    "hrm": Case("hrm:paper", "h100-1"),
    "memory": Case("memory:paper", "h100-8"),
    "reuse": Case("reuse:paper", "h100-8"),
    "scaling": Case("scaling:paper", "h100-8"),
    "parcae": Case("parcae:paper", "h100-8"),
    "loom": Case("loom:paper", "h100-8", expected=FLOAT32_ROUTERS),
    "loom_expert_axis": Case("loom:paper", "h100-8", {"mesh.expert": 2}, expected=FLOAT32_ROUTERS),
    "loopformer": Case("loopformer:paper", "h100-8"),
    "loopformer_256": Case("loopformer:paper", "h100-256"),
    "mor": Case("mor:paper", "h100-64"),
    "hrm_text": Case("hrm_text:paper", "h100-8"),
    "nanbeige": Case("nanbeige:paper", "h100-256"),
    "ouro": Case("ouro:paper", "h100-256"),
    "ouro_16gb": Case("ouro:paper", "h100-64", {}, {"memory": 16}, MOVES_WEIGHTS),
    "ouro_lora": Case(
        "ouro:paper",
        "h100-1",
        LORA | {"train.batch_size": 4, "train.length": POSITIONS},
        {"memory": 16},
    ),
    "ouro_generate": _inference("ouro:paper", "generate", 16, 4),
    "ouro_score": _inference("ouro:paper", "score", 16, 4),
    "dory_generate": Case(
        "dory:paper",
        "h100-1",
        options={
            "job": "generate",
            "memory": 24,
            "batch_size": 4,
            "length": 16_384,
            "param_dtype": "bfloat16",
        },
        expected=NOT_FUSED,
    ),
    "huginn_generate": _inference("huginn", "generate", 80, 8),
    "huginn_score": _inference("huginn", "score", 80, 8),
    "huginn_too_many_rows": _inference("huginn", "generate", 80, 16, fits=False),
    "huginn_generate_24gb": _inference("huginn", "generate", 24, None),
    "huginn_score_16gb": _inference("huginn", "score", 16, None),
}


def planned(case: Case) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        source, overrides = case.config, dict(case.overrides)
        if source == "huginn":
            Path(source := scratch, "config.json").write_text(json.dumps(HUGINN))
        elif source.endswith("_arc"):
            overrides |= made_up_arc.write_tasks(Path(scratch))
        return loopjax.plan(source, case.topology, overrides, **case.options)


def faults(name: str, found: Mapping[str, Any]) -> Iterator[str]:
    for key, wanted in {**SOUND, **CASES[name].expected}.items():
        unread = key == "cache_copies" and found["job"] != "generate"
        if not unread and (found[key] is None or bool(found[key]) != wanted):
            yield f"{name}: {key} is {found[key]}."
    if found["modelled_step_seconds"] is None:
        yield f"{name} has no modelled time."


def kept_answers(path: Path) -> dict[str, dict[str, Any]]:
    """By name, those that answer what their rows ask today."""
    rows = json.loads(path.read_text()) if path.is_file() else {}
    asked = {name: case.question for name, case in CASES.items()}
    return {name: row["answer"] for name, row in rows.items() if row["question"] == asked.get(name)}


def keep(name: str, found: Mapping[str, Any]) -> None:
    rows = json.loads(KEPT.read_text()) if KEPT.is_file() else {}
    version = importlib.metadata.version("jax")
    rows[name] = {"question": CASES[name].question, "jax": version, "answer": found}
    KEPT.write_text(json.dumps({key: rows[key] for key in CASES if key in rows}, indent=1) + "\n")


def tables_of(case: Case) -> tuple[str, ...]:
    """The first is on the page of results, and the others are among the details."""
    if "job" in case.options:
        return ("inference", "inference_steps")
    return ("training", "steps", "programs")


def row_of(name: str, found: Mapping[str, Any], table: str) -> Cells:
    case = CASES[name]
    if table != tables_of(case)[0]:
        return {"Row": f"`{name}`"} | cells(found, TABLES[table])
    devices = case.topology.removeprefix("h100-")
    devices += f" of {case.options['memory']} GB" if "memory" in case.options else ""
    if table == "inference":
        names = {"Model": f"`{case.config}`", "Job": case.options["job"], "H100s": devices}
    else:
        names = {"Config": f"`{case.config}`", "H100s": devices}
        names["Keys set"] = settings(case.overrides)
    return names | cells(found, TABLES[table])


def with_tables(page: str, answers: Mapping[str, Mapping[str, Any]]) -> str:
    """A row with no answer has empty cells."""

    def remade(place: re.Match[str]) -> str:
        mark, table = place.groups()
        names = [name for name, case in CASES.items() if table in tables_of(case)]
        return mark + markdown([row_of(name, answers.get(name, {}), table) for name in names])

    return PLACE.sub(remade, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, metavar="ROW", help=f"of {' '.join(CASES)}")
    add(
        "--keep", action="store_true", help=f"add the rows that {KEPT} lacks, and remake the tables"
    )
    add("--again", action="store_true", help="with --keep, plan the rows that it has too")
    args, wrong = parser.parse_args(), list[str]()
    if args.keep and not PAGE.is_file():
        parser.error(f"--keep finds no {PAGE}. Run this in a checkout of loopjax.")
    if args.again and not args.keep:
        parser.error("--again needs --keep")
    shown = None
    for name in args.only or CASES:
        found = kept_answers(KEPT).get(name) if args.keep and not args.again else None
        if found is None:
            try:
                found = planned(CASES[name])
            except (loopjax.UserError, ChildProcessError) as error:  # The other rows still count.
                wrong.append(f"{name}: {error}")
                continue
            if args.keep:
                keep(name, found)
        for page in (PAGE, DETAILS) if args.keep else ():
            page.write_text(with_tables(page.read_text("utf-8"), kept_answers(KEPT)), "utf-8")
        table = tables_of(CASES[name])[0]
        print(markdown([row_of(name, found, table)], table != shown), end="", flush=True)
        shown = table
        wrong += faults(name, found)
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    main()
