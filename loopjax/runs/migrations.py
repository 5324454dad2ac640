"""Brings what an earlier release stored up to today's form. No other code knows the older forms.

A record is migrated in memory each time it is read, and is stored anew only if its run goes on.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
from jaxtyping import Array, Int, PyTree

from loopjax.data.files import read_json
from loopjax.data.generation_config import GenerationConfig, read_generation_config
from loopjax.data.sources import find_sources, split_names
from loopjax.data.tokenizer import CONFIG_FILE, Tokenizer
from loopjax.data.tokenizer_files import GENERATION_FILE
from loopjax.errors import UserError, require
from loopjax.model.config import ModelConfig
from loopjax.runs.checkpoints import array_names, holds, read, restore
from loopjax.storage.paths import as_path, in_bucket, matching
from loopjax.tasks.held_out import HeldOut, digest_of
from loopjax.tasks.puzzles import ArcTask
from loopjax.tasks.puzzles.arc_files import GridPair, read_arc_tasks
from loopjax.tasks.puzzles.arc_identifiers import FILE as ARC_FILE
from loopjax.tasks.puzzles.arc_identifiers import ArcIdentifiers
from loopjax.tasks.task import Task

Record = dict[str, Any]

# The keys that version 1 lacks, at the values that it trained with. These never follow a default.
_ABSENT_FROM_VERSION_1: Record = {
    "model.rotary_scaling": [],
    "model.attention_bias": "none",
    "model.qk_norm_order": "after_rotary",
    "model.cell": None,
    "model.options": {},
    "model.visibility": "causal",
    "model.cache_sharing": "none",
    "model.modulation_scale": 1.0,
    "model.lora_rank": 0,
    "model.lora_loops": 0,
    "model.lora_blocks": "all",
    "model.norm_gains": True,
    "model.softmax": "softmax",
    "model.registers": 0,
    "model.identifiers": 0,
    "model.identifier_width": None,
    "model.attention_gate": False,
    "model.qk_norm_gains": True,
    "model.qk_norm_eps": None,
    "model.value_tables": False,
    "data.format": "",
    "data.special_tokens": False,
    "depth.ramp_steps": 0,
    "depth.by_row": False,
    "optimizer.rates": [],
    "optimizer.average_decay": None,
    "train.keep_best": "",
    "train.validate_loops": [],
    "train.teacher": "",
    "init.prelude": None,
    "init.coda": None,
    "init.fold": None,
    "init.fold_by": "mean",
    "init.rank": 0,
    "eval.max_new_tokens": None,
    "reuse.share": 0.0,
}
_ABSENT_FROM_VERSION_2 = {
    "model.narrow_stream": False,
    "train.needs_data": False,
    "train.for_search": False,
    "optimizer.muon_except": [],
    "optimizer.skip_above": None,
    "eval.enable_thinking": None,
    "eval.think_end_token": None,
    "eval.generation_config": True,
}
# By section and kind: the options whose absence stood for these values, up to version 2.
_GRADED = {"task.split_by": "tokens", "task.labels": "answer"}
_ABSENT_OPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("task", "mealy"): {"task.transitions": "random", "task.probe": "last", "task.probe_early": 0},
    ("task", "maze"): {"task.symmetries": True},
    ("task", "arc_agi"): {"task.views": 1000},
    ("task", "mano"): _GRADED,
    ("task", "parity"): _GRADED,
    ("objective", "shortcut"): {"objective.group_rows": 0},
}
_PADDED_TASKS = ("answers", "mano", "parity", "mealy")
_ROUTERS = ("mor_expert", "mor_token")
_TUNED = ("model.remat", "train.micro_batches")
# A user may have set any of these, so a recipe that is named again must not set them back.
_PERHAPS_CHOSEN = (
    *("mesh.", "data.", "eval.", "train.", "optimizer.", "init.source"),
    *("model.dtype", "model.attention", "model.remat"),
)
# Version 1 had only AdamW and Muon, and kept their averages under these names.
_MOMENTS, _MOMENT_NAMES = "moments", {"mu": "first", "nu": "second"}


def run_record(record: Record, folder: Path, newest_step: Callable[[], int]) -> Record:
    """A run's `config.json`."""
    if record["version"] < 3:
        record = _run_of_version_3(record, folder, newest_step)
    added = _narrower_reach(record["config"]["model"])
    record["config"]["model"] |= added
    record["config"]["data"].setdefault("answers", "")
    pinned = [*record["pinned"], *(f"model.{key}" for key in added)]
    return {"branch": None} | record | {"pinned": pinned}


