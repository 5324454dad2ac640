"""The memory study's page. Every statement on it is computed from the results."""

import itertools

from loopjax.report import figures
from loopjax.report.claims import NOT_RUN, by_seed
from loopjax.report.page import Page
from loopjax.report.results import Results
from loopjax_experiments.common.tasks import results_on
from loopjax_experiments.memory import pair
from loopjax_experiments.memory.claims import ACCURACY, PUBLISHED_ONSET, claims
from loopjax_experiments.memory.measure import BANKS, MOVED, SOLVED

# The paper's table: maths bits per byte and commonsense accuracy, from a third party's notes.
PUBLISHED = {
    "base": ("2.163", "47.7%"),
    "loop3": ("1.687", "50.1%"),
    "loop5": ("", ""),
    "loop7": ("1.659", ""),
    "deep": ("1.801", "52.3%"),
    "open": ("1.616", "51.1%"),
    "balanced": ("", ""),
    "closed": ("", ""),
    "wide": ("", ""),
    "deep_wide": ("1.761", "53.5%"),
}
MEANINGS = {
    "base": "A plain transformer with as many parameters as loop3",
    "base_plain": "As base, without step scales",
    **{f"loop{n}": f"Each layer runs up to {n} times, with no memory" for n in (3, 5, 7)},
    "deep": "A deeper plain transformer with the FLOPs of loop3",
    **{
        n: f"loop3 with memory banks, whose gates start {n}" for n in ("open", "balanced", "closed")
    },
    "scalar": "As open, with one number for each gate",
    "wide": "A wider plain transformer with as many parameters as open",
    "deep_wide": "A plain transformer with the FLOPs of open",
    **{f"{n}_published_start": f"As {n}, with step scales from -7" for n in ("loop3", "open")},
}
FLOORS = {
    "bits_per_byte": "guess_bits_per_byte",
    "commonsense_accuracy": "commonsense_guess",
    "olmes_accuracy": "olmes_guess",
}
PUBLISHED_SCALE = -7.0
# What is added, the model without it, and the model with it.
CONTRASTS = (("loops take", "base", "loop3"), ("memory takes", "loop3", "open"))
SIZE = {"parameters": ("parameters", ",.0f"), "FLOPs a token": ("flops", ",.0f")}

# A title for each column, with its metric and format.
Columns = dict[str, tuple[str, str]]


def report(results: Results, page: Page) -> None:
    page.text(
        "Do loops help a model to think, and does memory help it to know? The models are trained "
        "on text, and on a pair of tasks of which one needs steps and the other storage."
    )
    ran = [_on_task(results, task).distinct("condition") for task in ("", *pair.TASKS)]
    page.conditions(MEANINGS, dict.fromkeys(itertools.chain(*ran)))
    page.heading("The paper's claims")
    page.claims(claims(results))
    _movement(results, page)
    text = _on_task(results, "")
    if text.rows:
        page.heading("Language models")
        _papers_table(text, page)
    if (looped := text.where(metric="expected_loops_by_layer")).rows:
        page.heading("Loops and gates by layer")
        _by_layer(text, page, looped.distinct("condition"))
        page.heading("When looping sets in")
        _onset(text, page)
    tasks = {task: _on_task(results, task) for task in pair.TASKS}
    if any(part.rows for part in tasks.values()):
        page.heading("The controlled pair")
        _pair(tasks, page)


def _on_task(results: Results, task: str) -> Results:
    return results_on(results, task, pair.TASKS)


def _cells(results: Results, name: str, columns: Columns) -> list[str]:
    parts = ((results.where(condition=name, metric=m), style) for m, style in columns.values())
    return [part.summary(style) if part.rows else NOT_RUN for part, style in parts]


def _table(
    results: Results, page: Page, title: str, columns: Columns, names: list[str], name: str = ""
) -> None:
    page.table([title, *columns], ([n, *_cells(results, n, columns)] for n in names), name)


