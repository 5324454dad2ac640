"""Asynchronous Orbax checkpoints of named trees of arrays, and of the run's progress."""

import contextlib
import hashlib
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from loopjax.errors import UserError, require
from loopjax.layers.parameters import named_parameters
from loopjax.parallel import hosts
from loopjax.runs.checksums import checksums
from loopjax.storage.leases import require_held
from loopjax.storage.paths import in_bucket, remove_folder

# Orbax renames a checkpoint once it is whole. In a bucket it adds a file instead.
UNFINISHED_SUFFIX, COMMIT_FILE = ".orbax-checkpoint-tmp", "commit_success.txt"
LEAST_READ_BYTES = 2**24


def saved_steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if _is_whole(path))


def _is_whole(path: Path) -> bool:
    return path.name.isdecimal() and (not in_bucket(path) or (path / COMMIT_FILE).exists())


def _cause(error: Exception) -> str:
    """TensorStore's messages run to pages, with the system's own reason far from their start."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return " ".join((str(error) or repr(error)).partition("See full")[0].split())[:300]


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many types, bare Exception among them
        raise UserError(
            f"The checkpoint {path} cannot be read ({_cause(error)}). "
            "If it is damaged, move it away to use the one before it."
        ) from error


def _crc(progress: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(progress, sort_keys=True).encode())


def holds(path: Path, part: str) -> bool:
    return (path / part).exists()


def digest(path: Path) -> str:
    """Of the progress, which has a checksum of every array."""
    with _reading(path):
        return hashlib.sha256((path / "progress" / "metadata").read_bytes()).hexdigest()


def array_names(path: Path, part: str) -> list[str]:
    """The dotted path of each array that a part holds."""
    import orbax.checkpoint as ocp

    with _reading(path):
        return list(named_parameters(ocp.PyTreeCheckpointHandler().metadata(path / part).tree))


def _by_path(tree: PyTree) -> dict[str, Any]:
    """Arrays or their shapes by dotted path, so that no container's type is ever saved."""

    def plain(x: Any) -> Any:
        if not _is_key(x):
            return x
        if isinstance(x, jax.Array):
            return jax.random.key_data(x)
        return jax.eval_shape(jax.random.key_data, x).update(sharding=x.sharding)

    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "value": plain(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def restore(
    path: Path, abstract: Mapping[str, PyTree], partial: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parts that `abstract` gives the shapes and shardings of, and the progress."""
    targets = {part: _by_path(tree) for part, tree in abstract.items()}
    arrays, progress = read(path, {part: flat for part, flat in targets.items() if flat}, partial)

    def typed(wanted: Any, found: jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(found) if _is_key(wanted) else found

    def rebuilt(part: str) -> PyTree:
        leaves, structure = jax.tree.flatten(abstract[part])
        return jax.tree.unflatten(
            structure, map(typed, leaves, (arrays[part][n] for n in targets[part]))
        )

    return {part: rebuilt(part) for part in abstract}, progress


def read(
    path: Path, targets: Mapping[str, PyTree], partial: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays, read straight into their shards and then verified, and the progress."""
    import orbax.checkpoint as ocp

    def wanted(tree: Any) -> Any:
        shardings = jax.tree.map(lambda x: x.sharding, tree)
        layout = ocp.checkpoint_utils.construct_restore_args(tree, shardings)
        return ocp.args.PyTreeRestore(tree, layout, partial_restore=partial)

    items = {name: wanted(tree) for name, tree in targets.items()}
    # Reading needs no barrier, and without one a single host of many can load a model.
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    # Left alone, Orbax holds the whole checkpoint on the host as well as on the devices.
    room = max(LEAST_READ_BYTES, *(2 * x.size * x.dtype.itemsize for x in jax.tree.leaves(targets)))
    arrays_handler = ocp.PyTreeCheckpointHandler(restore_concurrent_gb=room / 1e9)
    handlers = dict.fromkeys(targets, arrays_handler) | {"progress": ocp.JsonCheckpointHandler()}
    handler = ocp.CompositeCheckpointHandler(**handlers)
    reader = ocp.Checkpointer(handler, multiprocessing_options=alone)
    with hosts.together() if _spans_hosts(targets) else contextlib.nullcontext(), _reading(path):
        saved = reader.restore(path, ocp.args.Composite(**items, progress=ocp.args.JsonRestore()))
        reader.close()
    arrays, progress = {name: saved[name] for name in targets}, dict(saved["progress"])
    if expected := progress.pop("checksums", None):  # older checkpoints have none
        with _reading(path):
            for name, value in (checksums(arrays) | {"progress": _crc(progress)}).items():
                require(expected.get(name) == value, f"{name} is not what was saved")
    return arrays, progress


def _spans_hosts(abstract: Any) -> bool:
    return not all(leaf.sharding.is_fully_addressable for leaf in jax.tree.leaves(abstract))


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a failed save, which is then raised once."""
    return not record.exc_info


class CheckpointWriter:
    """A context manager. Leaving it waits for the last save and raises if one failed.

    Orbax's manager is not used: asking it whether a save has failed can hide the failure from its
    thread, which then deletes the older checkpoints.
    """

    def __init__(self, folder: Path, keep: int | None) -> None:
        import orbax.checkpoint as ocp

        self.folder, self.keep, self.step = folder, keep, 0
        with hosts.together():
            if hosts.is_first():
                folder.mkdir(exist_ok=True)
                for path in list(folder.glob("*")):
                    ours = path.name.partition(UNFINISHED_SUFFIX)[0].isdecimal()
                    if ours and not _is_whole(path):
                        remove_folder(path)
        self.writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self.background = futures.ThreadPoolExecutor(1)
        self.saving = self.background.submit(lambda: None)

    def save(
        self,
        step: int,
        parts: Mapping[str, PyTree],
        progress: dict[str, Any],
        rankings: Sequence[Sequence[int]],
        prunes: bool = True,
    ) -> None:
        """In each ranking of steps, the first that has a checkpoint is kept whatever its age."""
        import orbax.checkpoint as ocp

        arrays = {name: flat for name, tree in parts.items() if (flat := _by_path(tree))}
        progress = {"step": step, **progress}
        progress["checksums"] = checksums(arrays) | {"progress": _crc(progress)}
        items: dict[str, Any] = {name: ocp.args.StandardSave(t) for name, t in arrays.items()}
        with self._writing():
            self.saving.result()
        require_held(self.folder)  # Orbax does not write through our paths, which would ask.
        with self._writing():
            self.step = step
            args = ocp.args.Composite(**items, progress=ocp.args.JsonSave(progress))
            self.writer.save(self.folder / str(step), args=args)
        self.saving = self.background.submit(self._finish, rankings, prunes)

    def check(self) -> None:
        """Raises if the save in the background has failed, without waiting for it."""
        if self.saving.done():
            with self._writing():
                self.saving.result()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise UserError(
                f"The checkpoint of step {self.step} was not saved in {self.folder} "
                f"({_cause(error)}). Older checkpoints are intact. Free some space or repair the "
                "storage, and run the same command to resume."
            ) from error

    def _finish(self, rankings: Sequence[Sequence[int]], prunes: bool) -> None:
        self.writer.wait_until_finished()
        if self.keep is None or not prunes or not hosts.is_first():
            return
        steps = saved_steps(self.folder)
        spared = {next((step for step in ranked if step in steps), None) for ranked in rankings}
        # An old checkpoint first stops counting as whole, as a kill may leave it half deleted.
        for step in sorted(set(steps[: -self.keep]) - spared):
            path = self.folder / str(step)
            if in_bucket(path):
                (path / COMMIT_FILE).unlink()
            else:
                path = path.rename(f"{path}{UNFINISHED_SUFFIX}")
            remove_folder(path)

    def __enter__(self) -> "CheckpointWriter":
        logging.getLogger("absl").addFilter(_has_no_traceback)
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        self.background.shutdown()
        logging.getLogger("absl").removeFilter(_has_no_traceback)
        if kind is None:
            self.check()
        self.writer.close()
