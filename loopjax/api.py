"""Training as users call it: the trainer, joined to the layers above it."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from loopjax.config.names import load_config
from loopjax.config.overrides import sets
from loopjax.config.run import RunConfig, parse_config, require_data
from loopjax.data.tokenizer import Tokenizer
from loopjax.device_memory import explaining_memory
from loopjax.errors import UserError, require
from loopjax.model.network import Network
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel import cores, hosts
from loopjax.runs.branching import begin_branch, require_begun
from loopjax.runs.continuation import MIXTURE_KEYS
from loopjax.runs.folder import RunFolder
from loopjax.runs.inputs import Inputs
from loopjax.runs.resumed import config_for, keeps_tokenizer, own_values
from loopjax.runs.saved import saved_tokenizer
from loopjax.storage.paths import owning
from loopjax.tasks.order import Progress, places_after, progress_of
from loopjax.tasks.task import Task
from loopjax.tasks.text import TextData
from loopjax.training import trainer
from loopjax.training.inputs import digests_of
from loopjax.training.own_code import code_record
from loopjax.training.refusals import SMALLER_STEP
from loopjax.training.rewards import Sample
from loopjax.training.start import Start, start_from
from loopjax.training.tasks import make_task


def train(
    config: Any = None,
    workdir: str | os.PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
) -> Network:
    """Trains a model. Called again, it resumes with its saved config and the keys set now.

    Args:
        config: A shipped name such as `lm:tiny`, `path/to/file.py[:variant]`, or a `ConfigDict`.
            To resume a run that has no code of your own, you can leave it out.
        workdir: The run's folder, on a disk or in a bucket.
        overrides: Values by dotted key, such as `{"train.steps": 100}`.
        callbacks: Functions that the first host calls with each row of metrics that it logs.

    Returns:
        The model after the last step, with its tokenizer.
    """
    if workdir is None:
        raise UserError("Name the run's folder, as in loopjax.train('lm:tiny', workdir='run').")
    require_begun(RunFolder(workdir))
    return _train(config, workdir, overrides or {}, callbacks)


@without_mesh()
@explaining_memory(SMALLER_STEP)
def _train(
    config: Any,
    workdir: str | os.PathLike,
    overrides: Mapping[str, Any],
    callbacks: Sequence[trainer.Callback],
) -> Network:
    require(
        isinstance(callbacks, Sequence) and all(map(callable, callbacks)),
        f"callbacks must be a list of functions that take a row of metrics, not {callbacks!r}.",
    )
    cores.make_devices()
    run, start, tokenizer = _resolved(config, RunFolder(workdir), overrides)
    evaluate = None
    if run.eval.tasks and not run.train.for_search:
        from loopjax.evaluation.evaluate import TrainingEvaluator

        evaluate = TrainingEvaluator(run.eval, run.data, run.chosen)
    scored = scored_digest(run.eval.tasks, run)
    return trainer.train(run, workdir, start, evaluate, callbacks, tokenizer, scored, _is_exact)


def _is_exact(tokenizer: Tokenizer, sample: Sample) -> bool:
    """As the task `answers` of `evaluate` judges it."""
    from loopjax.evaluation.replies import ReplyReader

    (prompt, example), reader = sample.prompt, ReplyReader(tokenizer, None)
    text = example.messages[-1].get("content", "")
    wanted = Decimal(text) if example.is_number else reader.reference(text, False)
    return reader.is_right(reader.reply(prompt, sample.tokens, (), sample.ended), wanted)


@without_mesh()
def branch(
    run: str | os.PathLike,
    workdir: str | os.PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    step: int | str | None = None,
    config: Any = None,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
) -> Network:
    """Trains on from a run's checkpoint in a new folder, with its optimizer and place in the data.

    The run itself is only read. Called again, this resumes the branch, and so does `train`.

    Args:
        run: The trunk's folder.
        workdir: The branch's folder.
        overrides: Values by dotted key. They may change what a resumed run may, and also the depth
            and the mixture of text.
        step: A step whose checkpoint the trunk has kept, or `best`. By default it is the newest.
        config: The one that trained the trunk, if that has your own code.
        callbacks: As for `train`.

    Returns:
        The model after the branch's last step.
    """
    cores.make_devices()
    trunk, folder, keys = RunFolder(run), RunFolder(workdir), dict(overrides or {})
    added: dict[str, Any] = {}
    with hosts.together():
        if hosts.is_first():
            trunk.record()  # It refuses a folder that is no run.
            at = int(trunk.checkpoint(step).name)
            is_new = begin_branch(trunk, at, folder, has_keys=bool(keys))
            if is_new and any(sets(keys, key) for key in MIXTURE_KEYS):
                added = _new_mixture(config, RunFolder(workdir), keys, at)
    return _train(config, workdir, keys | hosts.exchange(added)[0], callbacks)


def _new_mixture(
    config: Any, folder: RunFolder, overrides: Mapping[str, Any], step: int
) -> dict[str, Any]:
    """The keys under which each source of text is read on from where the trunk had come to."""

    def task_of(keys: Mapping[str, Any]) -> Task:
        run, _, tokenizer = _resolved(config, folder, keys)
        return make_task(run, folder, tokenizer)[1]

    with owning(folder.path):
        old = task_of({})
        if not isinstance(old, TextData):
            return {}
        require(
            old.fingerprint == folder.record()["inputs"]["data.train"],
            "The original run's data.train has changed, so the branch cannot continue from the "
            "same place in that text. Restore the files.",
        )
        begun = [weights for since, weights in old.config.phases if since <= step]
        # A branch that names other sources mixes them as a new run would.
        is_same = not (sets(overrides, "data.train") or sets(overrides, "data.answers"))
        keys: dict[str, Any] = {
            "data.weights": begun[-1] if is_same and old.config.weights else (),
            "data.later_weights": (),
        }
        keys = {key: value for key, value in keys.items() if not sets(overrides, key)}
        keys |= {"data.first_step": step, "data.places": ()}
        new = task_of({**overrides, **keys})
        assert isinstance(new, TextData)
        record = folder.record()
        known = progress_of(old.order, step * old.batch_size, old.source_ids())
        known += [Progress(*source) for source in record["branch"]["dropped"]]
        places, dropped = places_after(known, new.source_ids())
        folder.write_record({**record, "branch": record["branch"] | {"dropped": dropped}})
    return keys | {"data.places": places}


def _resolved(
    config: Any, folder: RunFolder, overrides: Mapping[str, Any]
) -> tuple[RunConfig, Start | None, Tokenizer | None]:
    """What is to run in the folder, the model that it starts from, and the tokenizer it keeps."""
    named = None if config is None else load_config(config)
    run = parse_config(config_for(folder, named, overrides))
    run = dataclasses.replace(run, named=own_values(folder, named))
    is_resumed = folder.record_file.exists() and folder.newest_step() > 0
    if not is_resumed:
        require_data(run)
    run, start = _with_source(run, folder.path)
    tokenizer = start.tokenizer if start else None
    if is_resumed and not start and keeps_tokenizer(folder, run):
        tokenizer = saved_tokenizer(folder)
    if is_resumed and tokenizer and tokenizer.start_tokens and not folder.record()["start_tokens"]:
        tokenizer = tokenizer.without_start()  # Its documents keep the ids that they began with.
    return run, start, tokenizer


def inputs_now(config: Any, workdir: str | os.PathLike, with_code: bool) -> Inputs:
    """What a new run would record. Only the folder's cache of prepared text is written."""
    run, start = _with_source(parse_config(config), None)
    run, task = make_task(run, RunFolder(workdir), start.tokenizer if start else None)
    digests = digests_of(run, task, scored_digest(run.eval.tasks, run))
    return Inputs(digests, code_record(run, task) if with_code else {})


def scored_digest(tasks: Sequence[str], run: RunConfig, shots: int | None = None) -> str:
    """Of the content of these benchmarks, read as the run reads them. It is empty for none."""
    if not tasks:
        return ""
    from loopjax.evaluation.tasks import scored_digests

    digests = scored_digests(tasks, run.data, run.eval.shots if shots is None else shots)
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


def _with_source(
    run: RunConfig, workdir: str | os.PathLike | None
) -> tuple[RunConfig, Start | None]:
    return start_from(run, workdir) if run.init.source else (run, None)
