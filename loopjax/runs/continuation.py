"""Whether a config may go on with the run in a folder, and the record of the run that results."""

import dataclasses
import fnmatch
import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loopjax.config.run import RunConfig
from loopjax.config.sections import DEFAULTS
from loopjax.config.unread import unread_keys
from loopjax.errors import UserError, require
from loopjax.model.config import EXECUTION
from loopjax.runs import metrics
from loopjax.runs.best import current_contest
from loopjax.runs.checkpoints import saved_steps
from loopjax.runs.folder import RunFolder, as_json, flat_settings, flatten
from loopjax.runs.inputs import FILES, READ_ONCE, TEACHER_SETTINGS, Inputs
from loopjax.runs.locations import PATH_KEYS, absolute, located, same_place
from loopjax.runs.remote_code import RemoteCode


class Changed(NamedTuple):
    old: Any
    new: Any


# By the key of each setting that differs.
Changes = dict[str, Changed]

# The rest define the run. Inputs are compared by content, so their paths and formats may change.
MAY_CHANGE = (
    *("mesh.*", "data.*", "eval.*", "train.*", "optimizer.*", "init.source"),
    "depth.tolerance",
    *(f"model.{key}" for key in EXECUTION),
)
# These too, at the step where a branch leaves its trunk.
MAY_BRANCH = ("model.loops", "depth.*")
MIXTURE_KEYS = ("data.train", "data.answers", "data.weights", "data.later_weights")
MAY_NOT_CHANGE = (
    *("train.batch_size", "train.length", "train.for_search", "data.mask_documents"),
    *("optimizer.kind", "optimizer.average_decay", "optimizer.frozen", "optimizer.only"),
    *("optimizer.muon_except", "optimizer.base_width"),
)
# These say where and how the work is done, so a finished run has no other result under them.
INCIDENTAL = (
    *("mesh.*", "model.attention", "model.remat"),
    *("train.micro_batches", "train.memory_budget", "train.needs_data"),
)
# For the metrics under `valid/` and `eval/`: the input that they score, and the keys that say how.
SCORED = {
    "valid": ("data.valid", ("data.valid_tokens",)),
    "eval": (
        "eval.tasks",
        (
            *("eval.format", "eval.shots", "eval.limit", "eval.max_new_tokens"),
            *("eval.enable_thinking", "eval.think_end_token", "eval.generation_config"),
        ),
    ),
}
RESTORE = (
    "To resume it, restore the old data, and do not evaluate on anything that it has trained on. "
    "To continue with another data mixture, use `loopjax branch`."
)
# What a record hands on to the next, when its run is resumed.
CARRIED = (
    *("pinned", "earlier_settings", "scores_since", "earlier_best"),
    *("kept", "start_tokens", "branch"),
)

log = logging.getLogger("loopjax")


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatch(key, pattern) for pattern in patterns)


def changed_settings(
    saved: Mapping[str, Any],
    config: RunConfig,
    defaults: Mapping[str, Any],
    known_code: Collection[str],
) -> Changes:
    """Against flat saved values. `defaults` are those of the task's and the objective's options.

    Code that is known by what it computes is left out, as its name then says nothing.
    """
    values = flatten(config.to_dict())
    renamable = [key for key in known_code if callable(values.get(key))]
    skipped = {*unread_keys({**saved, **values}), *renamable}
    before, now = as_json({**defaults, **saved}), as_json({**defaults, **values})
    changes = {key: Changed(before[key], x) for key, x in now.items() if before.get(key, x) != x}
    return {key: change for key, change in changes.items() if key not in skipped}


