"""How a stored tensor relates to our parameters, described once for reading and for writing."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

Weight = Float[np.ndarray, "..."]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """The parameters `names`, joined along `axis` and stored under `key`."""

    key: str
    names: tuple[str, ...]
    axis: int = -1
    transposed: bool = False
    reshaped: tuple[int, ...] | None = None
    # If the parameter is a stack whose members are stored apart: which of them this is.
    member: int | None = None

    def shape(self, parameters: Mapping[str, Any]) -> tuple[int, ...]:
        shape = list(parameters[self.names[0]].shape[self.member is not None :])
        if len(self.names) > 1:
            shape[self.axis] = sum(parameters[name].shape[self.axis] for name in self.names)
        return self.reshaped or tuple(shape[::-1] if self.transposed else shape)

    def join(self, parameters: Mapping[str, Any]) -> Weight:
        parts = [parameters[name] for name in self.names]
        if self.member is not None:
            parts = [part[self.member] for part in parts]
        joined = np.concatenate([np.atleast_1d(part) for part in parts], self.axis)
        # Float32 would round a buffer's large counts.
        kind = np.float64 if np.issubdtype(joined.dtype, np.integer) else np.float32
        # safetensors writes an array's memory as it lies, whatever its strides.
        stored = np.ascontiguousarray(joined.T if self.transposed else joined, kind)
        return stored.reshape(self.shape(parameters))

    def split(self, stored: Weight, parameters: Mapping[str, Any]) -> dict[str, Weight]:
        if self.reshaped:
            stored = stored.reshape(-1, *parameters[self.names[0]].shape[1:])
        if len(self.names) == 1:
            return {self.names[0]: stored.T if self.transposed else stored}
        ends = np.cumsum([parameters[name].shape[self.axis] for name in self.names])
        parts = np.split(stored.T if self.transposed else stored, ends[:-1], self.axis)
        return dict(zip(self.names, parts, strict=True))


def same(key: str, name: str) -> Tensor:
    return Tensor(key, (name,))


def linear(key: str, *names: str, transposed: bool = True) -> Iterator[Tensor]:
    """A PyTorch linear layer, which is (out, in). Several names are fused along its outputs."""
    yield Tensor(f"{key}.weight", tuple(f"{name}.kernel" for name in names), transposed=transposed)
    yield Tensor(f"{key}.bias", tuple(f"{name}.bias" for name in names))


def norm(key: str, name: str) -> Iterator[Tensor]:
    yield same(f"{key}.weight", f"{name}.gain")
    yield same(f"{key}.bias", f"{name}.bias")


def query_key_value(block: str) -> tuple[str, ...]:
    return tuple(f"{block}.attention.{part}" for part in ("query", "key", "value"))
