"""The sections of a config, and each key's default."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from loopjax.config.depth import DepthConfig
from loopjax.config.init import InitConfig
from loopjax.config.optimizer import OptimizerConfig
from loopjax.config.reuse import ReuseConfig
from loopjax.data.config import DataConfig
from loopjax.errors import require
from loopjax.limits import MOST_ROWS
from loopjax.model.config import ModelConfig
from loopjax.parallel.mesh import MeshConfig
from loopjax.settings import AtLeastOne, Loops, Settings, Unread, keys_in


@dataclasses.dataclass(frozen=True)
class TrainConfig(Settings):
    """How long a run is, and how often it logs, validates and saves.

    Args:
        steps: The number of optimizer steps.
        batch_size: The sequences in a step, over all devices.
        length: The tokens in a sequence of text. By default it is `model.context`, but answers that
            tune a source take it from their longest example. If it is set, longer ones are dropped.
        micro_batches: The parts in which a batch is run. Their gradients are summed exactly. Unless
            you set it, the trainer chooses.
        memory_budget: What a step may take on each device, in GB. By default it is half of a CPU's
            memory, or 90% of an accelerator's.
        log_every: The steps between rows of metrics.
        validate_every: The steps between validations. By default there is one, at the end.
        validate_loops: Depths to validate at, besides those that training can draw.
        checkpoint_every, keep_checkpoints: The steps between checkpoints, and how many are kept.
            None keeps all.
        keep_best: A metric such as `valid/loss`, whose best checkpoint is kept too.
        teacher: A model to load, freeze and hand to the objective.
        profile_steps: The first and the last step to trace.
        needs_data: Refuses to start without `data.train`, and so never falls back on built-in text
            or generated puzzles. The sizes `base` and `paper` set it.
        for_search: Validates on examples that are set apart from the training data, and never
            reads a score from those that are usually held out. A search over the rate sets it.
    """

    section = "train"

    steps: Annotated[int, Field(ge=1, le=2**31 - 1)] = 1000
    batch_size: Annotated[int, Field(ge=1, le=MOST_ROWS)] = 16
    length: AtLeastOne | None = None
    micro_batches: AtLeastOne = 1
    log_every: AtLeastOne = 50
    validate_every: AtLeastOne | None = None
    checkpoint_every: AtLeastOne = 500
    keep_checkpoints: AtLeastOne | None = 3
    keep_best: str = ""
    validate_loops: tuple[Loops, ...] = ()
    teacher: str = ""
    profile_steps: tuple[int, ...] = ()
    memory_budget: Annotated[float | None, Field(ge=1e-6)] = None
    needs_data: bool = False
    for_search: bool = False

    def check(self) -> None:
        require(
            not self.keep_best or self.keep_best.startswith(("valid/", "eval/")),
            "train.keep_best must name a validation metric, such as 'valid/loss', not "
            f"{self.keep_best!r}.",
        )
        require(
            not self.keep_best or self.validate_every,
            "train.keep_best has nothing to choose from without train.validate_every. Set "
            "train.validate_every too.",
        )
        traced = list(self.profile_steps)
        require(
            len(traced) <= 2 and sorted([1, *traced, self.steps]) == [1, *traced, self.steps],
            f"train.profile_steps must be a step, or (first, last), from 1 to train.steps="
            f"{self.steps}, not {self.profile_steps}.",
        )


@dataclasses.dataclass(frozen=True)
class EvalConfig(Settings):
    """Benchmarks that are scored at every validation.

    Args:
        tasks: Each is `NAME=PATH`.
        loops: The depths to score at, besides the trained one.
        format, shots, limit, max_new_tokens: As for `loopjax.evaluate`.
        enable_thinking, think_end_token, generation_config: As for `loopjax.evaluate`.
    """

    section = "eval"

    tasks: tuple[str, ...] = ()
    loops: tuple[Loops, ...] = ()
    format: Literal["harness", "olmes"] = "harness"
    shots: NonNegativeInt = 0
    limit: AtLeastOne | None = None
    max_new_tokens: AtLeastOne | None = None
    enable_thinking: bool | None = None
    think_end_token: str | None = None
    generation_config: bool = True

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        if not values["eval.tasks"]:
            yield keys_in(values, "eval", but=["tasks"]), "without eval.tasks"


SECTIONS: dict[str, Any] = {
    "model": ModelConfig,
    "data": DataConfig,
    "depth": DepthConfig,
    "optimizer": OptimizerConfig,
    "train": TrainConfig,
    "mesh": MeshConfig,
    "init": InitConfig,
    "eval": EvalConfig,
    "reuse": ReuseConfig,
}
DEFAULT_KINDS = {"task": "text", "objective": "last_loop"}
# By dotted key. The options of a task or an objective depend on its kind, and are not here.
DEFAULTS: dict[str, Any] = {
    "seed": 0,
    **{f"{name}.kind": kind for name, kind in DEFAULT_KINDS.items()},
    **{
        f"{name}.{field.name}": field.default
        for name, section in SECTIONS.items()
        for field in dataclasses.fields(section)
    },
}