def allowed_changes(folder: RunFolder, config: RunConfig, defaults: Mapping[str, Any]) -> Changes:
    """Raises UserError if the folder holds another run. It needs none of the run's data."""
    folder.require_free()
    if not folder.record_file.exists():
        return {}
    record, step = folder.record(), folder.newest_step()
    saved = flatten(record["config"])
    if "model.kind" not in saved:  # A key that it lacks did nothing when it was saved.
        saved = DEFAULTS | saved
    changes = changed_settings(saved, config, defaults, record["code"])
    if config.transformer and not config.transformer.vocab_size:  # The data has yet to settle it.
        for name in ("vocab_size", *(("context", "identifiers") if config.has_puzzles else ())):
            changes.pop(f"model.{name}", None)
    if not config.data.date:  # The run keeps its own.
        changes.pop("data.date", None)
    for key in changes.keys() & PATH_KEYS:
        if same_place(located(key, changes[key].old, folder.roots()), changes[key].new):
            del changes[key]
    if not step:
        _require_no_results_lost(folder, record, changes)
        return {}
    may_change = (*MAY_CHANGE, *(MAY_BRANCH if _is_branching(record, step) else ()))
    refused = {
        key: change
        for key, change in changes.items()
        if key in MAY_NOT_CHANGE
        or not matches(key, may_change)
        or (key in ("init.source", "train.teacher") and not _can_be_a_move(key, change, record))
    }
    require(
        not (refused and _is_branching(record, step)),
        "A branch must keep the original run's model, batches and kind of optimizer: "
        f"{described(refused)}. " + _from_weights(record["branch"] and record["branch"]["run"]),
    )
    limit = "model.loops" in changes and config.transformer and config.transformer.depth_limit
    require(
        refused or not limit,
        f"model.loops cannot change: the model has separate {limit} for each loop. Leave "
        "model.loops as it was.",
    )
    require(
        not refused,
        f"{folder.path} holds a different run: {described(refused)}. To resume that run as it was "
        "saved, leave out the config and those keys. To start a new run, name another folder.",
    )
    steps = config.train.steps
    idle = {key: x for key, x in changes.items() if not matches(key, (*INCIDENTAL, *PATH_KEYS))}
    if idle and _is_branching(record, step):
        _require_steps_left(config, changes, step)
    require(
        step <= steps,
        f"{folder.checkpoint(step)} is already past train.steps={steps}. Raise it, or name another "
        "folder.",
    )
    if step == steps:
        _require_no_change(folder, idle)
    else:
        require_resumable(folder, record.get("cannot_resume"))
    require(
        "train.profile_steps" not in changes or min(config.train.profile_steps or [steps]) > step,
        f"train.profile_steps names a step that has been taken: the run is at step {step}.",
    )
    return changes


def adopt(
    folder: RunFolder,
    config: RunConfig,
    changes: Changes,
    inputs: Inputs,
    remote_code: RemoteCode | None,
) -> None:
    """Makes `config` the folder's own, unless its inputs have changed or the run has finished.

    The record keeps what each earlier setting was, and the step until which it held.
    """
    record: dict[str, Any] = {"earlier_settings": [], "scores_since": {}, "earlier_best": []}
    record |= {"pinned": [], "kept": [], "inputs": {}, "start_tokens": True, "branch": None}
    if step := folder.newest_step():
        record = dict(folder.record())
        if _is_branching(record, step) and changes.keys() & MIXTURE_KEYS:
            record = _with_new_data(record, inputs, step)
        rescored = _changed_inputs(folder, record, changes, inputs)
        if step == config.train.steps:
            _require_no_change(folder, {key: changes[key] for key in rescored})
            if changes.keys() & PATH_KEYS:  # Its inputs have moved.
                folder.write_record(_with_paths(record, record, config, changes))
            return
        for key, change in changes.items():
            if key not in ("data.first_step", "data.places"):  # `branch` sets them.
                log.info("Resuming with a change: %s.", described({key: change}))
        earlier = [{"key": k, "value": old, "until_step": step} for k, (old, _) in changes.items()]
        record["earlier_settings"] = [*record["earlier_settings"], *earlier]
        _spare_checkpoints(folder, record, changes)
        _end_contests(record, [*rescored, *(changes.keys() - PATH_KEYS)], step)
    # The weights of a source or a teacher are read only at the start.
    read_once = {key: x for key, x in record["inputs"].items() if key in READ_ONCE}
    new = {
        "config": as_json(config.to_dict()),
        "recipe": config.recipe,
        "chosen": sorted(config.chosen),
        "named": config.named,
        "directory": str(Path.cwd()),
        "inputs": {**inputs.inputs, **read_once},
        "code": inputs.code,
        "remote_code": remote_code and dataclasses.asdict(remote_code),
        **{key: record[key] for key in CARRIED},
    }
    folder.write_record(_with_paths(new, record, config, changes) if step else new)


def _is_branching(record: Mapping[str, Any], step: int) -> bool:
    return bool(record["branch"]) and record["branch"]["step"] == step


def _require_steps_left(config: RunConfig, changes: Changes, step: int) -> None:
    steps, decay = config.train.steps, config.optimizer.decay_steps
    require(
        step < steps,
        f"A branch from step {step} has no steps to take with train.steps={steps}, which counts "
        "from the start of the original run. Raise it, or branch from an earlier step.",
    )
    if decay and "optimizer.decay_steps" in changes:
        require(
            decay <= steps - step,
            f"A learning-rate decay over optimizer.decay_steps={decay} does not fit between step "
            f"{step} and train.steps={steps}. Set train.steps={step + decay}, or shorten the "
            "decay.",
        )


def _with_new_data(record: dict[str, Any], inputs: Inputs, step: int) -> dict[str, Any]:
    """The validation loss follows the mixture, so it is no longer compared with the trunk's."""
    kept = {key: x for key, x in record["inputs"].items() if key not in ("data.valid", FILES)}
    return record | {
        "inputs": kept | {"data.train": inputs.inputs["data.train"]},
        "scores_since": record["scores_since"] | {"valid": step},
    }


