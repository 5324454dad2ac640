"""A list of messages as the text of a prompt, by `apply_chat_template` of `transformers`."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import tokenizers

from loopjax.data.messages import Chat, rendered, usual_tools
from loopjax.data.tokenizer_files import TEMPLATE_FILE, import_transformers
from loopjax.errors import UserError, require, unknown

Message = Mapping[str, Any]

# A template that holds this comment is for a model that has never seen text outside of it.
FOR_PLAIN_TEXT = "{# Plain text is a user's message too. #}"

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_DATE_FORMAT = re.compile(r"""(?=(["'])([^"'\n]*%-?[A-Za-z][^"'\n]*)\1)""")


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(part, Mapping) for part in prompt)


def choose_template(templates: dict[str, str], name: str | None, has_tools: bool = False) -> str:
    require(
        templates,
        f"The model has no chat template. Give it plain text, or put a {TEMPLATE_FILE} in its "
        "folder.",
    )
    if name is None:
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
        require(
            name in templates,
            f"The model has the chat templates {list(templates)!a}, and none is named 'default'. "
            f"Save one as {TEMPLATE_FILE} in its folder, or choose with "
            "tokenizer.render_chat(template=).",
        )
    if name not in templates:
        raise unknown("chat template", name, templates)
    return templates[name]


def render_chat(
    template: str, messages: Sequence[Message], continue_last: bool, variables: Mapping[str, Any]
) -> str:
    require(is_chat(messages), f"A chat is a list of messages, such as {_EXAMPLE}.")
    if variables.get("tools"):
        variables = {**variables, "tools": usual_tools(variables["tools"])}
    return rendered(lambda chat: _render(template, chat, continue_last, variables), messages)


def _render(template: str, chat: Chat, continue_last: bool, variables: Mapping[str, Any]) -> str:
    from jinja2 import TemplateSyntaxError

    arguments = {"add_generation_prompt": not continue_last, **variables}
    if (clock := arguments.pop("strftime_now", None)) and "strftime_now" in template:
        template = _with_clock(template, clock)
    try:  # transformers would write anything else as the name of its type.
        json.dumps([chat, arguments | {"tools": None}])
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"A chat may hold only text, numbers, lists and dicts ({error}).") from None

    render = _renderer().apply_chat_template
    arguments = {"continue_final_message": continue_last} | arguments
    try:
        text = render(chat, chat_template=template, tokenize=False, **arguments)
    except Exception as error:  # A template can provoke any.
        line = f"line {error.lineno}: " if isinstance(error, TemplateSyntaxError) else ""
        fault = f"{line}{error!s:.300}" or type(error).__name__
        raise UserError(
            f"The chat template failed: {fault!r}. Check the messages, or put a corrected "
            f"{TEMPLATE_FILE} in the model's folder."
        ) from None
    require(text, "The chat template gives no text for these messages. Check their roles.")
    return text


@cache
def _renderer() -> Any:
    """Text needs no vocabulary, and the caller names the special tokens."""
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    return import_transformers().TokenizersBackend(tokenizer_object=empty)


def _with_clock(template: str, strftime_now: Callable[[str], str]) -> str:
    """transformers hands a template no function, so a macro looks up each of its date formats."""
    dates = {form: strftime_now(form) for _, form in _DATE_FORMAT.findall(template)}
    table = json.dumps(dates, ensure_ascii=False)
    missing = "raise_exception('strftime_now needs a format that is written out')"
    body = f"{{{{ {table}.get(format) or {missing} }}}}"
    return f"{{% macro strftime_now(format) %}}{body}{{% endmacro %}}\n{template}"
