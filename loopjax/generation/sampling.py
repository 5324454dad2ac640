"""Chooses tokens from logits: greedily, or with a temperature, top-k, top-p and min-p."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from loopjax import backend
from loopjax.errors import require
from loopjax.parallel.placement import bucket

Logits = Float[Array, " vocab"]
# Every top-k up to this shares one program.
FEWEST_CANDIDATES = 64
# On a CPU, XLA makes one kernel of all of a row's decoding, but not if that holds a longer sum.
LONGEST_SUM = 2048


class Sampling(NamedTuple):
    """One request's settings, which are data to the decoder. The defaults turn each part off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def checked(
        cls, temperature: float | None, top_k: int | None, top_p: float | None
    ) -> "Sampling":
        require(
            temperature is None or 0 <= temperature < math.inf,
            f"temperature must be 0 (greedy) or more, not {temperature}.",
        )
        require(
            top_k is None or (isinstance(top_k, Integral) and top_k >= 1),
            f"top_k must be a whole number from 1, not {top_k}.",
        )
        require(
            top_p is None or 0 < top_p <= 1, f"top_p must be above 0 and at most 1, not {top_p}."
        )
        if temperature is None and (top_k or top_p):
            temperature = 1.0
        if not temperature:
            for name, value in {"top_k": top_k, "top_p": top_p}.items():
                require(
                    value is None,
                    f"{name} has no effect at temperature 0, which is greedy. Leave out one.",
                )
            return cls()
        return cls(float(temperature), min(int(top_k or 0), 2**31 - 1), float(top_p or 1))

    @classmethod
    def filled_in(cls, fields: Mapping[str, Any], **given: Any) -> "Sampling":
        """One that samples, by the `fields` of a generation_config.json for what is not `given`."""
        values = {name: fields.get(name) if x is None else x for name, x in given.items()}
        values["temperature"] = values["temperature"] or 1.0
        return cls.checked(**values)._replace(min_p=float(fields.get("min_p", 0)))

    def candidates(self, vocab: int) -> int:
        """How many of the best tokens must be put in order."""
        return min(vocab, bucket(max(self.top_k, FEWEST_CANDIDATES))) if self.top_k else 0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sampler:
    """The parts of sampling that a program has, so that it pays for none that no row uses."""

    draws: bool = False
    candidates: int = 0
    # For a top-p with no top-k before it.
    searches: bool = False

    @classmethod
    def serving(cls, rows: Iterable[Sampling], vocab: int) -> "Sampler":
        drawn = [row for row in rows if row.temperature]
        candidates = max((row.candidates(vocab) for row in drawn), default=0)
        return cls(bool(drawn), candidates, any(row.top_p < 1 and not row.top_k for row in drawn))

    def __call__(
        self, logits: Logits, row: Sampling, key: PRNGKeyArray
    ) -> tuple[Int[Array, ""], Float[Array, ""]]:
        """A token, and the log of the chance that it had of being chosen.

        It is the Gumbel-max draw: with one key, similar logits mostly give the same token.
        """
        if not self.draws:
            return logits.argmax(), jnp.zeros(())
        is_greedy = row.temperature == 0
        scaled = (logits - logits.max()) / jnp.where(is_greedy, 1, row.temperature)
        floor = jnp.maximum(self._least_kept(scaled, row), jnp.log(row.min_p))
        scaled = jnp.where(scaled >= floor, scaled, -jnp.inf)
        noise = jnp.where(is_greedy, 0, jax.random.gumbel(key, logits.shape))
        token = (scaled + noise).argmax()
        return token, jnp.where(is_greedy, 0, log_chance(scaled, token))

    def _least_kept(self, logits: Logits, row: Sampling) -> Float[Array, ""]:
        """Top-k, then top-p of what is left. Tokens tied with the last one kept are kept."""
        least = jnp.array(-jnp.inf)
        if self.searches:
            least = jnp.where(row.top_p < 1, _least_in_top_p(logits, row.top_p), least)
        if self.candidates:
            best = jax.lax.top_k(logits, self.candidates)[0]
            kept = jnp.arange(self.candidates) < row.top_k
            chances = jax.nn.softmax(best, where=kept)
            kept &= (chances.cumsum() - chances < row.top_p) | (row.top_p == 1)
            least = jnp.where(row.top_k > 0, jnp.where(kept, best, best[0]).min(), least)
        return least


def log_chance(logits: Logits, token: Int[Array, ""]) -> Float[Array, ""]:
    """The log-softmax at one token."""
    logits -= logits.max()
    weights = jnp.exp(logits)
    while backend.platform() == "cpu" and len(weights) > LONGEST_SUM:
        weights = jnp.add(*jnp.split(jnp.pad(weights, (0, len(weights) % 2)), 2))
    return logits[token] - jnp.log(weights.sum())


def _least_in_top_p(logits: Logits, top_p: float) -> Float[Array, ""]:
    """The least logit whose betters have less than `top_p` between them. The greatest must be 0.

    Sorting a vocabulary is slow on every device. Floats of one sign are in the order of their
    bits, so the threshold is found exactly, a bit at a time.
    """
    chances = jax.nn.softmax(logits)
    gaps = jax.lax.bitcast_convert_type(jnp.abs(logits).astype(jnp.float32), jnp.int32)

    def widened(widest: Int[Array, ""], bit: Int[Array, ""]) -> tuple[Int[Array, ""], None]:
        better = jnp.where(gaps < widest + bit, chances, 0).sum()
        return jnp.where(better < top_p, widest + bit, widest), None

    widest, _ = jax.lax.scan(widened, gaps.min(), 2 ** jnp.arange(30, -1, -1, dtype=jnp.int32))
    return jnp.where(gaps <= widest, logits, 0).min()
