"""The measurements, on a network whose mechanism is known because it is written by hand."""

import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import loopjax
from loopjax.report.results import RunStatus
from loopjax.studies.definition import Design
from loopjax.tasks import mealy
from loopjax_experiments.mealy import PUBLISHED, get_study
from loopjax_experiments.mealy.examples import draw_examples
from loopjax_experiments.mealy.guesser import guessed
from loopjax_experiments.mealy.measure import _freezes_at_appearance

pytestmark = pytest.mark.interpreted

LENGTH = 6


class Relay(loopjax.Network):
    """A pulse moves one position a loop, and answers. Its marker lags the answer by `lag` loops.

    A position's state is (machine state, output, loops since it answered, or -1).
    """

    def __init__(self, lag):
        self.loops, self.lag = LENGTH, lag

    def run(self, batch, plan, edit=None, observe=None):
        first, symbol, after, output = jnp.moveaxis(batch["inputs"], -1, 0)
        is_start = (first >= mealy.START) & (first < mealy.ACTION)

        def step(state, tick):
            before = jnp.roll(state, 1, axis=1)
            match = (first[:, None] - mealy.ROW_STATE == before[..., :1]) & (
                symbol[:, None] - mealy.ROW_INPUT == first[..., None] - mealy.ACTION
            )
            answer = [
                (match * column[:, None]).sum(-1)
                for column in (after - mealy.ROW_NEXT, output - mealy.ROW_OUTPUT)
            ]
            fires = (first >= mealy.ACTION) & (before[..., 2] >= self.lag) & (state[..., 2] < 0)
            aged = state.at[..., 2].add(state[..., 2] >= 0)
            return jnp.where(fires[..., None], jnp.stack([*answer, 0 * first], -1), aged)

        # Output 7 is no answer, so an answer always arrives as a change.
        parts = [jnp.where(is_start, first - mealy.START, 0), 0 * first + 7, 10 * is_start - 1]
        return loopjax.loop(step, jnp.stack(parts, -1), plan, edit, observe)

    def read(self, state, batch):
        return jax.nn.one_hot(state[..., :2], 8)


def measured(folder, lag):
    sizes = {"task.length": LENGTH, "model.loops": LENGTH, "task.read_extra": lag * LENGTH}
    design = Design(get_study("smoke"), sizes)
    (folder / "metrics.jsonl").write_text(json.dumps({"step": 1}) + "\n")
    run = loopjax.Run("relay", 0, design.config, design.options, folder)
    rows = [{"condition": "relay", "seed": 0, **r} for r in design.study.measure(Relay(lag), run)]
    return loopjax.Results(rows, [RunStatus("relay", 0, "finished")], design.config)


def test_a_relay_has_a_diagonal_frontier_that_alone_carries_swaps(tmp_path):
    results = measured(tmp_path, lag=0)
    for row in results.where(metric="endpoint_accuracy").rows:
        assert row["value"] == (row["loop"] >= row["length"])
    assert max(results.distinct("loop")) == 4 * LENGTH
    assert max(results.distinct("length")) == 2 * LENGTH
    for metric in ("frontier_loop", "arrival_loop"):
        assert results.where(metric=metric).values() == [1, 2, 3, 4, 5, 6]
    assert results.where(metric="swap_success").values() == [1]
    assert results.where(metric="swap_continuation_exact").values() == [1]
    # Too early, the vector holds nothing; too late, the pulse has passed.
    assert results.where(metric="off_frontier_swap_success").values() == [0, 0]
    assert results.where(metric="reset_accuracy").values() == [1, 1, 0, 1, 1, 1]
    assert results.where(metric="frozen_accuracy").values() == [1, 1]

    page = loopjax.Page("Relay", results, tmp_path)
    get_study("smoke").report(results, page)
    assert "relay gets 100.0% right" in page.write().read_text()


def test_a_state_that_lags_its_answer_cannot_be_frozen_at_arrival(tmp_path):
    results = measured(tmp_path, lag=1)
    assert results.where(metric="arrival_loop").values() == [1, 3, 5, 7, 9, 11]
    assert results.where(metric="frozen_accuracy").values() == [0, 1]
    assert results.where(metric="prefix_frozen_accuracy").values() == [0, 1]
    assert results.where(metric="cached_accuracy").values() == [1, 1]
    assert results.where(metric="appearance_loop").values() == [1, 3, 5, 7, 9, 11]
    assert results.where(metric="appearance_frozen_accuracy").values() == [0, 1]
    assert results.where(metric="appearance_prefix_frozen_accuracy").values() == [0, 1]
    assert results.where(metric="appearance_cached_exact").values() == [1, 1]


def test_the_cached_control_fails_where_positions_err_on_different_traces():
    right = np.ones((4, 20, 2), bool)
    right[0, 0, 0] = right[0, 1, 1] = False
    bench = SimpleNamespace(exit=4, length=2, delays=[0, 1], position=np.zeros((20, 3), int))
    bench.options, bench.right = SimpleNamespace(learned_accuracy=0.9), lambda edit: right[-1]
    rows = _freezes_at_appearance(bench, right)
    assert [row["value"] for row in rows if row["metric"] == "appearance_cached_exact"] == [0.9, 1]


@pytest.mark.parametrize("size", ["smoke", "demo", "small", "paper"])
def test_every_size_has_seven_valid_conditions(size):
    design = Design(get_study(size), {"seed": 9})
    assert len({design.run_config(name, 9).to_json() for name in PUBLISHED}) == 7
    assert design.asked[0] == ("final_only", 9)


@pytest.mark.slow
def test_a_tiny_model_learns_to_run_machines_that_it_has_not_seen(tmp_path):
    tiny = {"task.length": 1, "model.loops": 1, "model.width": 32, "model.ffn_width": 32}
    tiny |= {"optimizer.learning_rate": 0.01, "train.steps": 300, "mesh.data": 1, "mesh.fsdp": 1}
    model = loopjax.train("mealy:demo", tmp_path, tiny | {"mesh.tensor": 1})
    examples, _ = jax.device_get(draw_examples((4,), (2,), 16, 16, 1, 1, "permutation"))
    tokens, truth = examples.tokens[:, :-1], examples.answers[:, :1]
    right = (np.asarray(model(tokens).logits)[:, -1].argmax(-1) == truth[:, 0]).all(-1)
    assert guessed(tokens, truth).mean() < 0.35 and right.mean() > 0.9
