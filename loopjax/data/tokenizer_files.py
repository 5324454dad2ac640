"""A tokenizer's files: where they are, what `transformers` makes of them, and how we save that."""

import dataclasses
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from loopjax.data.files import open_text, read_json
from loopjax.data.hub import Files, FolderFiles, HubError, HubFiles
from loopjax.errors import UserError, require
from loopjax.storage.paths import as_path

SPEC_FILE, SENTENCEPIECE_FILE = "tokenizer.json", "tokenizer.model"
CONFIG_FILE, GENERATION_FILE = "tokenizer_config.json", "generation_config.json"
# A run or a token store keeps here what a model's folder has other files for.
OWN_KEY = "loopjax"
# The class of `transformers` that takes tokenizer.json as it is.
PLAIN = "PreTrainedTokenizerFast"
ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")

TEMPLATE_FILE = "chat_template.jinja"
_OTHER_FILES = ("special_tokens_map.json", "added_tokens.json", TEMPLATE_FILE)
_REWRITTEN = ("extra_special_tokens", "additional_special_tokens", "chat_template")

Fields = dict[str, Any]

CHOICES = "A tokenizer is 'bytes', 'bpe:SIZE', a tokenizer.json, its folder, or a hub name."


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    # The tokenizer.json that `transformers` builds for prompts. None: the file itself.
    built: Fields | None = dataclasses.field(default=None, repr=False)
    # Special tokens by role, such as `bos_token`.
    names: dict[str, str] = dataclasses.field(default_factory=dict)
    templates: dict[str, str] = dataclasses.field(default_factory=dict)
    # The other fields of tokenizer_config.json.
    options: Fields = dataclasses.field(default_factory=dict)
    # The token ids in config.json, and the whole of generation_config.json.
    model_ids: Fields = dataclasses.field(default_factory=dict)
    generation: Fields | None = None
    # Tokens that the files name to end a document, the best first.
    document_ends: tuple[str | None, ...] = ()

    @property
    def end_ids(self) -> list[int]:
        stated = as_list((self.generation or {}).get("eos_token_id"))
        return stated or as_list(self.model_ids.get("eos_token_id"))

    def fields(self, added_tokens: list[Fields], end_of_text: str | None) -> Fields:
        """A tokenizer_config.json that needs no other file but tokenizer.json."""
        fields = {"tokenizer_class": PLAIN} | self.options
        fields |= {"bos_token": None, "eos_token": end_of_text} | self.names
        fields["added_tokens_decoder"] = {
            str(token["id"]): {key: value for key, value in token.items() if key != "id"}
            for token in added_tokens
        }
        if self.templates.keys() == {"default"}:
            fields["chat_template"] = self.templates["default"]
        elif self.templates:
            named = self.templates.items()
            fields["chat_template"] = [{"name": name, "template": text} for name, text in named]
        return fields

    def own_fields(self, end_of_text: str | None) -> Fields:
        is_named = self.names.get("eos_token") in (None, end_of_text)
        if is_named and not self.model_ids and self.generation is None:
            return {}
        own = {"end_of_text": end_of_text, "model": self.model_ids, "generation": self.generation}
        return {OWN_KEY: own}


