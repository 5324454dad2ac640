"""The optimizer's settings."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from loopjax.errors import UserError
from loopjax.settings import AtLeastOne, Settings, Share, Unread

# A named kind is given those of these settings that it has arguments for.
HYPERPARAMETERS = ("b1", "b2", "eps", "muon_momentum", "muon_except", "weight_decay")
# The steps that count as recent when one is skipped.
SKIP_WINDOW = 64
# Our own kinds, and the default one, which so needs no import of Optax.
_READ_BY = {
    "muon": HYPERPARAMETERS,
    "normuon": HYPERPARAMETERS,
    "adam_atan2": ("b1", "b2", "weight_decay"),
    "adamw": ("b1", "b2", "eps", "weight_decay"),
}


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Settings):
    """The optimizer, its schedule, and which parameters it moves.

    Args:
        kind: `muon`, `normuon`, `adam_atan2`, the name of an optimizer in Optax, or a function
            from the schedule to a transformation.
        learning_rate, warmup_steps: The peak rate, and the steps over which it is reached.
        schedule: `wsd` holds the peak, and then falls linearly. For a constant learning rate, also
            set `final_share` to 1.
        decay_share, decay_steps: The share of the steps over which `wsd` falls, or else their
            number.
        final_share: The last rate, as a share of the peak.
        b1, b2, eps, muon_momentum: Each is given to the kinds that read it.
        muon_except: Patterns of the names of hidden matrices that `muon` and `normuon` leave to
            Adam, as they do embeddings and the head.
        weight_decay: It applies to matrices, and not to vectors. `normuon` applies it only to the
            matrices that it orthogonalises, and lets it fall to zero over the run.
        clip: The greatest global norm of the gradient, or None.
        frozen: Patterns of the names of parameters that do not train, such as `prelude.*`.
        only: If it is given, only the parameters that match are trained.
        rates: Multipliers of the rate by pattern, such as `("embedding=10", "*.gain=0.5")`. Those
            that match one parameter multiply, and weight decay follows the rate.
        step_scale_boost: The multiplier for step scales. Adam moves a value by about the rate at
            each step, which is slow for one that starts at -7.
        average_decay: Keeps an exponential moving average of the weights, with a decay such as
            0.999.
        skip_above: A step is skipped if the norm of its gradient is more than this many times the
            greatest of the last 64. With None, only one that is not finite is.
        max_skips: The run has diverged once it has skipped more than this many of its last 64
            steps. Unless you set it, it is at most a quarter of `train.steps`.
        base_width: The width at which the rate was tuned. Each matrix's rate is then scaled so
            that the same `learning_rate` is the best at `model.width`.
    """

    section = "optimizer"

    kind: str | Callable = "adamw"
    learning_rate: NonNegativeFloat = 1e-3
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup_steps: NonNegativeInt = 100
    decay_share: Share = 0.2
    decay_steps: AtLeastOne | None = None
    final_share: Share = 0.1
    b1: Share = 0.9
    b2: Share = 0.95
    eps: NonNegativeFloat = 1e-8
    muon_momentum: Share = 0.95
    muon_except: tuple[str, ...] = ()
    weight_decay: NonNegativeFloat = 0.1
    clip: PositiveFloat | None = 1.0
    frozen: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    rates: tuple[str, ...] = ()
    step_scale_boost: NonNegativeFloat = 1.0
    average_decay: Annotated[float | None, Field(gt=0, lt=1)] = None
    skip_above: Annotated[float | None, Field(gt=1)] = 10.0
    max_skips: Annotated[int, Field(ge=0, lt=SKIP_WINDOW)] = 10
    base_width: AtLeastOne | None = None

    @property
    def name(self) -> str:
        return str(getattr(self.kind, "__name__", self.kind))

    @property
    def multipliers(self) -> list[tuple[str, float]]:
        return [_multiplier(rate) for rate in self.rates]

    def check(self) -> None:
        for rate in self.rates:
            _multiplier(rate)

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        decay = ["optimizer.decay_share", "optimizer.decay_steps"]
        if values["optimizer.schedule"] != "wsd":
            yield decay, "unless optimizer.schedule is 'wsd'"
        elif values["optimizer.final_share"] == 1:
            yield decay, "with optimizer.final_share=1, as the learning rate never falls"
        elif values["optimizer.decay_steps"]:
            yield ["optimizer.decay_share"], "beside optimizer.decay_steps"
        kind = values["optimizer.kind"]
        read, name = _hyperparameters_of(kind), getattr(kind, "__name__", kind)
        others = [f"optimizer.{key}" for key in HYPERPARAMETERS if key not in read]
        yield others, f"with optimizer.kind={name}, which does not read it"
        has_own_code = any(callable(values.get(key)) for key in ("model.cell", "model.block"))
        if "model.step_scale" in values and values["model.step_scale"] is None and not has_own_code:
            yield ["optimizer.step_scale_boost"], "without model.step_scale"


def _hyperparameters_of(kind: Any) -> Collection[str]:
    """Those that an optimizer reads. An unknown kind is refused later, for its name."""
    if not isinstance(kind, str):
        return ()
    if kind in _READ_BY:
        return _READ_BY[kind]
    import optax

    make = getattr(optax, kind, None) or getattr(optax.contrib, kind, None)
    return inspect.signature(make).parameters if inspect.isfunction(make) else HYPERPARAMETERS


def _multiplier(rate: str) -> tuple[str, float]:
    pattern, _, number = rate.rpartition("=")
    with contextlib.suppress(ValueError):
        if pattern and 0 <= float(number) < math.inf:
            return pattern.strip(), float(number)
    raise UserError(
        "Each of optimizer.rates is a pattern and a multiplier of 0 or more, such as "
        f"'embedding=10', not {rate!r}."
    )
