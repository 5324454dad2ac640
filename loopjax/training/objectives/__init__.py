"""The shipped objectives by name, and the making of a config's objective."""

import functools

from loopjax.config.run import Component
from loopjax.registry import shipped_objectives
from loopjax.training.objectives.distill import Distill
from loopjax.training.objectives.dpo import Dpo
from loopjax.training.objectives.grpo import Grpo
from loopjax.training.objectives.halting import DepthPrior, Gated
from loopjax.training.objectives.last_loop import LastLoop, Progressive
from loopjax.training.objectives.terms import Objective

GENERAL = {
    "last_loop": LastLoop,
    "progressive": Progressive,
    "prior": DepthPrior,
    "gate": Gated,
    "distill": Distill,
    "dpo": Dpo,
    "grpo": Grpo,
}


def make_objective(section: Component) -> Objective:
    if isinstance(section.kind, str | type):
        return section.make(shipped_objectives())
    return functools.partial(section.kind, **section.options_for(section.kind))
