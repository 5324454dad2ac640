"""What a field of settings accepts, and what its refusals say."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from pydantic import Field

from loopjax.errors import UserError
from loopjax.settings import Settings, build


@dataclasses.dataclass(frozen=True)
class Sizes(Settings):
    section = "toy"

    width: Annotated[int, Field(ge=1, le=2**16)] = 8
    heads: Annotated[int | None, Field(ge=1)] = None
    depths: tuple[Annotated[int, Field(ge=1)], ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices(Settings):
    rate: Annotated[float, Field(gt=0, lt=2)] = 0.5
    scale: float | None = None
    sharing: Literal["none"] | Annotated[int, Field(ge=1)] = "none"
    tables: bool | tuple[int, ...] = False
    files: str | tuple[str, ...] = ""
    code: Callable | Literal["mixer"] | None = None
    extra: Any = None
    inner: Sizes | None = None


@dataclasses.dataclass(frozen=True)
class Toy(Sizes, Choices):
    pass


@pytest.mark.parametrize(
    ("key", "given", "held"),
    [
        ("width", 4.0, 4),
        ("width", np.int64(4), 4),
        ("heads", np.float32(2), 2),
        ("rate", 1, 1.0),
        ("rate", np.float32(0.5), 0.5),
        ("scale", np.float64(0.25), 0.25),
        ("scale", np.int32(3), 3.0),
        ("depths", 3, (3,)),
        ("depths", [1, 2.0], (1, 2)),
        ("sharing", 2.0, 2),
        ("tables", True, True),
        ("tables", 1, (1,)),
        ("files", Path("a"), "a"),
        ("files", [Path("a"), "b"], ("a", "b")),
        ("code", len, len),
        ("extra", [4.0], [4.0]),
        ("inner", Sizes(), Sizes()),
    ],
)
def test_a_value_is_held_in_the_type_of_its_field(key, given, held):
    assert repr(vars(dataclasses.replace(Toy(), **{key: given}))[key]) == repr(held)


@pytest.mark.parametrize(
    ("key", "given", "message"),
    [
        ("width", True, "toy.width must be a whole number, not True."),
        ("width", "4", "toy.width must be a whole number, not '4'."),
        ("width", 4.5, "toy.width must be a whole number, not 4.5."),
        ("width", 0.0, "toy.width must be at least 1, not 0."),
        ("width", 65537, "toy.width=65537 is past the limit of 65,536. Lower it."),
        ("heads", 0, "toy.heads must be at least 1, not 0."),
        ("depths", [2, 0], "toy.depths must be at least 1, not 0."),
        ("depths", "x", "toy.depths must be a list, each item a whole number, not 'x'."),
        ("rate", 0, "toy.rate must be above 0, not 0."),
        ("rate", 2.5, "toy.rate must be below 2, not 2.5."),
        ("rate", math.nan, "toy.rate must be a finite number, not nan."),
        ("scale", math.inf, "toy.scale must be a finite number or None, not inf."),
        ("scale", True, "toy.scale must be a finite number or None, not True."),
        ("scale", np.True_, "toy.scale must be a finite number or None, not True."),
        ("sharing", 0, "toy.sharing must be at least 1, not 0."),
        ("sharing", "all", "toy.sharing must be one of 'none' or a whole number, not 'all'."),
        ("widht", 1, "Unknown config key 'toy.widht'. Did you mean 'toy.width'?"),
    ],
)
def test_a_refusal_names_the_key_and_what_it_takes(key, given, message):
    with pytest.raises(UserError) as refusal:
        build(Toy, "toy", {key: given})
    assert str(refusal.value) == message
