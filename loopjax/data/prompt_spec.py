"""The tokenizer that `transformers` builds from a folder, in the form of a tokenizer.json."""

import json
from typing import Any

from loopjax.data.tokenizer_config import GPT2, LLAMA, QWEN2, TokenizerConfig, added_token

Spec = dict[str, Any]

_SPACE = "\u2581"
# How Qwen's released tokenizer.json files split words.
_QWEN_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def prompt_spec(spec: Spec, config: TokenizerConfig, end_of_text: str | None) -> Spec:
    return spec | _class_steps(spec, config) | {"added_tokens": _added(spec, config, end_of_text)}


def vocabulary(spec: Spec) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram lists (piece, score).
        vocab = {piece: index for index, (piece, _) in enumerate(vocab)}
    return vocab | {token["content"]: token["id"] for token in spec.get("added_tokens") or []}


def is_byte_level(spec: Spec) -> bool:
    return bool(spec["model"].get("byte_level")) or "ByteLevel" in json.dumps(spec.get("decoder"))


def has_start(spec: Spec) -> bool:
    """Whether the post-processor puts a token before a text."""
    step = spec.get("post_processor") or {}
    return any(
        "cls" in part or "SpecialToken" in (part.get("single") or [{}])[0]
        for part in step.get("processors", [step])
    )


def _added(spec: Spec, config: TokenizerConfig, end_of_text: str | None) -> list[Spec]:
    """A token that tokenizer.json lacks gets the next free id."""
    tokens = {token["content"]: token for token in spec["added_tokens"]}
    for token in config.added:
        if config.added_overrules or token["content"] not in tokens:
            tokens[token["content"]] = token
    named = [token for token in (*config.names.values(), end_of_text) if token]
    for content in (*named, *config.unnamed):
        tokens.setdefault(content, added_token(content, special=True))
    for content in named:
        tokens[content] = tokens[content] | {"special": True}
    if config.kind == QWEN2:  # This class adds its special tokens again, with no flags.
        tokens |= {text: added_token(text, special=True) for text in (*named, *config.unnamed)}
    ids = vocabulary(spec)
    new = [content for content in tokens if content not in ids]
    ids |= {content: index for index, content in enumerate(new, max(ids.values()) + 1)}
    return sorted(
        (t | {"id": ids[content]} for content, t in tokens.items()), key=lambda t: t["id"]
    )


def _class_steps(spec: Spec, config: TokenizerConfig) -> Spec:
    """These classes take the vocabulary and the merges from tokenizer.json, and not its steps."""
    model, prefix_space = spec["model"], config.options.get("add_prefix_space")
    if "merges" not in model:
        return {}
    if config.kind == LLAMA and model.get("byte_fallback") and not is_byte_level(spec):
        return _llama_steps(prefix_space is None or prefix_space, config.options.get("legacy"))
    if config.kind not in (GPT2, QWEN2) or not is_byte_level(spec):
        return {}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space), "trim_offsets": True}
    if config.kind == GPT2:
        return {"normalizer": None, "pre_tokenizer": as_bytes | {"use_regex": True}}
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORD}, "behavior": "Isolated"}
    steps = [words | {"invert": False}, as_bytes | {"use_regex": False}]
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }


def _llama_steps(prefix_space: object, legacy: object) -> Spec:
    # `legacy` also puts a space before the text that follows a special token.
    scheme = "never" if not prefix_space else "always" if legacy else "first"
    decoders: list[Spec] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefix_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    return {
        "normalizer": None,
        "pre_tokenizer": spaces,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
