import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import loopjax
from loopjax import Trajectory, UserError
from loopjax.analysis.thresholds import Point, pareto_front

# Four examples, which become right at loops 1, 2, 3 and never.
RIGHT = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0]], np.float32)
TOP1 = np.array([[0.9, 0.5, 0.4, 0.3], [0.95, 0.8, 0.6, 0.2], [0.99, 0.9, 0.7, 0.1]], np.float32)
KNOWN = Trajectory({"top1": TOP1, "entropy": 1 - TOP1}, RIGHT)


def test_a_unit_stops_at_the_first_loop_past_the_threshold_or_else_the_last():
    assert KNOWN.exits("top1", 0.75).tolist() == [1, 2, 3, 3]
    assert KNOWN.exits("entropy", 0.25).tolist() == [1, 2, 3, 3]
    assert KNOWN.at("top1", 0.55) == (0.55, 0.5, 2.0)
    assert {point.depth for point in KNOWN.sweep("top1")} >= {1, 3}


def test_calibration_finds_the_cheapest_or_the_most_accurate_threshold():
    assert KNOWN.at("top1", KNOWN.calibrate("top1", accuracy=0.75))[1:] == (0.75, 2.25)
    assert KNOWN.at("top1", KNOWN.calibrate("top1", depth=2))[1:] == (0.5, 2.0)
    assert KNOWN.at("oracle", KNOWN.calibrate("oracle", accuracy=0.75))[1:] == (0.75, 1.75)
    assert KNOWN.calibrate("top1", accuracy=0.8) is None
    with pytest.raises(UserError, match="one target"):
        KNOWN.calibrate("top1")
    with pytest.raises(UserError, match="top1"):
        KNOWN.sweep("top2")


def test_no_threshold_parts_scores_that_differ_only_by_rounding():
    first = np.array([0.5, 0.9, np.nextafter(np.float32(0.9), 1), 0.95], np.float32)
    recorded = Trajectory({"top1": np.stack([first, first])}, RIGHT[:2])
    assert [point.depth for point in recorded.sweep("top1")] == [1, 1.25, 1.75, 2]


@given(arrays(np.float32, (3, 4), elements=st.sampled_from([0, 1])))
def test_no_choice_of_exits_beats_the_oracle(right):
    points = pareto_front(Trajectory({}, right).sweep("oracle"))
    assert max(point.accuracy for point in points) == right.max(0).mean()
    for exits in itertools.product(range(3), repeat=4):
        accuracy, depth = right[exits, range(4)].mean(), np.mean(exits) + 1
        assert all(accuracy <= point.accuracy for point in points if depth <= point.depth)


def test_calibration_by_token_trusts_real_exits_over_the_recording():
    def real_exits(readout, threshold):
        """Each exit harms later tokens, which then stay a little longer."""
        recorded = KNOWN.at(readout, threshold)
        early = 3 - recorded.depth
        return Point(threshold, recorded.accuracy - 0.1 * early, recorded.depth + 0.2 * early)

    by_token = dataclasses.replace(KNOWN, real_exits=real_exits)
    assert by_token.run("top1", by_token.calibrate("top1", accuracy=0.75))[1:] == (0.75, 3)
    assert by_token.run("top1", by_token.calibrate("top1", depth=2)).depth <= 2
    assert by_token.run("top1", KNOWN.calibrate("top1", depth=2)).depth > 2
    assert by_token.calibrate("oracle", depth=2) == KNOWN.calibrate("oracle", depth=2)


@pytest.mark.interpreted
def test_a_recordings_real_exits_are_those_of_a_call(random_model):
    model = random_model("ouro")
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(3, 8))
    targets = np.asarray(model(tokens).logits).argmax(-1)
    recording = loopjax.record(model, tokens, targets, readouts=["entropy"])
    threshold = recording.calibrate("entropy", depth=2)
    output = model(tokens, readout="entropy", threshold=threshold)
    right, depth = np.asarray(output.logits).argmax(-1) == targets, float(output.exit_loops.mean())
    assert 1 < depth <= 2
    assert recording.run("entropy", threshold)[1:] == pytest.approx((right.mean(), depth))
