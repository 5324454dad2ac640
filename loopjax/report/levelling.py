"""Whether a run's validation loss has levelled off, and when."""

from collections.abc import Sequence

# The step and the loss of each validation.
Curve = Sequence[tuple[int, float]]

# A loss near zero never settles in relative terms, so there is an absolute margin too.
LAST_SHARE, RELATIVE, ABSOLUTE = 0.2, 0.02, 0.01
# Validations are a whole number of steps apart, so the one that opens the last share may be late.
ROUNDING = 0.01
RULE = (
    f"A run has levelled off if the last {LAST_SHARE:.0%} of its steps lowered its best validation "
    f"loss by at most {RELATIVE:.0%}, or by at most {ABSOLUTE} nats."
)


def is_falling(curve: Curve) -> bool:
    """A curve with no point before its last share of the steps gives no sign of it."""
    if not curve:
        return False
    steps, _ = curve[-1]
    before = [loss for step, loss in curve if step <= (1 - LAST_SHARE + ROUNDING) * steps]
    return bool(before) and min(before) > _level(curve)


def steps_to_level(curve: Curve) -> int:
    """The first validation whose loss is within the rule's margin of the last one's."""
    return next(step for step, loss in curve if loss <= _level(curve))


def _level(curve: Curve) -> float:
    _, last = curve[-1]
    return last + max(RELATIVE * last, ABSOLUTE)
