"""The page of a diagnosis: an answer to each question, or why it has none."""

import math
from collections.abc import Sequence

from loopjax.analysis.diagnosis import expert_use
from loopjax.analysis.diagnosis.advice import FASTER, Advice, Timed
from loopjax.analysis.diagnosis.expert_use import BY_CHANCE, ROUTED, ExpertUse
from loopjax.analysis.diagnosis.last_cache import LastCache
from loopjax.analysis.diagnosis.lens import Lens
from loopjax.analysis.diagnosis.motion import MEASURES
from loopjax.analysis.diagnosis.survey import CACHED, EXITED, FROZEN, PLAIN, Survey
from loopjax.halting.readouts import READOUTS
from loopjax.model.readout_scores import refusal
from loopjax.report.names import in_words
from loopjax.report.page import Page
from loopjax.report.results import Results, Row


class Report:
    def __init__(
        self, page: Page, results: Results, survey: Survey, is_text: bool, tolerance: float
    ) -> None:
        self.page, self.results, self.survey, self.is_text = page, results, survey, is_text
        self.plain, self.loops = self._part(results.where(condition=PLAIN).rows), survey.loops
        self.tolerance, self.allowed = tolerance, self._cost(tolerance).lstrip("+-")
        self.marks = {"trained": self.loops} if survey.deepest > self.loops else None

    def compute(self, lens: Lens | None) -> None:
        first, full = self.survey.by_loop[0], self.survey.by_loop[self.loops - 1]
        self._answer(
            "Compute",
            f"from 1 loop to {self.loops}, loss goes from {first.loss:.3f} to {full.loss:.3f} nats "
            f"and accuracy from {first.accuracy:.1%} to {full.accuracy:.1%}. On average, a "
            f"prediction arrives at loop {self._value('mean_arrival'):.2f}.",
        )
        if seen := self.survey.with_hindsight:
            self._answer(
                "Routing",
                f"these figures route each token by what came before it. If the routers may see "
                f"later tokens, as in training, loss is {seen.loss:.3f} against {full.loss:.3f}.",
            )
        caption = (
            "A falling loss means that the model uses its loops. A prediction arrives at the last "
            "loop that changes it."
        )
        if not self.survey.passes.model.shares_prefix:
            caption += (
                " In this model each depth is a run of its own, and not part of a longer one."
            )
        self._by_loop("compute", ("loss", "accuracy", "arrival_share"), 1, self.loops, caption)
        if lens:
            lens.show(self.page, self.survey.passes.model.tokenizer)

    def retain(self) -> None:
        if reason := self.survey.no_retention:
            return self._answer("Retain", f"this has no meaning here, since {reason}.")
        full, last = self.survey.by_loop[self.loops - 1], self.survey.by_loop[-1]
        text = (
            f"At {self.survey.deepest} loops, loss is {last.loss:.3f} against {full.loss:.3f}, and "
            f"accuracy {last.accuracy:.1%} against {full.accuracy:.1%}."
        )
        if lost := self.plain.where(metric="lost_share").values():
            verdict = "retains" if self._value("retains") else "does not retain"
            text = (
                f"the model {verdict} its answers. {text} Of the answers that are right at loop "
                f"{self.loops}, {lost[-1]:.1%} are lost by then, and {max(lost):.1%} at the worst."
            )
        else:
            text = f"no answer is right at loop {self.loops}, so none can be lost. {text}"
        self._answer("Retain", text)
        metrics = "loss", "accuracy", "lost_share"
        caption = "Loops past the full depth. Flat lines mean that the model keeps its answers."
        self._by_loop("retain", metrics, self.loops, self.survey.deepest, caption)

    def reuse(self) -> None:
        if reason := self.survey.no_reuse:
            return self._answer("Reuse", f"this has no meaning here, since {reason}.")

        def verdict(form: str) -> str:
            [safe] = self.results.where(condition=form, metric="safe_delay").values()
            return f"{self._cost(self.survey.stopped[form, 0].cost)}, and {_when_safe(safe)}"

        text = f"freezing each position when its prediction arrives gives {verdict(FROZEN)}. "
        text += f"Exiting gives {verdict(EXITED)}. " if EXITED in self.survey.forms else ""
        control = self._cost(self.survey.stopped[CACHED, 0].cost)
        text += f"The control, which keeps only the prediction, gives {control}. "
        self._answer("Reuse", f"{text}Up to {self.allowed} counts as safe.")
        stopped = self._part(
            [row for row in self.results.rows if row["condition"] in self.survey.forms]
        )
        control = "while its state runs on, so the gap from that line is the harm done to others."
        if not self.survey.passes.model.shares_prefix:
            control = "from a run in which every layer of every position has that many loops."
        self.page.curves(
            "reuse",
            {
                in_words(name): stopped.where(metric=name)
                for name in ("loss", "accuracy", "mean_depth")
            },
            "delay",
            caption="Each position stops so many loops after its arrival, which only a whole run "
            "can tell. Frozen, it holds its state and still runs its layers. Exited, it runs none, "
            "and serves its last keys and values. Cached, it keeps its prediction " + control,
        )

    def geometry(self) -> None:
        step = self.plain.where(metric="relative_step").values()
        turn = self.plain.where(metric="turn_cosine").values()[-1]
        sizes = f"A step is {step[self.loops - 1]:.2%} of the state's length at loop {self.loops}"
        sizes += f", and {step[-1]:.2%} at loop {len(step)}." if self.marks else "."
        way = "on in one direction" if turn > 0.5 else "back and forth" if turn < -0.5 else "about"
        fates = {
            "stalls": "the state stalls: the second half of its loops hardly moves it.",
            "converges": "the state converges.",
            "drifts": f"the state drifts: it keeps moving {way}.",
        }
        if not math.isfinite(step[-1]):
            fates["drifts"], sizes = "the state drifts, until it overflows.", ""
        untold = (
            "the state does not stall. Whether it converges or drifts has no meaning here, since "
            f"{self.survey.no_retention}."
        )
        text = next((text for name, text in fates.items() if self._value(name)), untold)
        self._answer("Geometry", f"{text} {sizes}".strip())
        self.page.curves(
            "geometry",
            {in_words(name): self.plain.where(metric=name) for name in MEASURES},
            "loop",
            caption="Steps that shrink towards zero mean that the state settles. The turn is the "
            "cosine between one step and the one before, so it is 1 on a straight path. All are "
            "means over positions.",
            marks=self.marks,
        )

    def experts(self, use: ExpertUse) -> None:
        if use.reason:
            return self._answer("Experts", f"this has no meaning here, since {use.reason}.")
        met, changed = (self._part(self.results.where(metric=x).rows) for x in expert_use.MEASURES)
        ours, by_chance = (met.where(condition=x).values()[-1] for x in (ROUTED, BY_CHANCE))
        self._answer(
            "Experts",
            f"in {self.loops} loops, a token meets {ours:.1f} of a layer's {use.experts} experts. "
            f"It would meet {use.chosen} if it always kept its first ones, and {by_chance:.1f} if "
            f"each loop chose at random. From one loop to the next, "
            f"{changed.where(condition=ROUTED).mean():.0%} of its experts change.",
        )
        self.page.curves(
            "experts",
            {"experts met so far": met, "share that changed": changed},
            "loop",
            caption="These are means over the tokens and over the layers of the loop.",
        )

    def cache(self, last: LastCache) -> None:
        if last.reason:
            return self._answer("Cache", f"this has no meaning here, since {last.reason}.")
        cost, error = last.metrics.cost, last.metrics.error
        verdict = "not safe"
        if cost <= self.tolerance:
            verdict = "safe" if cost + 2 * error <= self.tolerance else "not surely safe"
        self._answer(
            "Cache",
            f"keeping only the last loop's keys and values (--cache-sharing last) gives "
            f"{self._cost(cost)}, with a standard error of {self._cost(error).lstrip('+-')} over "
            f"{last.metrics.rows} rows. That is {verdict}. At {last.length:,} tokens the cache "
            f"shrinks to {last.share:.0%} of its size.",
        )
        config = self.survey.passes.config
        if config and config.cache_sharing == "last":
            self.page.text(
                "This model generates with that cache. The other answers read each row as a prompt."
            )

    def what_to_run(self, advice: Advice) -> None:
        none = "no policy is both safe and faster, so policy.json runs every loop."
        if advice.verified:
            policy, metrics, _, speed_ups = advice.verified
            speeds = " and ".join(f"{ratio:.2f}x in {job}" for job, ratio in speed_ups.items())
            text = f"use {policy}, as policy.json says."
            text = text if advice.recommends else f"{none} The choice, {policy}, did not hold."
            text += (
                f" On the half of the data that did not choose it, it gives "
                f"{self._cost(metrics.cost)}, where {self.allowed} is allowed, at a mean depth of "
                f"{metrics.depth:.2f} of {self.loops}. The speed-up is {speeds}."
            )
        elif advice.finalists:
            text = f"{none} Those that are within {self.allowed} are not {FASTER}x as fast."
        else:
            text = f"{none} None that saves a loop is surely within {self.allowed}."
        self._answer("What to run", text)
        config = self.survey.passes.config
        if not self.survey.passes.readouts:
            reason = config and refusal(config, READOUTS["fixed"])
            self.page.text(f"Only plain depths were tried. {reason or 'Exits need a transformer.'}")
        if advice.finalists:
            jobs = [f"{job} speed-up" for job in advice.finalists[0].speed_ups]
            header = ["finalist, on the half that chose it", "mean depth", "cost", "FLOPs", *jobs]
            self.page.table(header, map(self._cells, advice.finalists))

    def _cells(self, finalist: Timed) -> list[str]:
        policy, metrics, flops, speed_ups = finalist
        share = "not known" if flops is None else f"{flops:.0%}"
        cells = [str(policy), f"{metrics.depth:.2f}", self._cost(metrics.cost), share]
        return cells + [f"{ratio:.2f}x" for ratio in speed_ups.values()]

    def _answer(self, question: str, text: str) -> None:
        self.page.finding(f"{question}: {text}")
        self.page.heading(question)
        self.page.text(text[0].upper() + text[1:])

    def _by_loop(
        self, name: str, metrics: tuple[str, ...], first: int, last: int, caption: str = ""
    ) -> None:
        part = self._part([row for row in self.plain.rows if first <= row.get("loop", 0) <= last])
        panels = {
            in_words(metric): own for metric in metrics if (own := part.where(metric=metric)).rows
        }
        self.page.curves(name, panels, "loop", caption=caption)

    def _part(self, rows: Sequence[Row]) -> Results:
        names = {row["condition"] for row in rows}
        return Results(rows, [run for run in self.results.runs if run.condition in names], None)

    def _value(self, metric: str) -> float:
        return next(iter(self.plain.where(metric=metric).values()), 0)

    def _cost(self, cost: float) -> str:
        return f"{cost:+.2%} loss" if self.is_text else f"{0 - 100 * cost:+.1f} points of accuracy"


def _when_safe(delay: float) -> str:
    if math.isnan(delay):
        return "no delay makes it safe"
    return f"it is safe {delay:g} loop{'s' * (delay > 1)} later" if delay else "that is safe"
