"""What a generation_config.json does to the logits, in the order that transformers does it.

Each rule is a function of a row's tokens up to a position, and keeps no state. So it holds for a
draft, for the pass that checks one, and for rows at different depths alike.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from loopjax.data.generation_config import Fields
from loopjax.data.tokenizer_files import as_list

Logits = Float[Array, " vocab"]
Table = Bool[ArrayLike, " vocab"]
ANY_TOKEN = -1


class History(NamedTuple):
    """The first `length` tokens count. The output begins at `start`, and must end by `limit`."""

    tokens: Int[Array, " capacity"]
    length: Int[Array, ""]
    start: Int[Array, ""]
    limit: Int[Array, ""]

    def last(self, count: int) -> Int[Array, " count"]:
        """Before the first token are ids that match nothing."""
        places = self.length + jnp.arange(-count, 0)
        return jnp.where(places >= 0, self.tokens.take(places, mode="clip"), ANY_TOKEN)

    def following(self, size: int, end: Int[Array, ""], vocab: int) -> Bool[Array, " vocab"]:
        """The ids that would repeat a run of `size` tokens which lies before `end`."""
        places = jnp.arange(len(self.tokens))
        before = self.tokens.take(places[:, None] + jnp.arange(1 - size, 0), mode="clip")
        repeats = (before == self.last(size - 1)).all(1) & (places >= size - 1) & (places < end)
        return (
            jnp.zeros(vocab, bool).at[jnp.where(repeats, self.tokens, vocab)].set(True, mode="drop")
        )


class Biases(NamedTuple):
    """Each sequence's last id gains its bias, where the others have just been written."""

    sequences: Int[ArrayLike, "count longest"]  # Padded at the front.
    values: Float[ArrayLike, " count"]

    def added_to(self, logits: Logits, history: History) -> Logits:
        sequences = jnp.asarray(self.sequences)
        openings = sequences[:, :-1]
        matches = (openings == history.last(openings.shape[1])) | (openings == ANY_TOKEN)
        return logits.at[sequences[:, -1]].add(jnp.where(matches.all(1), self.values, 0))


def _static() -> Any:
    return dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rules:
    """`None` turns one off and compiles it away. To transformers, the prompt is the "encoder"."""

    biases: Biases | None = None
    bad_tokens: Table | None = None
    encoder_repetition_penalty: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = _static()
    encoder_no_repeat_ngram_size: int | None = _static()
    min_length: int | None = None
    min_new_tokens: int | None = None
    forced_bos_token_id: Table | None = None
    forced_eos_token_id: Table | None = None
    remove_invalid_values: bool | None = _static()
    exponential_decay_length_penalty: tuple[int, float] | None = None
    suppress_tokens: Table | None = None
    begin_suppress_tokens: Table | None = None

    def __call__(self, logits: Logits, history: History, is_stop: Table) -> Logits:
        if self.biases is not None:
            logits = self.biases.added_to(logits, history)
        if self.bad_tokens is not None:  # An output must be able to end.
            logits = _without(logits, self.bad_tokens & ~jnp.asarray(is_stop))
        logits = self._against_repeats(logits, history)
        logits = self._by_length(logits, history, jnp.asarray(is_stop))
        if self.suppress_tokens is not None:
            logits = _without(logits, self.suppress_tokens)
        if self.begin_suppress_tokens is not None:
            is_forced = (history.start == 1) & (self.forced_bos_token_id is not None)
            begins = history.length == history.start + is_forced
            logits = _without(logits, begins & self.begin_suppress_tokens)
        return logits

    def _against_repeats(self, logits: Logits, history: History) -> Logits:
        vocab = len(logits)
        if self.encoder_repetition_penalty is not None:
            in_prompt = history.following(1, history.start, vocab)
            logits = _penalised(logits, in_prompt, 1 / self.encoder_repetition_penalty)
        if self.repetition_penalty is not None:
            seen = history.following(1, history.length, vocab)
            logits = _penalised(logits, seen, self.repetition_penalty)
        if size := self.no_repeat_ngram_size:
            logits = _without(logits, history.following(size, history.length, vocab))
        if size := self.encoder_no_repeat_ngram_size:
            logits = _without(logits, history.following(size, history.start, vocab))
        return logits

    def _by_length(self, logits: Logits, history: History, is_stop: Array) -> Logits:
        written = history.length - history.start
        if self.min_new_tokens is not None:
            logits = _without(logits, is_stop & (written < self.min_new_tokens))
        elif self.min_length is not None:
            logits = _without(logits, is_stop & (history.length < self.min_length))
        if self.forced_bos_token_id is not None:
            logits = _forced(logits, self.forced_bos_token_id, history.length == 1)
        if self.forced_eos_token_id is not None:
            logits = _forced(logits, self.forced_eos_token_id, history.length == history.limit - 1)
        if self.remove_invalid_values:
            logits = jnp.nan_to_num(logits)
        if self.exponential_decay_length_penalty is not None:
            after, factor = self.exponential_decay_length_penalty
            raised = logits + jnp.abs(logits) * (factor ** (written - after) - 1)
            logits = jnp.where(is_stop & (written > after) & jnp.isfinite(logits), raised, logits)
        return logits


def _without(logits: Logits, banned: Table) -> Logits:
    return jnp.where(banned, -jnp.inf, logits)


def _forced(logits: Logits, allowed: Table, now: Bool[Array, ""]) -> Logits:
    return jnp.where(now, jnp.where(allowed, 0, -jnp.inf), logits)


def _penalised(logits: Logits, which: Table, penalty: float) -> Logits:
    return jnp.where(which, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def rules_of(fields: Fields, vocab: int) -> Rules | None:
    """None if no field changes the logits."""
    names = (field.name for field in dataclasses.fields(Rules))
    values = {name: fields[name] for name in names if name in fields}
    for name in values:
        if name.endswith(("_token_id", "suppress_tokens")):
            values[name] = np.isin(np.arange(vocab), as_list(values[name]))
    biases = {tuple(ids): bias for ids, bias in fields.get("sequence_bias", ())}
    bad_words = fields.get("bad_words_ids", ())
    biases |= {tuple(ids): -np.inf for ids in bad_words if len(ids) > 1}
    if single := [ids[0] for ids in bad_words if len(ids) == 1]:
        values["bad_tokens"] = np.isin(np.arange(vocab), single)
    if biases:
        longest = max(map(len, biases))
        padded = [(ANY_TOKEN,) * (longest - len(ids)) + ids for ids in biases]
        values["biases"] = Biases(np.array(padded, np.int32), np.array([*biases.values()], "f4"))
    return Rules(**values) if values else None