def exported_model(model: Record) -> Record:
    """The section `model` of an export in our own layout."""
    return model | _narrower_reach(model)


def _narrower_reach(model: Mapping[str, Any]) -> Record:
    """Before there was this key, these mechanisms passed a user's own code by."""
    has_own_code = any(isinstance(model.get(key), dict) for key in ("block", "cell"))
    idle: Record = {"lora_rank": 0, "step_scale": None, "modulation": "none", "loop_norm": False}
    idle |= {"local_slots": 0, "global_slots": 0, "modulation_init": "normal"}
    # That code could also read the keys of a part that the model did not have.
    idle |= {"modulation_scale": 1.0, "memory_gate": "vector", "memory_gate_bias": 0.0}
    idle |= {"memory_norm_eps": 1e-5}
    if model.get("injection") != "adapter":
        idle |= {"adapter_bias": False}
    if model.get("positions", "rotary") != "rotary":
        idle |= {"rotary_base": 10000.0, "rotary_pairs": "halves"}
    has_any = any(model.get(key, value) != value for key, value in idle.items())
    return (
        {"applies_to": "shipped"} if has_own_code and has_any and "applies_to" not in model else {}
    )


def _run_of_version_3(record: Record, folder: Path, newest_step: Callable[[], int]) -> Record:
    stored = _flat(record["config"])
    settings, pinned = _settings(stored)
    settings["data.date"] = _first_day(folder) if settings["task.kind"] == "answers" else ""
    pinned += [key for key in settings if key.startswith(_PERHAPS_CHOSEN)]
    migrated = {
        "config": _nested(settings),
        "recipe": None,
        "named": {},
        "chosen": [key for key in _TUNED if key not in stored.get("train.tuned", _TUNED)],
        "pinned": sorted(set(pinned)),
        "directory": None,
        "inputs": _inputs(record),
        "code": {},
        "earlier_settings": record.get("earlier_settings", []),
        "scores_since": {},
        "earlier_best": [],
        "kept": [],
        "start_tokens": settings["task.kind"] != "text",
        "if_data_differs": (
            "An earlier release of loopjax began this run. That release may have trained on "
            "held-out data or left a source out, and this release cannot repeat that."
        ),
    }
    if settings["task.kind"] == "answers":
        migrated["if_data_differs"] = (
            "An earlier release of loopjax began this run. That release may have trained on "
            "held-out data, dropped a row's fields, or had a loss on more than the answers, and "
            "this release cannot repeat that."
        )
    if settings["data.date"]:
        migrated["if_data_differs"] += (
            f" Or its chat template wrote another date than {settings['data.date']}: set "
            "data.date to the day on which it began."
        )
    if rescored := _scored_otherwise(settings):
        step, metric = newest_step(), settings["train.keep_best"]
        migrated["scores_since"] = dict.fromkeys(rescored, step)
        if metric.partition("/")[0] in rescored:
            migrated["earlier_best"] = [{"metric": metric, "after": 0, "until": step}]
    return migrated | _faults(settings)


def result_record(record: Record) -> Record:
    """The `result.json` of a study's run."""
    if record["version"] < 2:
        record = _result_of_version_2(record)
    model = _nested(record["settings"])["model"]
    added = {f"model.{key}": value for key, value in _narrower_reach(model).items()}
    return record | {"settings": record["settings"] | added, "pinned": [*record["pinned"], *added]}


