"""Text to token ids and back: bytes, or any Hugging Face tokenizer."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from jaxtyping import Int

from loopjax.data.bpe import END_OF_TEXT, SMALLEST_VOCABULARY, byte_level_spec
from loopjax.data.chat import Message, choose_template, render_chat
from loopjax.data.hub import Files
from loopjax.data.tokenizer_files import (
    CHOICES,
    CONFIG_FILE,
    GENERATION_FILE,
    ID_KEYS,
    SPEC_FILE,
    TokenizerConfig,
    TokenizerFiles,
    as_list,
    find_files,
    is_byte_level,
    piece_bytes,
    repeatable,
    vocabulary,
)
from loopjax.errors import UserError
from loopjax.storage.formats import json_digest
from loopjax.storage.paths import as_path, write_whole

_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# Other spellings, such as <|eos|>.
_END_NAME = re.compile(r"\W*(eos|end.?(of.?)?(text|sentence|sequence))\W*", re.IGNORECASE)

Ids = Int[np.ndarray, " _tokens"]


class Tokenizer:
    """Reads text in two ways.

    A document (`encode`) is text alone, as tokenizer.json splits it: no special token is added, and
    none is read out of it. A prompt (`encode_prompts`) is read by the tokenizer that `transformers`
    builds. Stored tokens depend on the first way, and so does the fingerprint.
    """

    def __init__(
        self,
        spec: dict[str, Any],
        eos_token: str | None = None,
        config: TokenizerConfig | None = None,
    ) -> None:
        """`spec` is the content of a tokenizer.json, and `eos_token` ends each document."""
        added = spec.get("added_tokens") or []
        self.config = config or TokenizerConfig()
        self._ids = vocabulary(spec)
        self._eos_token = next((t for t in (eos_token, *_USUAL_ENDS) if t in self._ids), None)
        self.end_of_text: int | None = self._ids[self._eos_token] if self._eos_token else None
        self.vocab_size: int = max(self._ids.values()) + 1
        self._spec: dict[str, Any] = repeatable(spec) | {
            "added_tokens": [
                token | {"special": True} if token["id"] == self.end_of_text else token
                for token in added
            ],
        }

    @classmethod
    def load(cls, name: str | Path) -> "Tokenizer":
        """Loads 'bytes', a tokenizer.json or tokenizer.model, its folder, or a hub name."""
        if name == "bytes":
            return cls(byte_level_spec())
        return cls.read(*find_files(name))

    @classmethod
    def read(cls, main: Path, files: Files, model: dict[str, Any] | None = None) -> "Tokenizer":
        """With the `files` beside it. `model` is the config.json of weights that are loaded too."""
        found = TokenizerFiles(main, files, model)
        try:
            tokenizer = cls._of(found)
            tokenizer.encode("")
        except UserError:
            raise
        except Exception as error:  # The libraries raise all kinds, and plain Exception.
            beside = f", or {' or '.join(found.names)} does not fit it" if found.names else ""
            raise UserError(
                f"{main} is not a usable Hugging Face tokenizer{beside} ({type(error).__name__}: "
                f"{error!s:.300}). Correct that, or fetch the files again. {CHOICES}"
            ) from None
        if found.own is None:
            tokenizer = tokenizer._without_foreign_ids()
        if model is not None:
            return tokenizer.ending_with(as_list(tokenizer.config.model_ids.get("eos_token_id")))
        if found.own is None and tokenizer.end_of_text is not None:
            # A model that is trained with it learns this end, whatever the others are.
            return tokenizer.also_ending_at(tokenizer.end_of_text)
        return tokenizer

    @classmethod
    def _of(cls, found: TokenizerFiles) -> "Tokenizer":
        named = found.fields.get("eos_token")
        alone = cls(found.spec, named) if found.spec and isinstance(named, str | None) else None
        # `bytes` and `bpe:SIZE` are spared the import of transformers.
        if alone and found.add_nothing_to(alone._config_fields()):
            config = TokenizerConfig(names={"eos_token": named} if named else {})
        else:
            config = found.read()
        spec = found.spec or config.built
        assert spec is not None
        ids = vocabulary(spec)

        ends = found.named_ends()
        is_open = found.own is None and "eos_token" not in found.fields
        if is_open and not any(token in ids for token in (*ends, *_USUAL_ENDS)):
            special = (t["content"] for t in spec.get("added_tokens") or [] if t["special"])
            ends += [token for token in special if _END_NAME.fullmatch(token)]
        config = replace(
            config,
            model_ids={key: found.model[key] for key in ID_KEYS if key in found.model},
            generation=found.generation,
            document_ends=tuple(ends),
        )
        return cls(spec, next((token for token in ends if token in ids), None), config)

    def _without_foreign_ids(self) -> "Tokenizer":
        """A config may have kept the ids of another vocabulary, which here are ordinary words."""
        stated = set(as_list(self.config.model_ids.get("eos_token_id")))
        marks = {token["id"] for token in self._prompt_spec["added_tokens"]}
        marks |= {self._ids[token] for token in _USUAL_ENDS if token in self._ids}
        if not stated or stated & marks or self.end_of_text is None:
            return self
        ids = {key: self._named(key.removesuffix("_id")) for key in ID_KEYS}
        ids["eos_token_id"] = self.end_of_text
        generation = self.config.generation
        if generation and stated & set(as_list(generation.get("eos_token_id"))):
            generation = generation | ids
        return self._with(model_ids=ids, generation=generation)

    def save(self, folder: str | Path) -> None:
        """Two files, which hold all that was read from any."""
        self._write(folder, self.config.own_fields(self._eos_token))

    def export(self, folder: Path) -> dict[str, Any]:
        """Saves it beside a model, and returns its part of that model's config.json."""
        self._write(folder, {})
        if self.config.generation is not None:
            write_whole(folder / GENERATION_FILE, json.dumps(self.config.generation, indent=2))
        ids = {"bos_token_id": self._named("bos_token")} | self.config.model_ids
        # This field chooses the end of text when the model is loaded again.
        listed = as_list(ids.get("eos_token_id"))
        if self.end_of_text is None or self.end_of_text in listed:
            return ids
        ends = [self.end_of_text, *listed] if listed else self.end_of_text
        return ids | {"eos_token_id": ends}

    def _write(self, folder: str | Path, own: dict[str, Any]) -> None:
        folder = as_path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / SPEC_FILE, json.dumps(self._spec, ensure_ascii=False))
        write_whole(folder / CONFIG_FILE, json.dumps(self._config_fields() | own, indent=2))

    def _config_fields(self) -> dict[str, Any]:
        return self.config.fields(self._prompt_spec["added_tokens"], self._eos_token)

    def _with(self, **changes: Any) -> "Tokenizer":
        return Tokenizer(self._spec, self._eos_token, replace(self.config, **changes))

    def with_template(self, template: str) -> "Tokenizer":
        return self._with(templates={"default": template})

    def also_ending_at(self, index: int) -> "Tokenizer":
        """With one more of `end_tokens`, which runs and exports keep."""
        if index in self.end_tokens:
            return self
        ends = {"eos_token_id": [*self.end_tokens, index]}
        return self._with(generation=(self.config.generation or {}) | ends)

    def ending_with(self, ids: Sequence[int | None]) -> "Tokenizer":
        """With one of `ids` as the end of text: its own if listed, or else the first it has."""
        if self.end_of_text is not None and self.end_of_text in ids:
            return self
        tokens = (token for index in ids for token, known in self._ids.items() if known == index)
        token = next(tokens, None)
        return self if token is None else Tokenizer(self._spec, token, self.config)

    def ending_like(self, other: "Tokenizer") -> "Tokenizer":
        if self._eos_token == other._eos_token:
            return self
        return Tokenizer(self._spec, other._eos_token, self.config)

    def with_start(self) -> "Tokenizer":
        """For a model that learns `start_tokens`: a text with no context follows them too."""
        if not self.start_tokens or self.first_token == self.start_tokens[0]:
            return self
        token = self._prompts.id_to_token(self.start_tokens[0])
        return self._with(names=self.config.names | {"bos_token": token})

    def without_start(self) -> "Tokenizer":
        """For a model that never saw a start token: prompts get none, and follow end-of-text."""
        bare, config = {"post_processor": None}, self.config
        names = {role: token for role, token in config.names.items() if role != "bos_token"}
        if "bos_token" in config.names and self._eos_token:
            names["bos_token"] = self._eos_token
        first = {"bos_token_id": self.end_of_text}
        config = replace(
            config,
            built=config.built and config.built | bare,
            names=names,
            options={key: v for key, v in config.options.items() if key != "add_bos_token"},
            model_ids=config.model_ids and config.model_ids | first,
        )
        return Tokenizer(self._spec | bare, self._eos_token, config)

    @cached_property
    def start_tokens(self) -> list[int]:
        """What opens a prompt, and so a document, unless it is the end of the document before."""
        probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        spec = json.loads(probe.to_str()) | {"post_processor": self._prompt_spec["post_processor"]}
        encoding = tokenizers.Tokenizer.from_str(json.dumps(spec)).encode("a")
        ids = encoding.ids[: encoding.sequence_ids.index(0)]
        return [] if ids == [self.end_of_text] else [i for i in ids if i < self.vocab_size]

    @property
    def first_token(self) -> int | None:
        """What a text with no context follows: the start token, or else the end of another."""
        named = (self._named("bos_token"), self._named("eos_token"), self.end_of_text)
        return next((index for index in named if index is not None), None)

    @property
    def end_tokens(self) -> list[int]:
        """The ids that end a model's output."""
        known = [index for index in self.config.end_ids if 0 <= index < self._size]
        return known or ([] if self.end_of_text is None else [self.end_of_text])

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self._prompt_spec["added_tokens"]
        return {token["id"]: token["content"] for token in added if token["special"]}

    def encode(self, text: str) -> list[int]:
        return self.encode_arrays([text])[0].tolist()

    def encode_arrays(self, texts: Sequence[str]) -> list[Ids]:
        if self.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return _encode(self._documents, texts, add_special=False)

    def encode_prompts(self, texts: Sequence[str], start: bool = True) -> list[Ids]:
        """Reads special tokens. With `start`, adds the tokenizer's own to a text that has none."""
        first = self.config.names.get("bos_token")
        adds = (start and not (first and text.startswith(first)) for text in texts)
        runs = itertools.groupby(zip(adds, texts, strict=True), key=lambda pair: pair[0])
        batches = (_encode(self._prompts, [text for _, text in run], add) for add, run in runs)
        return [ids for batch in batches for ids in batch]

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        template: str | None = None,
        continue_last: bool = False,
        **variables: Any,
    ) -> str:
        """The chat as text, ready for a reply, or with `continue_last` for more of its last one.

        `template` chooses among named templates, and `variables` are handed to it.
        """
        has_tools = variables.get("tools") is not None
        source = choose_template(self.config.templates, template, has_tools)
        return render_chat(source, messages, continue_last, self.config.names | variables)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens, and ids that only pad a model's vocabulary, stand for no text.

        Bytes that spell no character become U+FFFD, and the characters around them are kept.
        """
        shown = [i for i in map(int, ids) if 0 <= i < self._size and i not in self.special_tokens]
        return self.decode_verbatim(self._with_whole_characters(shown))

    def decode_verbatim(self, ids: Iterable[int], special: bool = False) -> str:
        """As `transformers` decodes, where one stray byte token can spoil its neighbours."""
        known = [index for index in map(int, ids) if 0 <= index < self._size]
        return self._prompts.decode(known, skip_special_tokens=not special)

    def _with_whole_characters(self, ids: list[int]) -> list[int]:
        values, mended = self._byte_values, []
        if not values:
            return ids
        spelling = list(values)
        for is_byte, run in itertools.groupby(ids, values.__contains__):
            if is_byte:
                text = bytes(values[index] for index in run).decode(errors="replace")
                mended += [spelling[byte] for byte in text.encode()]
            else:
                mended += run
        return mended

    @cached_property
    def _byte_values(self) -> dict[int, int]:
        """The byte of each token <0x00> to <0xFF>, in a vocabulary that falls back on them."""
        ids = {self._ids.get(f"<0x{byte:02X}>", -1): byte for byte in range(256)}
        return {} if -1 in ids else ids

    @cached_property
    def token_bytes(self) -> Int[np.ndarray, " vocab"]:
        """How many UTF-8 bytes of text each id stands for. Exact for byte-level tokenizers."""
        model = self._spec["model"]
        byte_level = is_byte_level(self._spec)
        sizes = np.zeros(self.vocab_size, np.int32)
        for token, index in self._ids.items():
            sizes[index] = len(token) if byte_level else piece_bytes(token, model)
        for token in self._spec["added_tokens"]:
            sizes[token["id"]] = 0 if token["special"] else len(token["content"].encode())
        if self.end_of_text is not None:
            sizes[self.end_of_text] = 0
        sizes[self.start_tokens] = 0
        sizes.setflags(write=False)
        return sizes

    @cached_property
    def fingerprint(self) -> str:
        """Of what decides the ids, and not of the file's layout or where it came from."""
        merges = self._spec["model"].get("merges", [])
        decisive = [
            self._ids,
            [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
            self._spec.get("normalizer"),
            self._spec.get("pre_tokenizer"),
            self.end_of_text,
        ]
        return json_digest(decisive)

    @cached_property
    def prompt_fingerprint(self) -> str:
        """Of what else decides the ids of a prompt."""
        decisive = ("added_tokens", "normalizer", "pre_tokenizer")
        return json_digest([self._prompt_spec.get(key) for key in decisive])

    @cached_property
    def is_bytes(self) -> bool:
        return self.vocab_size == SMALLEST_VOCABULARY and self.fingerprint == _bytes_fingerprint()

    @cached_property
    def _documents(self) -> tokenizers.Tokenizer:
        return _backend(self._spec, spells_special=True)

    @cached_property
    def _prompts(self) -> tokenizers.Tokenizer:
        return _backend(self._prompt_spec, bool(self.config.options.get("split_special_tokens")))

    @cached_property
    def _prompt_spec(self) -> dict[str, Any]:
        """With end-of-text as a special token, whatever the files say of it."""
        spec: dict[str, Any] = {"post_processor": None} | (self.config.built or self._spec)
        added = {token["id"]: token for token in spec["added_tokens"]}
        if (end := self.end_of_text) is not None:
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            new = {"id": end, "content": self._eos_token, **flags}
            added[end] = added.get(end, new) | {"special": True}
        tokens = [added[index] for index in sorted(added)]
        return repeatable(spec) | {"added_tokens": tokens}

    @cached_property
    def _size(self) -> int:
        """With the tokens that only the other files add."""
        added = self._prompt_spec["added_tokens"]
        return max([self.vocab_size, *(token["id"] + 1 for token in added)])

    def _named(self, name: str) -> int | None:
        token = self.config.names.get(name)
        return self._prompts.token_to_id(token) if token else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size}, fingerprint={self.fingerprint[:8]})"


def _backend(spec: dict[str, Any], spells_special: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.encode_special_tokens = spells_special
    return backend


def _encode(backend: tokenizers.Tokenizer, texts: Sequence[str], add_special: bool) -> list[Ids]:
    encodings = backend.encode_batch_fast(list(texts), add_special_tokens=add_special)
    return [np.fromiter(encoding.ids, np.int64, len(encoding)) for encoding in encodings]


@cache
def _bytes_fingerprint() -> str:
    return Tokenizer(byte_level_spec()).fingerprint