class TokenizerFiles:
    """`main` is a tokenizer.json or a tokenizer.model, and `model` its config.json, if known."""

    def __init__(self, main: Path, files: Files, model: Fields | None) -> None:
        self.main, self._files = main, files
        self.spec = None if main.suffix == ".model" else read_json(main)
        self.fields = self._read(CONFIG_FILE) or {}
        self.generation = self._read(GENERATION_FILE)
        own = self.fields.pop(OWN_KEY, None)
        self.own: Fields | None = own
        if own is not None:
            require(
                isinstance(own, dict)
                and isinstance(own.get("end_of_text"), str | None)
                and isinstance(own.get("model"), dict)
                and isinstance(own.get("generation"), dict | None),
                f"{main.parent / CONFIG_FILE}: the section '{OWN_KEY}' is damaged. "
                "Restore the file.",
            )
            if model is None:
                model, self.generation = own["model"], self.generation or own.get("generation")
        self.model = self._model_fields() if model is None else model
        require_ids(main.parent / GENERATION_FILE, self.generation or {})
        require_ids(main.parent / "config.json", self.model)

        self._others = {name: path for name in _OTHER_FILES if (path := files.find_optional(name))}
        if TEMPLATE_FILE in self._others or isinstance(files, FolderFiles):  # It saves a request.
            named = files.names_in("additional_chat_templates")
            self._others |= {name: path for name in named if (path := files.find_optional(name))}
        if not self.fields.get("chat_template") and (older := self._read("chat_template.json")):
            self.fields["chat_template"] = older.get("chat_template")
        self.names = [CONFIG_FILE, *self._others] if self.fields else list(self._others)

    def add_nothing_to(self, fields: Fields) -> bool:
        """Whether they say no more than this tokenizer_config.json does."""
        names_no_class = "tokenizer_class" in self.fields or "model_type" not in self.model
        return names_no_class and not self._others and self.fields.items() <= fields.items()

    def read(self) -> TokenizerConfig:
        """Some classes of `transformers` keep only the vocabulary and the merges of the file."""
        library = self._loaded(self.fields, self.model)
        if self.spec is None and type(library).__name__ == "TokenizersBackend":
            library = self._like_sentencepiece(library)
        built = json.loads(library.backend_tokenizer.to_str()) if library.is_fast else None
        if built is None or _kind(built) != _kind(self.spec or built):  # It would garble text.
            library = self._loaded(self.fields | {"tokenizer_class": PLAIN}, {})
            built = json.loads(library.backend_tokenizer.to_str())

        names = {role: str(token) for role, token in library.special_tokens_map.items()}
        options = {
            key: value
            for key, value in _without_paths(self.fields).items()
            if key not in (*_REWRITTEN, "added_tokens_decoder", *names)
        }
        kind = type(library).__name__
        options["tokenizer_class"] = PLAIN if kind == "TokenizersBackend" else f"{kind}Fast"
        if library.extra_special_tokens:
            options["additional_special_tokens"] = list(map(str, library.extra_special_tokens))
        templates = library.chat_template or {}
        if isinstance(templates, str):
            templates = {"default": templates}
        return TokenizerConfig(built, names, templates, options)

    def named_ends(self) -> list[str | None]:
        """The end tokens that the files name, the best first, and no default of a class."""
        if self.own is not None:
            return [self.own.get("end_of_text")]
        named = [self.fields]
        if "added_tokens_decoder" not in self.fields:  # Else it is newer than the other file.
            named.insert(0, self.fields | (self._read("special_tokens_map.json") or {}))
        tokens = (fields.get("eos_token") for fields in named)
        return [token["content"] if isinstance(token, dict) else token for token in tokens]

    def _like_sentencepiece(self, library: Any) -> Any:
        """For a class that it does not know, transformers 5.21 drops the space before a text."""
        from sentencepiece import SentencePieceProcessor

        text = "The cat sat on 12 mats."
        expected = SentencePieceProcessor(model_proto=self.main.read_bytes()).encode(text)
        if library.encode(text, add_special_tokens=False) != expected:
            library = self._loaded(self.fields | {"tokenizer_class": "LlamaTokenizer"}, {})
        require(
            library.encode(text, add_special_tokens=False) == expected,
            f"{self.main} cannot be used, because transformers converts it to a tokenizer whose "
            "token ids differ from the original's. Upgrade transformers, or put the model's "
            f"{SPEC_FILE} in its folder.",
        )
        return library

    def _loaded(self, fields: Fields, model: Fields) -> Any:
        """From copies, since the files may be in a bucket, or have other names or encodings."""
        transformers = import_transformers()
        family = model.get("model_type")
        is_known = family in transformers.CONFIG_MAPPING
        config = (
            transformers.CONFIG_MAPPING[family]() if is_known else transformers.PreTrainedConfig()
        )
        if "tokenizer_class" not in fields and (named := model.get("tokenizer_class")):
            fields = fields | {"tokenizer_class": named}
        # transformers wants the type of a token that is given with its flags.
        fields = fields | {
            role: {"__type": "AddedToken"} | token
            for role, token in fields.items()
            if role.endswith("_token") and isinstance(token, dict)
        }
        if not (is_known or fields.get("tokenizer_class")):
            fields = fields | {"tokenizer_class": PLAIN}

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, CONFIG_FILE).write_text(json.dumps(_without_paths(fields)))
            if self.spec is None:
                Path(folder, SENTENCEPIECE_FILE).write_bytes(self.main.read_bytes())
            else:
                spec = self.spec | {"truncation": None, "padding": None}
                spec["added_tokens"] = spec.get("added_tokens") or []
                Path(folder, SPEC_FILE).write_text(json.dumps(spec))
            for name, path in self._others.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                with open_text(path) as file, open(Path(folder, name), "w", encoding="utf-8") as to:
                    shutil.copyfileobj(file, to)
            return transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )

    def _read(self, name: str) -> Fields | None:
        path = self._files.find_optional(name)
        return read_json(path) if path else None

    def _model_fields(self) -> Fields:
        """Beside a lone tokenizer, a file of so common a name may be anything."""
        with suppress(UserError):
            if "model_type" in (fields := self._read("config.json") or {}):
                return fields
        return {}


