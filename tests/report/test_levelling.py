import pytest

from loopjax.report.levelling import is_falling, steps_to_level


def curve(*losses):
    return [(10 * n, loss) for n, loss in enumerate(losses, 1)]


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ((3, 2.5, 2.2, 2.1, 2.0), True),
        ((3, 2.5, 2.2, 2.03, 2.0), False),
        ((3, 1, 0.1, 0.009, 0.0001), False),
        ((3, 1, 0.1, 0.02, 0.0001), True),
        ((3, 2.0, 2.0, 2.6, 2.0), False),  # a spike is no gain
        ((3, 2.0, 1.0, 1.5, 2.0), False),  # nor is overfitting
        ((3,), False),
        ((), False),
    ],
)
def test_a_loss_falls_if_its_last_fifth_still_gains(losses, expected):
    assert is_falling(curve(*losses)) is expected


def test_the_validation_that_opens_the_last_fifth_counts_though_rounding_makes_it_late():
    steps = [*range(263, 5250, 263), 5250]
    assert not is_falling([(step, 2.0 * (n < 16)) for n, step in enumerate(steps, 1)])
    assert is_falling([(step, 2.0 * (n < 17)) for n, step in enumerate(steps, 1)])


def test_the_steps_to_a_level_are_those_of_the_first_loss_near_the_last():
    assert steps_to_level(curve(3, 2.1, 2.03, 2.01, 2.0)) == 30
