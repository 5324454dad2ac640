"""What the files beside a tokenizer.json say about text, with the precedence of `transformers`."""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from loopjax.data.chat import read_templates, template_field
from loopjax.data.files import read_json
from loopjax.data.hub import Files
from loopjax.errors import UserError, require

CONFIG_FILE, GENERATION_FILE = "tokenizer_config.json", "generation_config.json"
# A run or a token store keeps here what a model's folder has other files for.
OWN_KEY = "loopjax"

PLAIN, LLAMA, GPT2, QWEN2 = (
    "PreTrainedTokenizer",
    "LlamaTokenizer",
    "GPT2Tokenizer",
    "Qwen2Tokenizer",
)
_END = "<|endoftext|>"
_CLASS_NAMES: dict[str, dict[str, str | None]] = {
    PLAIN: {},
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    GPT2: {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    QWEN2: {"eos_token": _END, "pad_token": _END, "unk_token": _END},
}
_ROLES = [f"{role}_token" for role in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")]
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Written anew, or else naming code and files that do not travel with the tokenizer.
_REWRITTEN = (*_LISTS, "added_tokens_decoder", "chat_template", "auto_map", OWN_KEY)

Fields = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    # The class of `transformers` that reads the folder, if it is one that overrules tokenizer.json.
    kind: str = PLAIN
    # Special tokens by role, such as `bos_token`, and those with no role.
    names: dict[str, str | None] = dataclasses.field(default_factory=dict)
    unnamed: tuple[str, ...] = ()
    # Tokens with their flags, in the order of their ids.
    added: tuple[Fields, ...] = ()
    # Whether those flags overrule tokenizer.json's.
    added_overrules: bool = False
    templates: dict[str, str] = dataclasses.field(default_factory=dict)
    # The other fields of tokenizer_config.json.
    options: Fields = dataclasses.field(default_factory=dict)
    # The token ids in config.json, and the whole of generation_config.json.
    model_ids: Fields = dataclasses.field(default_factory=dict)
    generation: Fields | None = None
    # Tokens that may end a document, the best first.
    document_ends: tuple[str | None, ...] = ()
    # Whether a run or a token store wrote it.
    is_saved: bool = False

    @property
    def end_ids(self) -> list[int]:
        stated = as_ids((self.generation or {}).get("eos_token_id"))
        return stated or as_ids(self.model_ids.get("eos_token_id"))

    def also_ending_at(self, index: int | None) -> "TokenizerConfig":
        if index is None or not self.end_ids or index in self.end_ids:
            return self
        generation = (self.generation or {}) | {"eos_token_id": [*self.end_ids, index]}
        return dataclasses.replace(self, generation=generation)

    def fields(self, added_tokens: list[Fields], end_of_text: str | None) -> Fields:
        """A tokenizer_config.json that needs no other file but tokenizer.json."""
        fields = self.options | {"tokenizer_class": f"{self.kind}Fast", "bos_token": None}
        fields |= self.names | {"eos_token": self.names.get("eos_token") or end_of_text}
        fields["added_tokens_decoder"] = {
            str(token["id"]): {key: token.get(key, False) for key in ("content", *_FLAGS)}
            for token in added_tokens
        }
        if self.unnamed:
            fields[_LISTS[0]] = self.unnamed
        if self.templates:
            fields["chat_template"] = template_field(self.templates)
        return fields

    def own_fields(self, end_of_text: str | None) -> Fields:
        is_named = self.names.get("eos_token") in (None, end_of_text)
        if is_named and not self.model_ids and self.generation is None:
            return {}
        own = {"end_of_text": end_of_text, "model": self.model_ids, "generation": self.generation}
        return {OWN_KEY: own}


def as_ids(value: Any) -> list[int]:
    """A field such as `eos_token_id` holds one id, several or none."""
    return [] if value is None else value if isinstance(value, list) else [value]


def added_token(content: str, special: bool, **flags: Any) -> Fields:
    usual = dict.fromkeys(_FLAGS, False) | {"normalized": not special, "special": special}
    return {"content": content} | {flag: bool(flags.get(flag, usual[flag])) for flag in _FLAGS}


def read_config(files: Files, model: Fields | None) -> TokenizerConfig:
    """`model` is the content of config.json, if the caller has read it."""
    path, fields = _read(files, CONFIG_FILE)
    names, unnamed = _special_tokens(path, fields)
    document_ends = [names.get("eos_token")]
    # A config that lists the added tokens is newer than the two files that once did.
    if is_complete := "added_tokens_decoder" in fields:
        added = _listed_tokens(path, fields["added_tokens_decoder"])
    else:
        older, more = _special_tokens(*_read(files, "special_tokens_map.json"))
        names, unnamed = names | older, unnamed + more
        document_ends.insert(0, names.get("eos_token"))
        added = _mapped_tokens(*_read(files, "added_tokens.json"), {*names.values(), *unnamed})

    generation_path, generation = _read(files, GENERATION_FILE)
    stated = generation if generation_path else None
    if is_saved := OWN_KEY in fields:
        own = fields[OWN_KEY]
        require(
            isinstance(own, dict)
            and isinstance(own.get("end_of_text"), str | None)
            and isinstance(own.get("model"), dict)
            and isinstance(own.get("generation"), dict | None),
            f"{path}: the section '{OWN_KEY}' is damaged. Restore the file.",
        )
        document_ends = [own.get("end_of_text")]
        if model is None:
            model, stated = own["model"], stated or own.get("generation")
    model = _model_fields(files) if model is None else model
    _require_ids(generation_path or path, stated or {})
    _require_ids("config.json", model)

    kind = _class(fields, model)
    return TokenizerConfig(
        kind=kind,
        names=_CLASS_NAMES[kind] | names,
        unnamed=tuple(dict.fromkeys(unnamed)),
        added=added,
        added_overrules=is_complete,
        templates=read_templates(files, path, fields.get("chat_template")),
        options={
            key: value
            for key, value in fields.items()
            if key not in (*_REWRITTEN, *names) and not key.endswith(("_file", "_path"))
        },
        model_ids={key: model[key] for key in _IDS if key in model},
        generation=stated,
        document_ends=tuple(document_ends),
        is_saved=is_saved,
    )


def _read(files: Files, name: str) -> tuple[Path | None, Fields]:
    path = files.find_optional(name)
    return path, read_json(path) if path else {}


def _model_fields(files: Files) -> Fields:
    """Beside a lone tokenizer, a file of so common a name may be anything."""
    with suppress(UserError):
        if "model_type" in (fields := _read(files, "config.json")[1]):
            return fields
    return {}


def _class(fields: Fields, model: Fields) -> str:
    family = model.get("model_type")
    if family == "qwen2":  # transformers distrusts what these folders name.
        return QWEN2
    if named := fields.get("tokenizer_class") or model.get("tokenizer_class"):
        kind = str(named).removesuffix("Fast")
        return kind if kind in _CLASS_NAMES else PLAIN
    return GPT2 if family == "gpt2" else QWEN2 if family == "qwen3" else PLAIN


def _special_tokens(path: Path | None, fields: Fields) -> tuple[dict[str, str | None], list[str]]:
    """Those with a role, and the others."""
    named = {
        key: value
        for key, value in fields.items()
        if key in _ROLES or (key.endswith("_token") and isinstance(value, str | dict))
    }
    unnamed = []
    for key in _LISTS:
        listed = fields.get(key) or []
        if isinstance(listed, dict):
            named |= listed
        else:
            _require_form(isinstance(listed, list), path, key, listed, "a list of tokens")
            unnamed += [_content(path, key, token) for token in listed if token]
    names = {key: None if v in (None, "") else _content(path, key, v) for key, v in named.items()}
    return names, unnamed


def _content(path: Path | None, key: str, token: Any) -> str:
    content = token.get("content") if isinstance(token, dict) else token
    is_text = isinstance(content, str) and content.encode(errors="replace").decode() == content
    _require_form(is_text and content, path, key, token, "a token's text")
    return str(content)


def _listed_tokens(path: Path | None, listed: Any) -> tuple[Fields, ...]:
    key = "added_tokens_decoder"
    is_table = isinstance(listed, dict) and all(
        index.isdecimal() and len(index) < 10 and isinstance(token, dict)
        for index, token in listed.items()
    )
    _require_form(is_table, path, key, listed, 'of the form {"7": {"content": "<x>"}}')
    return tuple(
        added_token(
            _content(path, key, token),
            bool(token.get("special")),
            **{flag: token[flag] for flag in _FLAGS[:-1] if flag in token},
        )
        for _, token in sorted(listed.items(), key=lambda item: int(item[0]))
    )


def _mapped_tokens(path: Path | None, ids: Fields, special: set[str | None]) -> tuple[Fields, ...]:
    for token, index in ids.items():
        _require_form(type(index) is int, path, json.dumps(token), index, "a token id")
    tokens = (_content(path, "a key", token) for token in sorted(ids, key=ids.__getitem__))
    return tuple(added_token(token, token in special) for token in tokens)


def _require_ids(path: Path | str | None, fields: Fields) -> None:
    for key in _IDS:
        are_ids = all(type(index) is int for index in as_ids(fields.get(key)))
        _require_form(are_ids, path, key, fields.get(key), "a token id, or a list of them")


def _require_form(holds: object, path: Path | str | None, key: str, value: Any, form: str) -> None:
    if not holds:
        raise UserError(
            f"{path}: {key} must be {form}, not {json.dumps(value):.60}. "
            "Correct it, or fetch the file again."
        )