@cache
def import_transformers() -> Any:
    """It takes seconds, so only what needs it calls this."""
    notes = logging.getLogger("transformers")
    notes.addFilter(lambda note: "PyTorch was not found" not in note.getMessage())
    import transformers

    return transformers


def as_list(value: Any) -> list[Any]:
    """A field such as `eos_token_id` holds one value, several or none."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _kind(spec: Fields) -> tuple[bool, bool, bool]:
    model = spec["model"]
    return "merges" in model, is_byte_level(spec), bool(model.get("byte_fallback"))


def _without_paths(fields: Fields) -> Fields:
    """Without the fields that name code, or files that do not travel with the tokenizer."""
    return {
        key: value
        for key, value in fields.items()
        if key not in ("auto_map", "init_inputs", "vocab", "merges")
        and not key.endswith(("_file", "_files", "_path"))
    }


def require_ids(path: Path | str, fields: Fields, keys: Sequence[str] = ID_KEYS) -> None:
    for key in keys:
        require(
            all(type(index) is int for index in as_list(fields.get(key))),
            f"{path}: {key} must be a token id, or a list of them, not "
            f"{json.dumps(fields.get(key)):.60}. Correct it, or fetch the file again.",
        )


def find_tokenizer(files: Files) -> Path | None:
    return files.find(SPEC_FILE) or files.find(SENTENCEPIECE_FILE)


def find_files(name: str | Path) -> tuple[Path, Files]:
    path = as_path(name)
    if path.is_dir():
        main = find_tokenizer(FolderFiles(path))
        if main is None:
            raise UserError(f"The folder {path} holds no {SPEC_FILE}. {CHOICES}")
        return main, FolderFiles(path)
    if path.exists():
        return path, FolderFiles(path.parent)
    require(
        isinstance(name, str)
        and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
        and not name.lower().endswith(".json"),
        f"The tokenizer {name} does not exist. {CHOICES}",
    )
    causes = []
    for main_name in (SPEC_FILE, SENTENCEPIECE_FILE):
        files = HubFiles(str(name), main_name)
        try:
            return files.download(main_name), files
        except HubError as error:
            causes.append(error.cause)
            if not error.is_absent:
                break
    raise UserError(
        f"The tokenizer '{name}' is not a path, and the Hugging Face hub did not give it "
        f"({causes[0]}). {CHOICES}"
    )


def vocabulary(spec: dict[str, Any]) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram lists (piece, score).
        vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
    return vocab | {token["content"]: token["id"] for token in spec.get("added_tokens") or []}


def repeatable(spec: dict[str, Any]) -> dict[str, Any]:
    """So that a text gets all its ids and no others, and the same ones each time."""
    model = spec["model"] | {"dropout": None} if spec["model"].get("dropout") else spec["model"]
    return spec | {"truncation": None, "padding": None, "model": model}


def is_byte_level(spec: dict[str, Any]) -> bool:
    return bool(spec["model"].get("byte_level")) or "ByteLevel" in json.dumps(spec.get("decoder"))


def piece_bytes(piece: str, model: dict[str, Any]) -> int:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return 1
    if prefix := model.get("continuing_subword_prefix"):
        piece = piece.removeprefix(prefix) if piece.startswith(prefix) else " " + piece
    elif suffix := model.get("end_of_word_suffix"):
        piece = piece.replace(suffix, " ")
    return len(piece.replace("\u2581", " ").encode())
