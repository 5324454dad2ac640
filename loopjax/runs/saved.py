"""A saved network, opened but not yet read; and that of a run folder."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from loopjax.config.names import shipped_config
from loopjax.config.origins import as_recipe
from loopjax.config.run import TEXT_TASKS, Component, RunConfig, parse_config
from loopjax.data.tokenizer import CONFIG_FILE, SPEC_FILE, Tokenizer
from loopjax.device_memory import explaining_memory, held_bytes, require_memory
from loopjax.errors import UserError, require
from loopjax.layers.int8 import Int8Matrix, quantized
from loopjax.layers.parameters import (
    Parameters,
    named_parameters,
    parts_by_name,
    skeleton_of,
    with_parameters,
)
from loopjax.model.config import ModelConfig
from loopjax.model.dtypes import with_dtypes
from loopjax.model.network import Network
from loopjax.parallel.mesh import make_mesh, require_auto_axes
from loopjax.parallel.sharding import laid_out
from loopjax.runs import migrations
from loopjax.runs.checkpoints import holds, restore
from loopjax.runs.code import code_names, is_code, model_code_changes, parts_of
from loopjax.runs.folder import RunFolder
from loopjax.runs.locations import located
from loopjax.runs.remote_code import RemoteCode
from loopjax.tasks.puzzles import ArcTask, arc_identifiers
from loopjax.tasks.puzzles.arc_identifiers import ArcIdentifiers
from loopjax.tasks.task import Task

SMALLER_WEIGHTS = "Add --param-dtype bfloat16 or int8, or split the model over devices with --mesh."
# Weights to be held in a smaller type are read in parts, as all may not fit in the saved one.
NARROWING_PARTS = 8


class Saved(NamedTuple):
    settings: ModelConfig | Component
    # The network with shapes in place of arrays, and with its tokenizer.
    skeleton: Network
    # Given the shape, type and sharding that each parameter should have, and whether they are to
    # be held in less memory than they were saved in. It gives a few of them at a time.
    read: Callable[[Mapping[str, jax.ShapeDtypeStruct], bool], Iterator[Parameters]]
    # By key, how the user's code differs from that which was saved. Finding out runs that code.
    code_changes: Callable[[], dict[str, str]] = dict

    def load(self, mesh: Mesh | None = None, dtype: Any = None, param_dtype: Any = None) -> Network:
        """The network on `mesh`, or else on one device."""
        mesh = mesh or make_mesh((1, 1, 1), jax.local_devices())
        require_auto_axes(mesh)
        skeleton = with_dtypes(self.skeleton, dtype, param_dtype)
        wanted = laid_out(skeleton, mesh)
        require_memory(held_bytes(wanted), mesh, "the weights", SMALLER_WEIGHTS)
        with explaining_memory(SMALLER_WEIGHTS):
            return with_parameters(skeleton, self._parameters(skeleton, wanted, mesh))

    def _parameters(
        self, skeleton: Network, wanted: Mapping[str, jax.ShapeDtypeStruct], mesh: Mesh
    ) -> Parameters:
        """Each matrix that is wanted in int8 is rounded as soon as it is read."""
        saved, in_int8 = laid_out(self.skeleton, mesh), parts_by_name(skeleton, Int8Matrix)
        asked = {name: saved[name] if name in in_int8 else wanted[name] for name in saved}
        narrows = bool(in_int8) or any(asked[name].dtype != saved[name].dtype for name in saved)
        found = {}
        for part in self.read(asked, narrows):
            for name in list(part):
                if name not in in_int8:
                    found[name] = part[name]
                    continue
                keys = f"{name}.codes", f"{name}.scales"
                arrays = jax.block_until_ready(quantized(part.pop(name), in_int8[name].axis))
                for key, array in zip(keys, arrays, strict=True):
                    found[key] = jax.device_put(array, wanted[key].sharding)
        return found


def not_finite(tensor: str, holder: object) -> UserError:
    return UserError(
        f"The tensor {tensor} of {holder} holds NaN or infinity: the weights are damaged, or their "
        "training diverged. Fetch them again, or use an earlier checkpoint."
    )


@jax.jit
def _are_finite(parameters: Parameters) -> dict[str, Bool[Array, ""]]:
    return {name: jnp.isfinite(x).all() for name, x in parameters.items()}


def with_own_code(saved: Any, config: Any, owner: object, section: str = "model") -> Any:
    """A saved section, with the code that it only names taken from `config`."""

    def supplied(key: str, value: Any, given: Any) -> Any:
        if is_code(value):
            require(
                callable(given),
                f"{owner} uses your own code ({key} is {value['python']}), which is not saved in "
                "the folder. Load it with the config that trained it: config=... in Python, or "
                "--config FILE.py.",
            )
            return given
        theirs = parts_of(given)
        parts = {k: supplied(f"{key}.{k}", v, theirs.get(k)) for k, v in parts_of(value).items()}
        if isinstance(value, list):
            return list(parts.values())
        return parts if isinstance(value, dict) else value

    return supplied(section, saved, None if config is None else config.get(section))


def _with_shipped_code(folder: RunFolder, config: Any, section: str) -> Any:
    """The config to take code from: the user's, or else the shipped one that began the run."""
    record = folder.record()
    is_needed = config is None and code_names(section, record["config"][section])
    return shipped_config(record["recipe"]) if is_needed and record["recipe"] else config


