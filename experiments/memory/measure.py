"""What one model scores, and how it uses loops and memory. See docs/reference/metrics.md."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

import loopjax
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.config.run import TASKS, parse_config
from loopjax.errors import require
from loopjax.generation.policy import Policy
from loopjax.layers.parameters import count_parameters
from loopjax.model.network import Batch
from loopjax.model.token_flops import forward_flops
from loopjax.report.results import Row
from loopjax.tasks.permutations import TEST_ROWS
from loopjax_experiments.common.benchmarks import benchmark_rows, check_benchmarks
from loopjax_experiments.common.lookups import accuracy_rows
from loopjax_experiments.common.text import guess_rows

FACTS_AT_ONCE = 4096
SOLVED = 0.9
# The least change that counts as movement, in a step scale and in a layer's expected loops.
MOVED = 0.05
# Looping has set in when the expected loops have made this share of their rise.
ONSET = 0.1
BANKS = ("local", "global")
PAPERS_PROMPTS = {"format": "olmes", "shots": 5}

_BY_LAYER = re.compile(r"(?P<metric>\w+)/layer_(?P<layer>\d+)(?:_loop_(?P<loop>\d+))?")


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(
        config.task.kind == "text", "The memory study sets its own tasks: leave task.kind unset."
    )
    check_benchmarks(config, options, PAPERS_PROMPTS)


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    config, log = model.config, loopjax.read_metrics(run.folder)
    length = run.config.train.length or config.context
    values = {
        "parameters": count_parameters(model),
        "flops": forward_flops(config, length, model.loops),
        "loss": log[-1]["valid/loss"],
    }
    learned = values["loss"] < math.log(config.classes)
    if "expected_loops" in log[-1] and model.loops > 1:
        by_layer = list(_by_layer(log[-1]))
        yield from by_layer + list(_history(log))
        values |= _correlations(by_layer) | {"onset_loss": onset_loss(log)}
        values["loops_gained"] = log[-1]["expected_loops"] - log[0]["expected_loops"]
        changes = _changes(log[0], log[-1])
        values |= changes | {"moved": min(changes.values()) >= MOVED}
        # Whether they move from the paper's start is what those conditions ask.
        learned &= values["moved"] or run.condition.endswith("published_start")

    if run.config.task.kind == "text":
        values["bits_per_byte"] = log[-1]["valid/bits_per_byte"]
        scores = list(benchmark_rows(model, run))
        yield from scores + list(guess_rows(model, run))
        values |= benchmark_means(scores)
    elif run.config.task.kind == "lookups":
        task = parse_config(run.config).make_task()
        batches = list(task.validation_batches(run.config.train.batch_size))
        yield from accuracy_rows(Passes(model, model.loops), Policy(model.loops), batches, run)
    else:
        right, values["guess_accuracy"] = _right(model, run)
        values["accuracy"] = right.mean()
        if run.config.task.kind == "facts":
            values["facts_recalled"] = right.sum()
        else:
            values["steps_solved"] = np.cumprod(right.mean(0) >= SOLVED).sum()
            for steps, accuracy in enumerate(right.mean(0), 1):
                yield {"metric": "accuracy_by_steps", "value": accuracy, "steps": steps}
    yield from ({"metric": k, "value": v} for k, v in (values | {"learned": learned}).items())


def _by_layer(row: Row) -> Iterator[Row]:
    for key, value in row.items():
        if match := _BY_LAYER.fullmatch(key):
            at = {name: int(match[name]) for name in ("layer", "loop") if match[name]}
            yield {"metric": f"{match['metric']}_by_layer", "value": value, **at}


def _history(log: Sequence[Row]) -> Iterator[Row]:
    for row in log:
        if "valid/loss" in row:
            at = {"step": row["step"], "valid_loss": row["valid/loss"]}
            yield {"metric": "expected_loops_by_step", "value": row["expected_loops"], **at}


def _changes(first: Row, last: Row) -> dict[str, float]:
    changes: dict[str, float] = {}
    for name in ("expected_loops", "step_scale"):
        if keys := [key for key in last if key.startswith(f"{name}/")]:
            changes[f"{name}_change"] = max(abs(last[key] - first[key]) for key in keys)
    return changes


def _correlations(by_layer: list[Row]) -> dict[str, float]:
    """Pearson's, over layers. Two layers always lie on a line, so it takes three."""

    def of(name: str) -> list[float]:
        return [row["value"] for row in by_layer if row["metric"] == f"{name}_by_layer"]

    with np.errstate(invalid="ignore"):
        return {
            f"{bank}_gate_correlation": np.corrcoef(of("expected_loops"), gates)[0, 1]
            for bank in BANKS
            if len(gates := of(f"{bank}_gate")) > 2
        }


def onset_loss(log: Sequence[Row]) -> float:
    """The validation loss at which the expected loops began their greatest rise, or else NaN."""
    history = list(_history(log))
    loops = np.array([row["value"] for row in history])
    risen = loops - np.minimum.accumulate(loops)
    if risen.max() < MOVED:
        return math.nan
    top = int(risen.argmax())
    low = int(loops[:top].argmin())
    return history[low + int(np.argmax(risen[low:] >= ONSET * risen[top]))]["valid_loss"]


def benchmark_means(scores: Sequence[Row]) -> dict[str, float]:
    """Every task with an accuracy counts as commonsense. MATH counts once, without its subjects."""
    accuracy, bits, olmes, guess = (
        {row["task"]: row["value"] for row in scores if row["metric"] == f"benchmark/{metric}"}
        for metric in ("acc", "bits_per_byte", "olmes", "guess")
    )
    subjects = {task for task in bits if task != (whole := _whole_of(task)) and whole in bits}
    maths = [t for t in bits if re.search("math|gsm", t) and t not in {*accuracy, *subjects}]
    groups = {
        "maths_bits_per_byte": [bits[task] for task in maths],
        "commonsense_accuracy": list(accuracy.values()),
        "commonsense_guess": list(guess.values()),
        "olmes_accuracy": list(olmes.values()),
        "olmes_guess": [guess[task] for task in olmes],
    }
    return {name: np.array(values, float).mean() for name, values in groups.items() if values}


def _whole_of(task: str) -> str:
    return re.sub(r"^math/\w+", "math", task)


def _right(model: loopjax.LoopedTransformer, run: loopjax.Run) -> tuple[np.ndarray, float]:
    """Whether each answer is right, as [examples, positions], and a trivial guesser's accuracy."""
    task = parse_config(run.config).task.make(TASKS, batch_size=1, seed=run.seed)
    batches: Sequence[Batch] = (
        list(task.validation_batches(FACTS_AT_ONCE))
        if run.config.task.kind == "facts"
        else [task.test_rows(TEST_ROWS)]
    )
    inputs, targets, answers = (
        np.concatenate([np.asarray(of(b))[b["weights"].all(1)] for b in batches])
        for of in (
            lambda b: b["inputs"],
            lambda b: b["targets"],
            lambda b: model(b["inputs"]).logits.argmax(-1),
        )
    )
    # The commonest answer, or else the last shuffle alone, which is right at the first position.
    guesses = [np.bincount(targets.ravel()).argmax(), *[inputs] * (inputs.shape == targets.shape)]
    return answers == targets, max(np.mean(guess == targets) for guess in guesses)
