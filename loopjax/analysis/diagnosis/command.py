"""`loopjax.diagnose`: checks the call, reads the examples, and writes the three files."""

import copy
import dataclasses
import logging
import math
import os
from numbers import Real
from pathlib import Path
from typing import Any

from jax.sharding import Mesh
from tqdm import tqdm

from loopjax.analysis.diagnosis import examples as sources
from loopjax.analysis.diagnosis.advice import advise
from loopjax.analysis.diagnosis.examples import CHOOSING, Examples
from loopjax.analysis.diagnosis.expert_use import ExpertUse
from loopjax.analysis.diagnosis.last_cache import LastCache
from loopjax.analysis.diagnosis.lens import Lens
from loopjax.analysis.diagnosis.passes import LESS_MEMORY, Passes
from loopjax.analysis.diagnosis.report import Report
from loopjax.analysis.diagnosis.search import Search
from loopjax.analysis.diagnosis.survey import REACH, Survey, at_depth
from loopjax.config.names import load_config
from loopjax.device_memory import explaining_memory
from loopjax.errors import require
from loopjax.evaluation.evaluate import loaded
from loopjax.evaluation.scoring import describe_settings
from loopjax.generation.language_model import language_model, window_length
from loopjax.generation.policy import read_policy, write_policy
from loopjax.limits import MOST_LOOPS, require_counts
from loopjax.model.dtypes import dtypes_of
from loopjax.model.network import Network
from loopjax.model.transformer import LoopedTransformer
from loopjax.model.weights_mesh import without_mesh
from loopjax.parallel.placement import hardware_of
from loopjax.report.page import REPORT_FILES, Page
from loopjax.report.results import Results, RunStatus
from loopjax.runs.saved import for_model, saved_task
from loopjax.storage.outputs import require_nothing_lost
from loopjax.storage.paths import as_path, owning

POLICY_FILE = "policy.json"
# The search runs its sample many times, so it is kept, and is bounded.
CHOOSING_BATCHES = 32
DELAYS = (0, 1, 2, 4, 8)

log = logging.getLogger("loopjax")


@without_mesh()
@explaining_memory(LESS_MEMORY)
def diagnose(
    model: Network | str | os.PathLike,
    text: Any,
    workdir: str | os.PathLike,
    *,
    tolerance: float = 0.01,
    loops: int | None = None,
    max_length: int | None = None,
    limit: int | None = None,
    config: Any = None,
    mesh: Mesh | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
) -> Results:
    """Writes `report.html`, `results.csv` and `policy.json`, which `generate` and `evaluate` take.

    Args:
        model: A network, or anything that `load` takes.
        text: Names of text files, or token ids, or None for a run folder's own synthetic task. A
            folder with splits gives a held-out one.
        workdir: The folder to write.
        tolerance: The relative rise in loss that counts as safe, or on a task the fall in accuracy.
        loops: The full depth. None: as trained.
        max_length: Tokens in a window of text.
        limit: The most windows or examples to read.
        config, mesh, dtype, param_dtype: As for `load`.
    """
    require(
        isinstance(tolerance, Real) and 0 <= float(tolerance) < 1,
        f"tolerance is a fraction from 0 to below 1, such as 0.01 for 1%, not {tolerance!r}.",
    )
    counts = {"loops": loops, "limit": limit, "max_length": max_length}
    require_counts(2, **{name: value for name, value in counts.items() if value is not None})
    folder, config = as_path(workdir), None if config is None else load_config(config)
    _require_replaceable(folder)
    network = loaded(model, mesh, config, dtype, param_dtype, for_task=text is None)
    name = None if isinstance(model, Network) else model
    settings: dict[str, Any] = dtypes_of(network) if isinstance(network, LoopedTransformer) else {}
    if text is None:
        require(
            max_length is None,
            "max_length applies only to text, and a task sets its own length. Leave it out.",
        )
        examples = sources.of_task(for_model(saved_task(name, config), network))
    else:
        examples, settings["max_length"] = _text(network, text, max_length)
    examples = dataclasses.replace(examples, limit=limit)
    loops = loops or examples.loops or network.loops
    require(
        loops > 1,
        "This model runs one loop, so it has no depths to compare. Set loops (--loops) to 2 or "
        "more.",
    )
    require(
        loops <= MOST_LOOPS // REACH,
        f"loops={loops} is past the limit of {MOST_LOOPS // REACH:,} for a diagnosis, because a "
        f"diagnosis also runs the model for {REACH} times that many loops. Lower it.",
    )
    passes = Passes(network, loops)
    _, first = next(examples.batches(passes.shards))
    network.check(first, loops)

    with owning(folder):
        _require_replaceable(folder)  # Another command may have come and gone since.
        survey, sample, lens = Survey(passes, first, examples.is_text), list[Any](), None
        last_cache = LastCache(passes, first, examples.is_text)
        experts = ExpertUse(passes) if passes.config and passes.config.experts else None
        batches = examples.batches(passes.shards)
        count = sum(1 for _ in examples.batches(passes.shards))  # far quicker than running them
        bar = tqdm(batches, "Reading", count, leave=False, disable=None, unit="batch")
        for half, batch in bar:
            every = survey.add(batch)
            last_cache.add(batch, at_depth(every, loops))
            if experts:
                experts.add(batch)
            if not sample and batch["weights"].ndim == 2:
                lens = Lens(batch, every, loops)
            if half == CHOOSING and len(sample) < CHOOSING_BATCHES:
                sample.append((batch, copy.deepcopy(at_depth(every, loops))))  # not views of all
        require(
            math.isfinite(survey.by_loop[loops - 1].loss),
            f"The model's loss at {loops} loops is not finite. Try fewer loops, or other weights.",
        )
        log.info("Choosing a policy on one half, to verify it on the other.")
        finalists = Search(passes, sample, examples.is_text, tolerance).finalists(DELAYS)
        advice = advise(passes, examples, finalists, tolerance)

        rows = [*survey.rows(tolerance), *last_cache.rows(), *advice.rows()]
        rows += [row for part in (lens, experts) if part for row in part.rows()]
        rows = [{**row, **settings} for row in rows]
        hardware = hardware_of(passes.mesh)
        conditions = dict.fromkeys(row["condition"] for row in rows)
        results = Results(rows, [RunStatus(c, 0, "finished", hardware) for c in conditions], None)
        write_policy(folder / POLICY_FILE, advice.policy)
        results.write_csv(folder / "results.csv")
        page = Page(f"Diagnosis of {name}" if name else "Diagnosis", results, folder)
        report = Report(page, results, survey, examples.is_text, tolerance)
        report.compute(lens)
        report.retain()
        report.reuse()
        report.geometry()
        if experts:
            report.experts(experts)
        report.cache(last_cache)
        report.what_to_run(advice)
        if settings:
            page.text(describe_settings(settings))
        return page.publish()


def _text(network: Network, text: Any, max_length: int | None) -> tuple[Examples, int]:
    model = language_model(network)
    length = window_length(model, max_length or min(model.config.context, sources.USUAL_LENGTH))
    read = sources.of_text if sources.names_files(text) else sources.of_ids
    return read(model, text, length), length


def _require_replaceable(folder: Path) -> None:
    """Only an earlier diagnosis may be replaced."""
    if has_policy := (folder / POLICY_FILE).exists():
        read_policy(folder / POLICY_FILE)
    # A policy may have been copied beside a study's results.
    is_ours = has_policy and not (folder / "runs").exists()
    require_nothing_lost(folder, REPORT_FILES, "a diagnosis", is_ours)
