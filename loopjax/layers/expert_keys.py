"""The config keys that a layer of experts reads."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat

from loopjax.errors import require
from loopjax.layers.feed_forward import FeedForwardKeys
from loopjax.settings import Unread

Count = Annotated[int, Field(ge=0, le=2**12)]
# These act in training alone, so a trained model may be tuned with other values.
BALANCING = ("balance_loss", "balance_rate", "router_z_loss")
NO_EXPERTS = "without model.experts, which must be stated even if init.source has experts"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertKeys(FeedForwardKeys):
    """Experts. Each is a feed-forward layer of `ffn_width`.

    Args:
        experts: The routed experts of each block. With 0, its feed-forward layer is dense.
        experts_per_token: How many of them each token is sent to.
        shared_experts: Further experts, through which every token goes.
        router: What turns the router's logits into scores.
        router_normalises: Whether the chosen experts' scores are divided by their sum.
        balance_loss: The weight of a loss that spreads each row's tokens over the experts.
        balance_rate: If this is above 0, each expert has a bias that counts when experts are
            chosen. After every step it moves by this much, down if the expert had more than its
            share of the batch.
        router_z_loss: The weight of a loss that keeps the router's logits small.
    """

    experts: Count = 0
    experts_per_token: Annotated[Count, Field(ge=1)] = 2
    shared_experts: Count = 0
    router: Literal["softmax", "sigmoid"] = "softmax"
    router_normalises: bool = True
    balance_loss: NonNegativeFloat = 0.01
    balance_rate: NonNegativeFloat = 0.0
    router_z_loss: NonNegativeFloat = 0.0

    @classmethod
    def unread(cls, values: Mapping[str, Any]) -> Unread:
        yield from super().unread(values)
        if not values["model.experts"]:
            names = ExpertKeys.__annotations__.keys() - {"experts"}
            yield [f"model.{name}" for name in sorted(names)], NO_EXPERTS

    def check(self) -> None:
        super().check()
        if not self.experts:
            return
        require(
            self.experts_per_token <= self.experts,
            f"model.experts_per_token ({self.experts_per_token}) must be at most model.experts "
            f"({self.experts}).",
        )
        require(
            self.experts_per_token > 1 or not self.router_normalises,
            "With model.experts_per_token=1 a normalised score is always 1, so the router could "
            "not learn. Set model.router_normalises=False.",
        )

    @property
    def ffn_layers(self) -> int:
        """How many of `hidden_width` a token goes through in a block."""
        return self.experts_per_token + self.shared_experts if self.experts else 1

    def layer_share(self, is_looped: bool) -> float:
        """The weight of one block's loss in the mean over a model's blocks."""
        return 1.0
