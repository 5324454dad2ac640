"""Chat templates: where a folder keeps them, and a list of messages as the text of a prompt."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from loopjax.data.chat_sandbox import render
from loopjax.data.files import open_text, read_json
from loopjax.data.hub import Files, FolderFiles
from loopjax.errors import UserError, require, unknown

Message = Mapping[str, Any]

DEFAULT = "default"
_FILE, _NAMED_FOLDER, _JSON_FILE = (
    "chat_template.jinja",
    "additional_chat_templates",
    "chat_template.json",
)
_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
# Put after a message, to find where the template leaves it. Its space shows whether that trims.
_END_MARK = "\ue000end\ue000 "


def read_templates(files: Files, config_path: Path | None, field: Any) -> dict[str, str]:
    """By name. Template files come first, then `field` of the tokenizer's config, then JSON."""
    paths = {DEFAULT: files.find_optional(_FILE)}
    if paths[DEFAULT] or isinstance(files, FolderFiles):  # Listing the hub is one more request.
        names = (name for name in files.names_in(_NAMED_FOLDER) if name.endswith(".jinja"))
        paths |= {Path(name).stem: files.find_optional(name) for name in names}
    if templates := {name: _read_text(path) for name, path in paths.items() if path}:
        return templates
    if field is None and (path := files.find_optional(_JSON_FILE)):
        return _named(path, read_json(path).get("chat_template"))
    return _named(config_path, field)


def template_field(templates: dict[str, str]) -> str | list[dict[str, str]]:
    """As tokenizer_config.json holds them."""
    if templates.keys() == {DEFAULT}:
        return templates[DEFAULT]
    return [{"name": name, "template": template} for name, template in templates.items()]


def choose_template(templates: dict[str, str], name: str | None, has_tools: bool = False) -> str:
    require(
        templates,
        f"The model has no chat template. Give it plain text, or put a {_FILE} in its folder.",
    )
    if name is None:
        name = "tool_use" if has_tools and "tool_use" in templates else DEFAULT
        require(
            name in templates,
            f"The model has the chat templates {list(templates)!a}, and none is named '{DEFAULT}'. "
            f"Save one as {_FILE} in its folder, or choose with tokenizer.render_chat(template=).",
        )
    if name not in templates:
        raise unknown("chat template", name, templates)
    return templates[name]


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(part, Mapping) for part in prompt)


def render_chat(
    template: str, messages: Sequence[Message], continue_last: bool, variables: Mapping[str, Any]
) -> str:
    require(is_chat(messages), f"A chat is a list of messages, such as {_EXAMPLE}.")
    for message in messages:
        require(
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or "tool_calls" in message),
            f"A message needs a role and its content, as in {_EXAMPLE}, not {message!a:.80}.",
        )
    chat = [dict(message) for message in messages]
    if continue_last:
        require(isinstance(chat[-1].get("content"), str), "Only text can be continued.")
        chat[-1]["content"] += _END_MARK
    usual = {"tools": None, "documents": None, "add_generation_prompt": not continue_last}
    text = render(template, {**usual, **variables, "messages": chat})
    require(text, "The chat template gives no text for these messages. Check their roles.")
    if not continue_last:
        return text
    before, mark, after = text.rpartition(_END_MARK.rstrip())
    require(mark, "The chat template leaves out the last message, so it cannot be continued.")
    return before if after.startswith(" ") else before.rstrip()


def _read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def _named(path: Path | None, field: Any) -> dict[str, str]:
    if field is None or isinstance(field, str):
        return {DEFAULT: field} if field else {}
    pairs: list[tuple[Any, Any]] = [(None, None)]
    if isinstance(field, dict):
        pairs = list(field.items())
    elif isinstance(field, list) and all(isinstance(entry, dict) for entry in field):
        pairs = [(entry.get("name"), entry.get("template")) for entry in field]
    if not all(isinstance(part, str) for pair in pairs for part in pair):
        raise UserError(
            f'{path}: chat_template must be text, or a list of {{"name": ..., "template": ...}}. '
            "Correct it, or fetch the file again."
        )
    return dict(pairs)
