"""One model by budget, by schedule, and from inside. See docs/reference/metrics.md."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import ArrayLike, Float
from ml_collections import ConfigDict

import loopjax
from loopjax.analysis.diagnosis.passes import Passes
from loopjax.config.run import parse_config
from loopjax.errors import require
from loopjax.evaluation.benchmarks.metrics import exponential
from loopjax.generation.policy import Policy
from loopjax.layers.parameters import count_parameters
from loopjax.model.network import Batch
from loopjax.parallel.batches import place_batch
from loopjax.parallel.placement import mesh_of
from loopjax.report.results import Row
from loopjax.settings import AtLeastOne, Settings, build
from loopjax.training.objectives.last_loop import last_loop_terms
from loopjax_experiments.common.benchmarks import benchmark_rows, check_benchmarks, task_name
from loopjax_experiments.common.lookups import accuracy_rows
from loopjax_experiments.common.text import guess_rows, validation_batches
from loopjax_experiments.elastic.schedules import every_schedule, is_coarse_first, label

MOST_SCHEDULES = 2000
MEANS = {"benchmark/acc": "mean_accuracy", "benchmark/guess": "mean_guess"}
GEOMETRY = {
    "curvature": loopjax.curvature,
    "anisotropy": loopjax.anisotropy,
    "entropy": loopjax.entropy,
}


@jax.jit
def summed_loss(model: loopjax.Network, batch: dict, plan: loopjax.Plan) -> jax.Array:
    return last_loop_terms(model, batch, plan)["loss"][0]


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    section = "measure"

    budgets: tuple[int, ...]
    schedule_tokens: AtLeastOne
    geometry_tokens: AtLeastOne
    hard_lookups: AtLeastOne

    @classmethod
    def of(cls, options: ConfigDict) -> "Options":
        return build(cls, cls.section, {key: options[key] for key in cls.__annotations__})

    def schedule_budgets(self, loops: int) -> list[int]:
        usual = (b for b in headline_budgets(loops) if 1 < _choices(loops, b) <= MOST_SCHEDULES)
        return sorted(set(self.budgets)) or list(usual)


def _choices(loops: int, budget: int) -> int:
    return math.comb(loops - 1, budget - 1)


def headline_budgets(loops: int) -> list[int]:
    """All of the trained loops, a half and a quarter."""
    return list(dict.fromkeys(max(1, loops // divisor) for divisor in (1, 2, 4)))


def check(config: ConfigDict, options: ConfigDict) -> None:
    require(
        config.task.kind == "text", "The elastic study sets its own tasks: leave task.kind unset."
    )
    loops = config.model.loops
    for budget in Options.of(options).schedule_budgets(loops):
        require(
            1 < budget < loops,
            f"measure.budgets must lie between 2 and {loops - 1}, where there is a choice of "
            f"schedule, but has {budget}.",
        )
        count = _choices(loops, budget)
        require(
            count <= MOST_SCHEDULES,
            f"{budget} steps of {loops} have {count:,} schedules, and the limit is "
            f"{MOST_SCHEDULES:,}. Name smaller budgets in measure.budgets.",
        )
    check_benchmarks(config, options)


def measure(model: loopjax.LoopedTransformer, run: loopjax.Run) -> Iterator[Row]:
    passes, options = model.config.block_passes, Options.of(run.options)
    last = loopjax.read_metrics(run.folder)[-1]
    yield {"metric": "learned", "value": last["valid/loss"] < math.log(model.config.vocab_size)}
    yield {"metric": "parameters", "value": count_parameters(model)}
    budgets, tokens = (
        headline_budgets(model.loops),
        max(options.schedule_tokens, options.geometry_tokens),
    )
    if run.config.task.kind == "text":
        yield from guess_rows(model, run)
        scores = list(benchmark_rows(model, run, budgets))
        scores = [*scores, *mean_accuracies(scores)]
        batches = list(validation_batches(model, run, tokens))
    else:
        task = parse_config(run.config).make_task()
        yield {"metric": "guess_perplexity", "value": math.exp(task.floors()[1])}
        batches = list(task.validation_batches(run.config.train.batch_size))
        scores = list(_hard_accuracies(model, batches, run, budgets))
    by_budget = itertools.chain(_logged(last, model.loops), scores)
    yield from ({**row, "block_passes": passes(row["loop"])} for row in by_budget)
    if model.loops == 1:
        return
    yield from _geometry(model, batches, options.geometry_tokens)
    if model.config.reads_schedule:
        batches = batches[: math.ceil(options.schedule_tokens / batches[0]["weights"].size)]
        for budget in options.schedule_budgets(model.loops):
            yield from _schedules(model, batches, budget)


def _logged(last: Row, loops: int) -> Iterator[Row]:
    for loop in range(1, loops + 1):
        loss = last[f"valid/loss_at_{loop}"]
        values = {"loss": loss, "perplexity": exponential(loss, None)[0]}
        if (bits := last.get(f"valid/bits_per_byte_at_{loop}")) is not None:
            values["bits_per_byte"] = bits
        yield from ({"metric": name, "value": v, "loop": loop} for name, v in values.items())


def _hard_accuracies(
    model: loopjax.LoopedTransformer, batches: list[Batch], run: loopjax.Run, budgets: list[int]
) -> Iterator[Row]:
    passes = Passes(model, model.loops)
    for budget in budgets:
        for row in accuracy_rows(passes, Policy(budget), batches, run):
            if row["metric"] == "hard_accuracy":
                yield {**row, "loop": budget}


def mean_accuracies(scores: list[Row]) -> Iterator[Row]:
    """Over the benchmarks at each budget. ARC's two parts count as one, as in the paper's ten."""
    groups: dict[tuple[str, int], dict[str, list[float]]] = {}
    for row in scores:
        if (metric := MEANS.get(row["metric"])) is not None:
            name = task_name(row["task"])
            own = groups.setdefault((metric, row["loop"]), {})
            own.setdefault("arc" if name.startswith("arc_") else name, []).append(row["value"])
    for (metric, loop), own in groups.items():
        value = np.mean([np.array(values, float).mean() for values in own.values()])
        yield {"metric": metric, "value": value, "loop": loop}


def _schedules(
    model: loopjax.LoopedTransformer, batches: list[Batch], budget: int
) -> Iterator[Row]:
    mesh, tokens = mesh_of(model), sum(batch["weights"].sum() for batch in batches)
    placed, losses = [place_batch(batch, mesh) for batch in batches], {}
    with jax.set_mesh(mesh):
        for schedule in every_schedule(model.loops, budget):
            plan = loopjax.Plan.from_schedule([n / model.loops for n in schedule], model.loops)
            losses[schedule] = sum(float(summed_loss(model, b, plan)) for b in placed) / tokens
    for rank, schedule in enumerate(sorted(losses, key=losses.__getitem__), 1):
        at = {"loop": budget, "schedule": label(schedule), "rank": rank}
        yield {"metric": "schedule_loss", "value": losses[schedule], **at}
    gains = [losses[s[::-1]] - losses[s] for s in losses if is_coarse_first(s)]
    yield {"metric": "coarse_first_gain", "value": np.mean(gains), "loop": budget}
    yield {"metric": "coarse_first_wins", "value": np.mean(np.greater(gains, 0)), "loop": budget}


def _geometry(model: loopjax.LoopedTransformer, batches: list[Batch], tokens: int) -> Iterator[Row]:
    """On whole sequences of validation text, through a run at the trained depth."""
    whole = np.concatenate([b["inputs"][b["weights"].all(1)] for b in batches])
    inputs = whole[: math.ceil(tokens / whole.shape[1])]
    if not len(inputs):
        return
    states = model(inputs, observe=loopjax.Trace()).observed
    yield from _shapes(states)
    noise = np.random.default_rng(0).standard_normal(states.shape, np.float32)
    yield from ({**row, "metric": f"noise/{row['metric']}"} for row in _shapes(noise))


def _shapes(states: Float[ArrayLike, "loops rows length width"]) -> Iterator[Row]:
    states = np.asarray(states)
    for loop, state in enumerate(states, 1):
        for name, function in GEOMETRY.items():
            yield {"metric": name, "value": function(state).mean(), "loop": loop}
    vectors = states.reshape(len(states), -1, states.shape[-1])
    for loop in range(2, len(states)):
        path = vectors[loop - 2 : loop + 1].swapaxes(0, 1)
        yield {"metric": "loop_curvature", "value": loopjax.curvature(path).mean(), "loop": loop}
    for a, b in itertools.product(range(len(states)), repeat=2):
        at = {"loop": a + 1, "other_loop": b + 1}
        yield {"metric": "cka", "value": loopjax.cka(vectors[a], vectors[b]), **at}