def saved_task_config(path: Any, config: Any) -> Any:
    """The seed, task and data of the run folder at `path`, or else those of `config`."""
    if path and (folder := RunFolder(path)).is_run():
        saved = folder.record()["config"]
        task = with_own_code(
            saved["task"], _with_shipped_code(folder, config, "task"), path, "task"
        )
        data = dict(saved["data"])
        for name in ("train", "valid"):
            data[name] = located(f"data.{name}", data[name], folder.roots())
        return as_recipe({"seed": saved["seed"], "task": task, "data": data})
    return {} if config is None else {name: config[name] for name in ("seed", "task", "data")}


def saved_task(path: Any, config: Any) -> Task:
    """The synthetic task of the run folder at `path`, or else that of `config`."""
    run = parse_config(saved_task_config(path, config))
    require(
        run.task.kind not in TEXT_TASKS,
        "There is nothing to read: no input was given, and the model has no synthetic task to "
        "draw examples from. Give a text or token ids. Or name a run folder or a config that has "
        "a synthetic task.",
    )
    return run.make_task()


def saved_config(folder: RunFolder, config: Any = None) -> RunConfig:
    """The run's model settings. `config` supplies the classes that the folder only names."""
    model = dict(folder.record()["config"]["model"])
    config = _with_shipped_code(folder, config, "model")
    if "kind" not in model and model.get("attention") in ("splash", "cudnn"):
        model["attention"] = "auto"  # That kernel may not exist here, or for the dtype asked for.
    model = with_own_code(model, config, folder.path)
    if "kind" in model:
        return parse_config({"model": model})
    return dataclasses.replace(parse_config({}), model=ModelConfig.of(model))


def saved_tokenizer(folder: RunFolder) -> Tokenizer | None:
    expected = folder.record()["inputs"].get("data.tokenizer")
    if not (folder.path / SPEC_FILE).exists():
        require(not expected, f"{folder.path} has lost its {SPEC_FILE}. Restore it.")
        return None
    tokenizer = migrations.run_tokenizer(folder.path)
    require(
        expected in (None, tokenizer.fingerprint),
        f"The tokenizer in {folder.path} is not the one that its model was trained with. Restore "
        f"its {SPEC_FILE} and {CONFIG_FILE}.",
    )
    return tokenizer


def saved_arc_tasks(folder: RunFolder, run: RunConfig | None = None) -> ArcIdentifiers:
    """Of a run on ARC. `run` is its config, if its files may have moved."""
    record, path = folder.record(), folder.path / arc_identifiers.FILE
    if path.exists():
        return ArcIdentifiers.read(path, record["config"]["model"].get("identifiers"))
    run = run or parse_config(saved_task_config(folder.path, None))
    return migrations.arc_tasks(run.make_task(), record["inputs"].get("data.train", ""))


def for_model(task: Any, model: Any) -> Any:
    """`task`, with the identifiers that a trained model has, if it is ARC."""
    if isinstance(task, ArcTask):
        task.keep_to(model.arc_tasks or migrations.exported_arc_tasks(task, model.config))
    return task


def open_run(
    path: str | os.PathLike,
    config: Any = None,
    step: int | str | None = None,
    averaged: bool = False,
) -> Saved:
    """The network of a checkpoint, by default the newest."""
    folder = RunFolder(path)
    averaged = averaged or (step == "best" and folder.best().is_averaged)
    weights = "average" if averaged else "parameters"
    run, checkpoint = saved_config(folder, config), folder.checkpoint(step)
    require(
        not averaged or holds(checkpoint, weights),
        f"{folder.path} has no averaged weights. Train a run with optimizer.average_decay set.",
    )
    skeleton = skeleton_of(run.make_network)
    if tokenizer := saved_tokenizer(folder):
        skeleton.tokenizer = tokenizer
    record = folder.record()
    if generation := migrations.run_generation_config(folder.path, record):
        skeleton.generation_config = generation
    if remote_code := record.get("remote_code"):
        skeleton.remote_code = RemoteCode(**remote_code)
    if record["config"]["task"]["kind"] == "arc_agi":
        skeleton.arc_tasks = saved_arc_tasks(folder)

    def read(wanted: Mapping[str, jax.ShapeDtypeStruct], narrows: bool) -> Iterator[Parameters]:
        """In the saved types first, as the checksums are of those."""
        types = {name: x.dtype for name, x in named_parameters(skeleton).items()}
        count = min(NARROWING_PARTS, len(wanted)) if narrows else 1
        names = sorted(wanted, key=lambda name: wanted[name].size)
        for part in (names[first::count] for first in range(count)):
            as_saved: Any = {name: wanted[name].update(dtype=types[name]) for name in part}
            saved = restore(checkpoint, {weights: as_saved}, partial=count > 1)[0][weights]
            for name, finite in jax.device_get(_are_finite(saved)).items():
                if not finite:
                    raise not_finite(name, checkpoint)
                yield {name: saved.pop(name).astype(wanted[name].dtype)}

    code = record["code"], record["config"]["model"], run.model
    return Saved(run.model, skeleton, read, functools.partial(model_code_changes, *code))