def _result_of_version_2(record: Record) -> Record:
    settings, _ = _settings(record["settings"])
    for key in ("train.keep_best", "train.needs_data"):  # A result holds no incidental settings.
        del settings[key]
    # Nearly every shipped recipe has changed since, and a study compares its runs with today's.
    pinned = [key for key in settings if key != "seed"]
    inputs = _inputs(record.get("data", {}))
    added = {"pinned": pinned, "inputs": inputs, "code": {}, "beside_source": []}
    return record | {"settings": settings} | added


def _settings(stored: Mapping[str, Any]) -> tuple[Record, list[str]]:
    """Today's keys, and those that must stay as they are whatever a recipe says today."""
    absent = _ABSENT_FROM_VERSION_1 | _ABSENT_FROM_VERSION_2
    if "model.kind" in stored:
        absent = {key: value for key, value in absent.items() if not key.startswith("model.")}
    options = {
        key: value
        for (section, kind), values in _ABSENT_OPTIONS.items()
        if stored[f"{section}.kind"] == kind
        for key, value in values.items()
        if key not in stored
    }
    settings = absent | options | dict(stored)
    settings.pop("train.tuned", None)
    if stored.get("data.format", "legacy") == "legacy":
        # Tables were read as plain text. Any other difference shows in the data's digest.
        names = split_names(stored.get("data.train") or "")
        are_tables = names and all(name.lower().endswith((".csv", ".tsv")) for name in names)
        settings["data.format"] = "text" if are_tables else ""
    # The recipes that have these options changed in other ways too, between versions 1 and 2.
    if options and "train.teacher" not in stored:
        return settings, [key for key in settings if key not in ("seed", "task.kind")]
    return settings, [*options, *_ABSENT_FROM_VERSION_2]


def _inputs(digests: Mapping[str, Any]) -> dict[str, str]:
    inputs = {"data.train": digests["data_fingerprint"]} if "data_fingerprint" in digests else {}
    if digests.get("valid_fingerprint"):
        inputs["data.valid"] = digests["valid_fingerprint"]
    return inputs


def _first_day(folder: Path) -> str:
    """For a template that writes the date. The tokenizer was saved once, as the run began."""
    config = folder / CONFIG_FILE
    if in_bucket(folder) or not config.exists() or b"strftime_now" not in config.read_bytes():
        return ""
    return datetime.fromtimestamp(config.stat().st_mtime).isoformat(timespec="seconds")


def _faults(settings: Mapping[str, Any]) -> Record:
    """Why going on would not give the same losses, where no digest of the data shows that."""
    has_teacher, routes = settings["train.teacher"], settings.get("model.cell") in _ROUTERS
    kind, distils = settings["task.kind"], settings["objective.kind"] == "distill"
    teaches_itself = distils and not has_teacher
    faults = {
        "let padding take its routers' capacity": routes and kind in _PADDED_TASKS,
        "let its teacher's routes depend on later tokens": teaches_itself
        and settings.get("model.cell") == "mor_expert",
        "ran its teacher at its student's depths": (has_teacher or distils)
        and settings["depth.by_row"],
        "ran its teacher at a depth that the task did not ask for": distils
        and kind == "mealy"
        and not settings.get("objective.teacher_loops"),
        "stopped its teacher's tokens with its student's": has_teacher
        and not distils
        and settings["reuse.share"],
    }
    if fault := next((fault for fault, applies in faults.items() if applies), None):
        return {"cannot_resume": f"an earlier release {fault}"}
    # These depend on the teacher, which is not opened here: its key, value, and the fault.
    by_teacher = [("cell", "mor_expert", "let its teacher's routes depend on later tokens")]
    if settings.get("model.visibility") != "prefix":
        by_teacher.append(("visibility", "prefix", "read its teacher causally"))
    return {
        "cannot_resume_if_teacher": [(k, x, f"an earlier release {f}") for k, x, f in by_teacher]
    }