def _contrasts(results: Results, page: Page, what: str, metric: str, style: str) -> None:
    own, clauses = results.where(metric=metric).learned(), []
    for added, *names in CONTRASTS:
        before, after = (own.where(condition=name) for name in names)
        if before.rows and after.rows:
            clauses.append(f"{added} it from {before.mean():{style}} to {after.mean():{style}}")
    if clauses:
        page.finding(f"{what}: {', and '.join(clauses)}.")


def _movement(results: Results, page: Page) -> None:
    moved = results.where(metric="moved")
    if not moved.rows:
        return
    page.heading("Did the loops move?")
    still = moved.where(value=0)
    page.finding(
        f"Step scales and expected loops moved in {len(moved.rows) - len(still.rows)} of "
        f"{len(moved.rows)} looped runs."
        + " The rest count as not having learned: train for longer, or raise "
        "optimizer.step_scale_boost." * (still.rows != still.learned().rows)
    )
    start, boost = results.config.model.step_scale, results.config.optimizer.step_scale_boost
    if (start, boost) != (PUBLISHED_SCALE, 1):
        page.text(
            f"Step scales start at {start} before the softplus, and learn at {boost:g} times the "
            f"rate. The paper has {PUBLISHED_SCALE:g}, and the rate of the other weights."
        )
    page.text(
        "Unless it is there to test the paper's start, a looped run is compared only if a step "
        f"scale and a layer's expected loops each changed by at least {MOVED} between the first "
        "and the last row of its log."
    )
    columns = {
        "greatest change of a scale": ("step_scale_change", ".2f"),
        "of a layer's expected loops": ("expected_loops_change", ".2f"),
    }
    _table(results, page, "condition", columns, moved.distinct("condition"))


def _papers_table(text: Results, page: Page) -> None:
    scores = {
        "Validation bits per byte": ("bits_per_byte", ".3f"),
        "Maths bits per byte": ("maths_bits_per_byte", ".3f"),
        "Commonsense accuracy": ("commonsense_accuracy", ".1%"),
        "OLMES accuracy": ("olmes_accuracy", ".1%"),
    }
    floors = (
        format(floor, style) if (floor := text.where(metric=FLOORS.get(metric)).mean()) else ""
        for metric, style in scores.values()
    )
    rows = [
        [name, *_cells(text, name, SIZE | scores), *PUBLISHED.get(name, ("", ""))]
        for name in dict.fromkeys([*PUBLISHED, *text.distinct("condition")])
    ]
    page.table(
        ["model", *SIZE, *scores, "published maths", "published OLMES accuracy"],
        [*rows, ["floor", "", "", *floors, "", ""]],
        "language",
    )
    for title, (metric, style) in scores.items():
        _contrasts(text, page, title, metric, style)
        if not text.where(metric=metric).rows:
            page.finding(f"{title}: {NOT_RUN}.")
    tasks = (
        f"{t} ({text.where(task=t).distinct('items')[0]:,} items)" for t in text.distinct("task")
    )
    page.text(
        f"Scored on: {', '.join(tasks) or 'validation text alone'}. Add "
        "--config.measure.tasks=gsm8k=PATH,piqa=PATH,... to this command to score the trained "
        "models on other files, and --config.conditions=NAME,... to train other rows. The "
        "published figures are for 162M parameters and 13.9B tokens, scored by OLMES. Unless "
        "this study ran at that size, only their order can be compared."
    )


def _by_layer(text: Results, page: Page, names: list[str]) -> None:
    panels = {"Expected loops": text.where(metric="expected_loops_by_layer")}
    panels |= {f"Opening of the {b} gate": text.where(metric=f"{b}_gate_by_layer") for b in BANKS}
    page.curves(
        "by_layer",
        {title: part for title, part in panels.items() if part.rows},
        "layer",
        caption="At the end of training. The paper expects each line to rise towards later layers.",
    )
    columns = {f"with the {bank} gate": (f"{bank}_gate_correlation", "+.2f") for bank in BANKS}
    gated = [name for name in names if set(_cells(text, name, columns)) != {NOT_RUN}]
    if gated:
        _table(text, page, "correlation of expected loops over layers", columns, gated)


