import math

import numpy as np
import pytest
from scipy import stats

from loopjax import Results, UserError
from loopjax.report.claims import Claim, compare, differences, interval, verdict
from loopjax.report.results import RunStatus


def scores(values, status="finished"):
    values = values if isinstance(values, dict) else dict(enumerate(values))
    rows = [{"condition": "c", "seed": s, "metric": "m", "value": v} for s, v in values.items()]
    return Results(rows, [RunStatus("c", seed, status) for seed in values], None)


def test_verdicts_are_those_of_a_paired_t_test():
    rng, seen = np.random.default_rng(0), set()
    for seeds in (2, 3, 5) * 20:
        a, b = rng.normal(rng.normal(0, 2), 1, seeds), rng.normal(size=seeds)
        test, gaps = stats.ttest_rel(a, b), differences(scores(a), scores(b))
        np.testing.assert_allclose(interval(gaps), test.confidence_interval(0.9))
        sure = "held" if test.statistic > 0 else "not held"
        assert verdict(gaps) == (sure if test.pvalue < 0.1 else "inconclusive")
        seen.add(verdict(gaps))
    assert len(seen) == 3


def test_seeds_are_paired_and_a_run_that_did_not_learn_counts():
    a = scores({0: 0.21, 1: 0.52, 2: 0.915, 3: 0.0, 4: math.nan}, "did not learn")
    b = scores({2: 0.9, 1: 0.5, 0: 0.2, 4: 0.1})
    claim = compare("A wins", "yes", a, b, floor=scores([0.1, 0.2]), style=".1%")
    ours = "54.8% against 53.3% (difference +0.7% to +2.3%)"
    assert claim == Claim("A wins", "yes", ours, "15.0%", 3, "held")
    assert compare("", "", a, b, expect="lower").verdict == "not held"
    assert compare("", "", 0.1, b, expect="lower").seeds == 4


@pytest.mark.parametrize(
    ("gaps", "within", "expected"),
    [
        ([], None, "not run"),
        ([9.0], None, "inconclusive"),
        ([0.0], 1.0, "inconclusive"),
        ([0.0, 0.0, 0.0], None, "not held"),
        ([0.1, -0.1, 0.0], 0.2, "held"),
        ([0.5, -0.5, 0.0], 0.2, "inconclusive"),
        ([-0.5, -0.6, -0.7], 0.2, "not held"),
    ],
)
def test_edges(gaps, within, expected):
    assert verdict(gaps, within) == expected


def test_a_careless_comparison_is_refused():
    one = scores([1.0])
    assert compare("A", "B", one, scores({})) == Claim("A", "B", verdict="not run")
    with pytest.raises(UserError, match="one row for each seed"):
        compare("", "", Results(one.rows * 2, one.runs, None), one)
    with pytest.raises(UserError, match="within"):
        compare("", "", one, one, within=0.1)
