"""Tensors that different writers store under different keys."""

import dataclasses
from collections.abc import Collection

from loopjax.pretrained.tensors import Tensor


@dataclasses.dataclass(frozen=True)
class Respelt(Tensor):
    """It is written under `key`, and may be read from any of `other_keys`."""

    other_keys: tuple[str, ...] = ()


def also_as(tensor: Tensor, *other_keys: str) -> Respelt:
    return Respelt(**vars(tensor), other_keys=other_keys)


def as_stored(tensor: Tensor, stored: Collection[str]) -> Tensor:
    keys = tensor.key, *(tensor.other_keys if isinstance(tensor, Respelt) else ())
    return dataclasses.replace(tensor, key=next((key for key in keys if key in stored), tensor.key))