def _onsets(own: Results) -> list[float]:
    """A run that only wins back some of the loops that it dropped at first has no onset."""
    gained = by_seed(own.where(metric="loops_gained"))
    onsets = by_seed(own.where(metric="onset_loss"))
    return [loss for seed, loss in onsets.items() if gained.get(seed, 0) >= MOVED]


def _onset(text: Results, page: Page) -> None:
    history = text.where(metric="expected_loops_by_step")
    names = history.distinct("condition")
    colours = dict(zip(text.distinct("condition"), itertools.cycle(figures.COLOURS)))
    with figures.styled():
        figure, all_axes = figures.panels(len(names), columns=3, height=2.6)
        for axes, name in zip(all_axes, names, strict=True):
            for seed in history.distinct("seed"):
                own = history.where(condition=name, seed=seed)
                losses = [row["valid_loss"] for row in own.rows]
                axes.plot(losses, own.values(), ".-", color=colours[name], linewidth=1)
            if onsets := _onsets(text.where(condition=name)):
                figures.mark(axes, sum(onsets) / len(onsets), "onset")
            seeds = len(text.where(condition=name).distinct("seed"))
            title = f"{name}\nlooping sets in at {len(onsets)} of {seeds} seeds"
            axes.set(title=title, xlabel="validation loss (nats a token)", ylabel="expected loops")
            axes.invert_xaxis()
        page.figure(
            "onset",
            figure,
            "A line for each seed, from left to right in training. A rise means more looping.",
        )
    columns = {
        "validation bits per byte": ("bits_per_byte", ".3f"),
        "floor": ("guess_bits_per_byte", ".3f"),
        "greatest change of a scale": ("step_scale_change", ".3f"),
        "expected loops gained": ("loops_gained", "+.2f"),
    }
    _table(text, page, "model", columns, names, "onset")
    page.text(
        "The onset is the first validation at which the expected loops have made a tenth of their "
        f"greatest rise, in a run that ends with at least {MOVED} more than it began with. The "
        f"paper finds it near {PUBLISHED_ONSET} nats for each of GPT-2's "
        "tokens, which cannot be compared with the loss of another tokenizer."
    )


def _pair(tasks: dict[str, Results], page: Page) -> None:
    page.text(
        "A chain of lookups needs steps of computation and little storage, and is scored on the "
        "longer chains of held-out rows. Recalling random facts needs storage and no reasoning, "
        "and is scored on the facts that were trained on."
    )
    if tasks["permutations"].rows:
        page.text(
            "Composing permutations needs steps too. A number of steps is solved if it and all "
            f"fewer reach {SOLVED:.0%} on fresh rows."
        )
    counts = {
        "permutations": {"steps solved": ("steps_solved", ".1f")},
        "facts": {"facts recalled": ("facts_recalled", ",.0f")},
    }
    for task, results in tasks.items():
        if results.rows:
            accuracy = (ACCURACY[task], ".1%")
            columns = SIZE | {"accuracy": accuracy, "floor": ("guess_accuracy", ".1%")}
            columns |= counts.get(task, {})
            _table(results, page, task.title(), columns, results.distinct("condition"), task)
            _contrasts(results, page, f"Accuracy on {task}", *accuracy)
    for task, steps in (("lookups", "lookups"), ("permutations", "steps")):
        if (part := tasks[task].where(metric=f"accuracy_by_{steps}")).rows:
            caption = "A line that stays high for longer takes more steps."
            page.curves(task, {f"Accuracy on {task}": part}, steps, percent=True, caption=caption)