def _scored_otherwise(settings: Mapping[str, Any]) -> list[str]:
    """Whether the scores under `valid/` or `eval/` are now taken in another way."""
    valid = split_names(settings["data.valid"] or "")
    was_unweighted = settings["data.weights"] and not valid
    left_a_source_out = len(valid) > 1 and settings["data.valid_tokens"]
    saw_later_tokens = settings.get("model.cell") == "mor_expert"
    is_small_sudoku = (settings["task.kind"], settings.get("task.size")) == ("sudoku", 4)
    had_other_rows = is_small_sudoku or settings["task.kind"] == "permutations"
    read_another_field = settings["data.field"] != "text" or settings["data.separator"]
    wrote_answers = any("answers=" in task for task in settings["eval.tasks"])
    # Any shortest path now solves a maze, and ARC's tests are averaged by task.
    had_other_rule = settings["task.kind"] in ("maze", "arc_agi") and settings["data.train"]
    had_other_rows |= bool(had_other_rule and "solved" in settings["train.keep_best"])
    differs = {
        "valid": was_unweighted or left_a_source_out or saw_later_tokens or had_other_rows,
        "eval": wrote_answers or (settings["eval.tasks"] and read_another_field),
    }
    return [prefix for prefix in differs if differs[prefix]]


def _flat(config: Mapping[str, Any]) -> Record:
    sections = {name: section for name, section in config.items() if name != "seed"}
    flat = {f"{name}.{key}": x for name, section in sections.items() for key, x in section.items()}
    return {"seed": config["seed"], **flat}


def _nested(settings: Mapping[str, Any]) -> Record:
    config: Record = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        config[section] = config.get(section, {}) | {name: value} if name else value
    return config


def data_digest(record: Mapping[str, Any], task: Task, steps: int) -> str:
    """The task's, unless an older run drew without regard to held-out rows and meets none."""
    held_out = getattr(task, "held_out", None)
    if record["inputs"].get("data.train") != "" or not isinstance(held_out, HeldOut):
        return task.fingerprint
    for step in range(steps if task.fingerprint else 0):
        task.batch(step)
        if held_out.left_out:
            return task.fingerprint
    return ""


def run_tokenizer(folder: Path) -> Tokenizer:
    """A run that does not record its start token is from when prompts were never given one."""
    tokenizer, config = Tokenizer.load(folder), folder / CONFIG_FILE
    is_early = config.exists() and "bos_token" not in read_json(config)
    return tokenizer.without_start() if is_early else tokenizer


def run_generation_config(folder: Path, record: Mapping[str, Any]) -> GenerationConfig | None:
    """A run that has no file of its own kept its source's settings among its tokenizer's."""
    if (file := folder / GENERATION_FILE).exists():
        return read_generation_config(file)
    if not (record["config"].get("init", {}).get("source") and (folder / CONFIG_FILE).exists()):
        return None
    kept = read_json(folder / CONFIG_FILE).get("loopjax", {}).get("generation") or {}
    kept.pop("eos_token_id", None)  # The tokenizer reads those.
    return GenerationConfig.of(kept) if kept else None


def arc_tasks(task: ArcTask, digest: str) -> ArcIdentifiers:
    """Of a run that did not store them: none, unless its files still give the recorded rows."""
    try:
        known, trained = _numbered_by_files(task)
    except UserError:  # The weights can be used without the files.
        return ArcIdentifiers((), task.views, task.seed)
    task.keep_to(known)
    rows = task.rows(trained)
    is_same = digest_of(rows.inputs, rows.targets) == digest
    return known if is_same else dataclasses.replace(known, tasks=())


