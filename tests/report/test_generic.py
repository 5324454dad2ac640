import math
import re

import pytest

import loopjax
from loopjax.report.generic import report_metrics
from loopjax.report.results import RunStatus


@pytest.mark.parametrize(
    ("metric", "scores", "said"),
    [
        (
            "valid/loss",
            [[3, 4], [1, 2]],
            "Validation loss is lowest for b, at 1.5 .* Each of its 2",
        ),
        ("accuracy", [[2, 5], [1, 3]], "Accuracy is highest for a, .* overlap those of b"),
        ("accuracy", [[2], [1]], "may be chance"),
        ("accuracy", [[1, 1], [1, 1]], "They tie"),
        ("accuracy", [[5, 4, math.nan], [1, 2]], "leaves out 1 of its runs"),
        ("score", [[3, 4], [1, 2]], "^$"),
    ],
)
def test_the_best_condition_is_named_no_more_surely_than_seeds_allow(
    tmp_path, metric, scores, said
):
    rows = [
        {"condition": name, "seed": seed, "metric": metric, "value": value}
        for name, values in zip("ab", scores, strict=True)
        for seed, value in enumerate(values)
    ]
    runs = [RunStatus(row["condition"], row["seed"], "finished") for row in rows]
    results = loopjax.Results(rows, runs, None)
    report_metrics(results, page := loopjax.Page("", results, tmp_path))
    assert re.search(said, "".join(page.statements))