def _with_paths(
    new: Mapping[str, Any], old: Mapping[str, Any], config: RunConfig, changes: Changes
) -> dict[str, Any]:
    """Paths that were found from elsewhere stay as they were typed, so the project can move."""
    saved, now = flatten(old["config"]), flat_settings(config)
    is_here = all(now[key] == saved[key] for key in PATH_KEYS if key not in changes)
    sections = as_json(new["config"])
    for key in PATH_KEYS:
        section, name = key.split(".")
        if key not in changes:
            sections[section][name] = saved[key]
        else:
            sections[section][name] = now[key] if is_here else absolute(key, now[key])
    directory = str(Path.cwd()) if is_here else old["directory"]
    return {**new, "config": sections, "directory": directory}


def require_resumable(folder: RunFolder, fault: str | None) -> None:
    require(
        not fault, f"{folder.path} cannot be resumed, since {fault}. {_from_weights(folder.path)}"
    )


def described(changes: Changes) -> str:
    return "; ".join(f"{key} was {old!r} and is now {new!r}" for key, (old, new) in changes.items())


def _can_be_a_move(key: str, change: Changed, record: Mapping[str, Any]) -> bool:
    """Whether its content can tell if a model under another name is the same one."""
    return all(change) and key in record["inputs"]


def _changed_inputs(
    folder: RunFolder, record: Mapping[str, Any], changes: Changes, inputs: Inputs
) -> list[str]:
    """The held-out data that the user has replaced. Any other change of an input is refused."""
    differing = Inputs.of(record).differences(inputs)
    for key in differing:
        require(
            key not in inputs.code,
            f"Your code in {key} no longer computes what it did when it trained {folder.path}. "
            f"Restore it to resume the run. {_from_weights(folder.path)}",
        )
    if {"data.train", "data.tokenizer"} & {*differing}:
        of_data = {key: change for key, change in changes.items() if key.startswith("data.")}
        raise UserError(
            f"{folder.path} was trained on different data or with another tokenizer "
            f"({described(of_data) or 'its files, or their order, have changed'}). "
            f"{record.get('if_data_differs', RESTORE)} " + _from_weights(folder.path)
        )
    for key in differing:
        require(
            key not in (*READ_ONCE, TEACHER_SETTINGS),
            f"The model in {key.split()[0]} is not the one that {folder.path} began with. "
            "Restore it to resume the run, or name another folder.",
        )
    scored = [key for key, _ in SCORED.values()]
    # Examples for shots are part of a benchmark's content.
    is_asked = {key: key in changes or {*how} & {*changes} for key, how in SCORED.values()}
    for key in {*differing} & {*scored}:
        require(
            is_asked[key],
            f"The content of {key} has changed since {folder.path} was scored on it, so its scores "
            f"could not be compared. Restore it, or set {key} to a file of another name.",
        )
    # One that was added, removed or never recorded cannot be shown to be the same.
    is_known = {key: key in record["inputs"] and key in inputs.inputs for key in scored}
    return [key for key in scored if key in changes and (key in differing or not is_known[key])]


def _spare_checkpoints(folder: RunFolder, record: dict[str, Any], changes: Changes) -> None:
    """In a run that kept every checkpoint, a limit applies to the new ones alone."""
    old, new = changes.get("train.keep_checkpoints", (None, None))
    if new and old is None:
        record["kept"] = saved_steps(folder.checkpoints)
        log.info("The checkpoints so far are kept. Delete any that you no longer need.")


def _end_contests(record: dict[str, Any], changed: Collection[str], step: int) -> None:
    """Scores on other data are not compared, and the checkpoint that was best so far is kept."""
    contest = current_contest(record)
    for prefix, (key, how) in SCORED.items():
        if any(each in changed for each in (key, *how)):
            record["scores_since"] = record["scores_since"] | {prefix: step}
    if contest and ("train.keep_best" in changed or contest != current_contest(record)):
        record["earlier_best"] = [*record["earlier_best"], contest._replace(until=step)._asdict()]


def _require_no_change(folder: RunFolder, changes: Changes) -> None:
    require(
        not changes,
        f"{folder.path} has finished its {folder.newest_step()} steps, so these changes would "
        f"have no effect: {described(changes)}. Raise train.steps to continue with these "
        "settings, or name another folder.",
    )


def _require_no_results_lost(
    folder: RunFolder, record: Mapping[str, Any], changes: Changes
) -> None:
    """A finished run whose checkpoints were deleted can only be repeated, or made longer."""
    has_metrics = (folder.path / metrics.FILE).exists()
    steps = [row["step"] for row in metrics.read_metrics(folder.path)] if has_metrics else []
    other = {key: x for key, x in changes.items() if not matches(key, (*INCIDENTAL, "train.*"))}
    require(
        not other or record["config"]["train"]["steps"] not in steps,
        f"{folder.path} holds the metrics of a finished run with other settings: "
        f"{described(other)}. Name another folder.",
    )


def _from_weights(run: Path | str) -> str:
    return (
        "To train on from its weights, start a run in a new folder with "
        f"--config.init.source={run}."
    )
