"""What can be checked without a transformer: sums, verdicts, the search and the windows."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopjax
from loopjax.analysis.diagnosis import advice, examples, search
from loopjax.analysis.diagnosis.metrics import RunningMetrics
from loopjax.analysis.diagnosis.motion import fate
from loopjax.analysis.diagnosis.survey import delays_to_try
from loopjax.data.tokenizer import Tokenizer
from loopjax.generation.policy import Policy
from loopjax.halting.readouts import READOUTS
from loopjax.model.predictions import Prediction

from ..memory import peak_bytes

BYTES = SimpleNamespace(tokenizer=Tokenizer.load("bytes"), check=lambda batch, loops: None)
BATCH = {"weights": np.ones((16, 1)), "live": np.ones((16, 1), bool)}


def losing(loss):
    return Prediction(None, None, np.broadcast_to(loss, (16, 1)), np.ones((16, 1), bool))


def test_metrics_over_batches_give_the_mean_and_standard_error_of_all_rows():
    harms, metrics = (
        np.random.default_rng(0).normal(0.1, 0.2, (3, 16, 1)),
        RunningMetrics(is_text=True),
    )
    for harm in harms:
        metrics.add(BATCH, losing(2 + harm), losing(2.0), 3)
    assert (metrics.rows, metrics.depth) == (48, 3)
    assert metrics.cost == pytest.approx(harms.mean() / 2)
    assert metrics.error == pytest.approx(harms.std(ddof=1) / np.sqrt(48) / 2)


@pytest.mark.parametrize(
    ("path", "trained", "expected"),
    [
        (lambda t: 1 - 0.8**t, 8, "converges"),
        (lambda t: 1 - 0.01**t, 8, "stalls"),
        (lambda t: t, 8, "drifts"),
        (np.log1p, 8, "drifts"),
        (lambda t: 3 + (-1) ** t, 8, "drifts"),
        (lambda t: np.where(t < 20, t, np.nan), 8, "drifts"),
        (lambda t: 1 - 0.8**t, 32, "stalls"),
        (lambda t: t, 32, None),
    ],
)
def test_the_fate_of_known_paths(path, trained, expected):
    states = path(np.arange(33))
    steps = np.abs(np.diff(states))
    assert fate({"step_length": steps, "relative_step": steps / states[1:]}, trained) == expected


def test_steps_of_the_size_of_bfloat16s_rounding_are_rest():
    steps = np.maximum(0.7 ** np.arange(32), 0.004)
    means = {"step_length": steps, "relative_step": steps}
    assert (fate(means, 8), fate(means, 8, 2**-7)) == ("drifts", "converges")


def test_delays_stop_short_of_running_every_loop():
    assert delays_to_try(2) == [0]
    assert delays_to_try(32) == [*range(9), 12, 18, 27]


class Scripted:
    """Each readout's depth and harm are known functions of its threshold and delay."""

    loops, shards, config, model = 8, 1, None, SimpleNamespace(shares_prefix=False)
    readouts = (READOUTS["gate"], READOUTS["top1"])

    def __init__(self, cheapest):
        self.cheapest = cheapest

    def outcome(self, policy):
        if policy.readout is None:
            return policy.loops, 0.0 if policy.loops >= 7 else 1.0
        depth = min(8, 1 + policy.delay + 7 * policy.threshold)
        return depth, 0.0 if depth >= self.cheapest[policy.readout][policy.delay] else 1.0

    def under(self, batch, policy):
        depth, harm = self.outcome(policy)
        return losing(1 + harm), np.full((16, 1), depth)


@given(st.lists(st.floats(1, 8), min_size=4, max_size=4))
def test_the_search_finds_the_depth_that_trying_everything_finds(least):
    passes = Scripted({"gate": least[:2], "top1": least[2:]})
    found = search.Search(passes, [(BATCH, losing(1.0))] * 2, True, 0.01).finalists((0, 1))
    every = [Policy(loops) for loops in range(1, 8)] + [
        Policy(8, readout.name, threshold, delay)
        for readout, grid in search.threshold_grids(passes, BATCH).items()
        for threshold in grid
        for delay in (0, 1)
    ]
    best = min(depth for depth, harm in map(passes.outcome, every) if not harm)
    assert found[0].metrics.depth == pytest.approx(best) and found[-1].policy == Policy(7)


@pytest.mark.parametrize(
    ("speed_ups", "verified_from", "expected"),
    [
        ([2, 3, 2], 3, "top1"),
        ([1, 2, 2], 3, "gate"),
        ([1, 1], 3, None),
        ([2, 2, 2], 6, None),
        ([2, 2, 1], 3, None),
    ],
)
def test_advice_is_the_shallowest_that_is_faster_if_it_holds(
    monkeypatch, speed_ups, verified_from, expected
):
    passes = Scripted({"gate": [verified_from], "top1": [verified_from]})
    monkeypatch.setattr(advice, "_speed_up", lambda *_: speed_ups.pop(0))
    metrics, stream = RunningMetrics(False), SimpleNamespace(half=lambda *_: [BATCH], is_text=False)
    metrics.add(BATCH, losing(1.0), losing(1.0))
    monkeypatch.setattr(search, "RunningMetrics", lambda _: RunningMetrics(is_text=True))
    trials = [search.Trial(Policy(8, name, 0.5), metrics) for name in ("top1", "gate")]
    assert advice.advise(passes, stream, trials, 0.01).policy.readout == expected


def test_timing_has_no_spare_rows_for_an_exit_to_skip():
    batch = {"live": np.array([[1, 1], [1, 0], [0, 0]], bool), "inputs": np.array([7, 8, 0])}
    assert advice._filled(batch)["inputs"].tolist() == [7, 8, 7]


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=60))
def test_each_token_of_a_text_is_scored_once_and_the_halves_alternate(tmp_path_factory, text):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_bytes(b"a" + text.encode())
    halves = [
        [row[keep] for b in batches for row, keep in zip(b["targets"], b["live"], strict=True)]
        for batches in (examples.of_text(BYTES, file, 7).half(half, 1) for half in (0, 1))
    ]
    scored = np.concatenate([row for pair in zip(*halves, strict=True) for row in pair])
    assert scored.tolist() == [*b"a", *text.encode(), 256]
    assert len(halves[1][0])


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr("loopjax.data.tokenizing._BATCH_CHARACTERS", 1 << 16)

    def peak(size):
        def read(attempt):
            batches = examples.of_text(BYTES, tmp_path / "text.txt", 1024).batches(1)
            assert sum(batch["live"].sum() for _, batch in batches) == size + 1

        (tmp_path / "text.txt").write_text("word " * (size // 5))
        return peak_bytes(read)

    assert peak(4_000_000) < 1.5 * peak(400_000)


@pytest.mark.parametrize("ids", [[], [1], [[1, 2], []], [1.0, 2.0], [[1, [2]]], {"a": 1}, 3, b"ab"])
def test_what_is_not_token_ids_is_refused(ids):
    with pytest.raises(loopjax.UserError, match="Token ids are a list"):
        examples.of_ids(BYTES, ids, 8)
