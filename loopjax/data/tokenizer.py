"""Text to token ids and back: bytes, or any Hugging Face `tokenizer.json`."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from loopjax.data.bpe import END_OF_TEXT, SMALLEST_VOCABULARY, byte_level_spec
from loopjax.data.chat import Message, choose_template, render_chat
from loopjax.data.files import read_json
from loopjax.data.hub import Files, FolderFiles, HubError, HubFiles
from loopjax.data.prompt_spec import has_start, is_byte_level, prompt_spec, vocabulary
from loopjax.data.tokenizer_backend import Backend, Ids
from loopjax.data.tokenizer_config import (
    CONFIG_FILE,
    GENERATION_FILE,
    TokenizerConfig,
    as_ids,
    read_config,
)
from loopjax.errors import UserError, require
from loopjax.storage.paths import as_path, write_whole

SPEC_FILE = "tokenizer.json"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_CHOICES = "A tokenizer is 'bytes', 'bpe:SIZE', a tokenizer.json, its folder, or a hub name."

log = logging.getLogger("loopjax")


class Tokenizer:
    """Reads text in two ways.

    A document (`encode`) is text alone, as tokenizer.json splits it: no special token is added, and
    none is read out of it. A prompt (`encode_prompts`) is read as `transformers` reads it, with all
    that `config` says. Stored tokens depend on the first way, and so does the fingerprint.
    """

    def __init__(
        self,
        spec: dict[str, Any],
        eos_token: str | None = None,
        config: TokenizerConfig | None = None,
    ) -> None:
        """`spec` is the content of a tokenizer.json, and `eos_token` ends each document."""
        model = spec["model"]
        added = spec.get("added_tokens") or []
        self.config = config or TokenizerConfig()
        self._ids = vocabulary(spec)
        self._eos_token = next((t for t in (eos_token, *_USUAL_ENDS) if t in self._ids), None)
        self.end_of_text: int | None = self._ids[self._eos_token] if self._eos_token else None
        self.vocab_size: int = max(self._ids.values()) + 1
        self._spec: dict[str, Any] = spec | {
            "truncation": None,
            "padding": None,
            "model": model | {"dropout": None} if model.get("dropout") else model,
            "added_tokens": [
                token | {"special": True} if token["id"] == self.end_of_text else token
                for token in added
            ],
        }

    @classmethod
    def load(cls, name: str | Path) -> "Tokenizer":
        """Loads 'bytes', a tokenizer.json, a folder that holds one, or a hub name."""
        if name == "bytes":
            return cls(byte_level_spec())
        return cls.read(*_find_files(name))

    @classmethod
    def read(
        cls, spec_file: Path, files: Files, model: dict[str, Any] | None = None
    ) -> "Tokenizer":
        """With the `files` beside it. `model` is the config.json of weights that are loaded too."""
        spec, config = read_json(spec_file), read_config(files, model)
        try:
            ids = vocabulary(spec)
            tokenizer = cls(spec, next((t for t in config.document_ends if t in ids), None), config)
            if model is not None:
                tokenizer = tokenizer.ending_with(as_ids(model.get("eos_token_id")))
            elif not config.is_saved:  # A model trained with it learns this end, whatever others.
                tokenizer.config = config.also_ending_at(tokenizer.end_of_text)
            tokenizer.encode("")
            starts = has_start(spec)
        except Exception as error:  # The library raises plain Exception.
            raise UserError(
                f"{spec_file} is not a usable Hugging Face tokenizer.json ({error!r}). {_CHOICES}"
            ) from None
        if config.options.get("add_bos_token") not in (None, starts):
            log.warning(
                f"{spec_file} gives prompts {'a' if starts else 'no'} start token. As in "
                f"transformers, that overrules add_bos_token in {CONFIG_FILE}."
            )
        return tokenizer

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
        listed = as_ids(ids.get("eos_token_id"))
        if self.end_of_text is None or self.end_of_text in listed:
            return ids
        ends = [self.end_of_text, *listed] if listed else self.end_of_text
        return ids | {"eos_token_id": ends}

    def _write(self, folder: str | Path, own: dict[str, Any]) -> None:
        folder = as_path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        config = self.config.fields(self._prompt_spec["added_tokens"], self._eos_token) | own
        write_whole(folder / SPEC_FILE, json.dumps(self._spec, ensure_ascii=False))
        write_whole(folder / CONFIG_FILE, json.dumps(config, indent=2))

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

    def without_start(self) -> "Tokenizer":
        """One that adds nothing to a prompt."""
        return Tokenizer(self._spec | {"post_processor": None}, self._eos_token, self.config)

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
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [ids.tolist() for ids in self.encode_arrays(texts)]

    def encode_arrays(self, texts: Sequence[str]) -> list[Ids]:
        """`encode_batch` without the cost of Python integers."""
        if self.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        return self._documents.encode(texts, add_special=False)

    def encode_prompts(self, texts: Sequence[str], start: bool = True) -> list[Ids]:
        """Reads special tokens. With `start`, adds the tokenizer's own to a text that has none."""
        first = self.config.names.get("bos_token")
        adds = (start and not (first and text.startswith(first)) for text in texts)
        runs = itertools.groupby(zip(adds, texts, strict=True), key=lambda pair: pair[0])
        encode = self._prompts.encode
        return [ids for add, run in runs for ids in encode([text for _, text in run], add)]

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
        names = {name: token for name, token in self.config.names.items() if token}
        source = choose_template(self.config.templates, template, "tools" in variables)
        return render_chat(source, messages, continue_last, names | variables)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens, and ids that only pad a model's vocabulary, stand for no text.

        Bytes that spell no character become U+FFFD, and the characters around them are kept.
        """
        shown = [i for i in map(int, ids) if 0 <= i < self._size and i not in self.special_tokens]
        return self.decode_verbatim(self._with_whole_characters(shown))

    def decode_verbatim(self, ids: Iterable[int], special: bool = False) -> str:
        """As `transformers` decodes, where one stray byte token can spoil its neighbours."""
        return self._prompts.decode([i for i in map(int, ids) if 0 <= i < self._size], special)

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
            sizes[index] = len(token) if byte_level else _piece_bytes(token, model)
        for token in self._spec["added_tokens"]:
            sizes[token["id"]] = 0 if token["special"] else len(token["content"].encode())
        if self.end_of_text is not None:
            sizes[self.end_of_text] = 0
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
        return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()

    @cached_property
    def prompt_fingerprint(self) -> str:
        """Of what else decides the ids of a prompt."""
        decisive = [
            self._prompt_spec.get(k) for k in ("added_tokens", "normalizer", "pre_tokenizer")
        ]
        return hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()

    @cached_property
    def is_bytes(self) -> bool:
        return self.vocab_size == SMALLEST_VOCABULARY and self.fingerprint == _bytes_fingerprint()

    @cached_property
    def _documents(self) -> Backend:
        return Backend(self._spec, reads_special=False)

    @cached_property
    def _prompts(self) -> Backend:
        try:
            return Backend(self._prompt_spec, not self.config.options.get("split_special_tokens"))
        except Exception as error:
            raise UserError(
                f"The tokenizer's {CONFIG_FILE} does not fit its {SPEC_FILE} ({error!r}). "
                "Check that they come from the same model."
            ) from None

    @cached_property
    def _prompt_spec(self) -> dict[str, Any]:
        return prompt_spec(self._spec, self.config, self._eos_token)

    @cached_property
    def _size(self) -> int:
        """With the tokens that only the other files add."""
        added = self._prompt_spec["added_tokens"]
        return max([self.vocab_size, *(token["id"] + 1 for token in added)])

    def _named(self, name: str) -> int | None:
        token = self.config.names.get(name)
        return next((i for i, content in self.special_tokens.items() if content == token), None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"Tokenizer(vocab_size={self.vocab_size}, fingerprint={self.fingerprint[:8]})"


@cache
def _bytes_fingerprint() -> str:
    return Tokenizer(byte_level_spec()).fingerprint


def _piece_bytes(piece: str, model: dict[str, Any]) -> int:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return 1
    if prefix := model.get("continuing_subword_prefix"):
        piece = piece.removeprefix(prefix) if piece.startswith(prefix) else " " + piece
    elif suffix := model.get("end_of_word_suffix"):
        piece = piece.replace(suffix, " ")
    return len(piece.replace("\u2581", " ").encode())


def _find_files(name: str | Path) -> tuple[Path, Files]:
    path = as_path(name)
    if path.exists():
        spec_file = path / SPEC_FILE if path.is_dir() else path
        require(spec_file.exists(), f"The folder {path} holds no {SPEC_FILE}. {_CHOICES}")
        return spec_file, FolderFiles(spec_file.parent)
    require(
        isinstance(name, str)
        and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
        and not name.lower().endswith(".json"),
        f"The tokenizer {name} does not exist. {_CHOICES}",
    )
    files = HubFiles(str(name), SPEC_FILE)
    try:
        return files.download(SPEC_FILE), files
    except HubError as error:
        raise UserError(
            f"The tokenizer '{name}' is not a path, and the Hugging Face hub did not give it "
            f"({error.cause}). {_CHOICES}"
        ) from None