def exported_arc_tasks(task: ArcTask, model: ModelConfig) -> ArcIdentifiers:
    """An export that does not list its tasks relies on the user for the config that trained it."""
    require(
        task.data.train,
        f"This model has no {ARC_FILE}, which says what task each identifier stands for. Name its "
        "run folder, or export that again.",
    )
    known = _numbered_by_files(task)[0]
    require(
        known.count == model.identifiers,
        "The files of data.train and data.valid no longer hold the tasks that this model was "
        "trained on, so its identifiers cannot be matched to tasks. Restore them.",
    )
    return known


def _numbered_by_files(task: ArcTask) -> tuple[ArcIdentifiers, list[GridPair]]:
    """Also the pairs that were trained on. Another order of demonstrations made another task."""

    def examples(key: str) -> list[GridPair]:
        # A glob gave all of its matches, whatever their splits.
        names = split_names(getattr(task.data, key))
        paths = [path for name in names for path in [*map(str, matching(as_path(name)))] or [name]]
        format, is_valid = task.data.format, key == "valid"
        sources = find_sources(paths, validation=is_valid, format=format, quiet=True)
        tasks = read_arc_tasks(sources, task.size, solutions=False)
        return [example for each in tasks for example in each.examples]

    training, other = examples("train"), examples("valid")
    held = {example.as_written for example in other}
    trained = [e for e in training if e.answer is not None and e.as_written not in held]
    trained += [example for example in other if not example.is_test]
    # Of a task that was written in several orders, the last also stands for any new order.
    last = {example.task: example.as_written for example in trained}
    contents = {written: content for content, written in last.items()}
    written = sorted({example.as_written for example in trained})
    tasks = tuple(contents.get(each, each) for each in written)
    return ArcIdentifiers(tasks, task.views, task.seed), trained


def optimizer_state(
    checkpoint: Path, wanted: PyTree, fresh: Callable[[], PyTree], step: Int[Array, ""]
) -> PyTree:
    """With the shapes and shardings of `wanted`. A resumed folder may hold both forms."""
    if not holds(checkpoint, _MOMENTS):
        return restore(checkpoint, {"optimizer": wanted})[0]["optimizer"]
    shapes: dict[str, Record] = {name: {} for name in _MOMENT_NAMES.values()}
    for path, leaf in jax.tree.leaves_with_path(wanted):
        if moment := _moment_at(path):
            shapes[moment][path[-1].key] = leaf

    def migrate(moments: PyTree, step: Int[Array, ""]) -> PyTree:
        def filled(path: tuple, first: Array) -> Array:
            if moment := _moment_at(path):
                return moments[moment][path[-1].key]
            return step if path[-1].name == "count" else first

        return jax.tree.map_with_path(filled, fresh())

    moments = read(checkpoint, {_MOMENTS: shapes})[0][_MOMENTS]
    layouts = jax.tree.map(lambda x: x.sharding, wanted)
    return jax.jit(migrate, donate_argnums=0, out_shardings=layouts)(moments, step)


def kept_by_adam(checkpoint: Path, matrices: Iterable[str]) -> list[str]:
    """Muon once took only the two-dimensional kernels, so Adam may hold the state of others."""
    part, moment = (_MOMENTS, "second") if holds(checkpoint, _MOMENTS) else ("optimizer", "nu")
    held = {f".{name}".partition(f".{moment}.")[2] for name in array_names(checkpoint, part)}
    return [name for name in matrices if name in held]


def require_not_trained(checkpoint: Path, buffers: Collection[str]) -> None:
    """The optimizer once trained variables that are no `nnx.Param` too."""
    has_state = buffers and (holds(checkpoint, _MOMENTS) or holds(checkpoint, "optimizer"))
    if has_state and (trained := kept_by_adam(checkpoint, buffers)):
        raise UserError(
            f"This run has trained {trained[0]}, which is not an nnx.Param and so no longer gets "
            "a gradient. To resume the run, make it an nnx.Param. Or give the run as init.source "
            "of a new run."
        )


def _moment_at(path: tuple) -> str | None:
    return _MOMENT_NAMES.get(getattr(path[-2], "name", ""))
