"""A chat in the one form that templates are written for, whichever way its messages were spelt."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loopjax.errors import UserError, require

Chat = list[dict[str, Any]]

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
# Where a message may hold its reasoning, apart from its content.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
EXAMPLE = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'

# ShareGPT's roles, and OpenAI's older one for a tool's result.
_ROLES = {
    "human": USER,
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), ASSISTANT),
    **dict.fromkeys(("function", "function_response", "observation"), TOOL),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def rendered(render: Callable[[Chat], str], messages: Sequence[Any]) -> str:
    """What `render` makes of their usual form. Training and generation both come this way."""
    chat = usual_messages(messages)
    arguments = [call["function"]["arguments"] for each in chat for call in calls_of(each)]
    if not arguments:
        return render(chat)
    # Most templates write arguments as JSON. Others, as DeepSeek's, count on being given JSON, and
    # either fail on an object or print it as Python does.
    as_json = list(map(_with_json_arguments, chat))
    try:
        text = render(chat)
    except UserError:
        return render(as_json)
    spellings = [repr(each) for each in arguments if each]
    if not any(spelling in text for spelling in spellings):
        return text
    other = render(as_json)
    return other if any(other.count(each) < text.count(each) for each in spellings) else text


def usual_messages(messages: Sequence[Any]) -> Chat:
    """Each has a role, and its content as one text. A call's arguments are an object."""
    return list(map(_usual_message, messages))


def usual_tools(tools: Any) -> list[Any]:
    tools = from_json(tools, "tools")
    require(isinstance(tools, list | tuple), f"'tools' must be a list, not {tools!a:.60}.")
    return [_as_function(from_json(tool, "tools")) for tool in tools]


def calls_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    return message.get("tool_calls", [])


def is_missing(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def from_json(value: Any, field: str) -> Any:
    """Tables, and OpenAI's arguments, hold structure as the text of JSON."""
    if not isinstance(value, str | bytes):
        return value
    try:
        return json.loads(value.strip() or "null")
    except (ValueError, RecursionError) as error:
        fault = f"'{field}' must be JSON ({error}), not {value!a:.60}."
        if isinstance(value, str) and re.match(r"\s*[\[{]+'", value):
            fault += (
                " That is how Python prints it, as to_csv does. Apply json.dumps to the column "
                "before saving it, or save the table as Parquet."
            )
        raise UserError(fault) from None


def content_text(parts: Sequence[Any]) -> str:
    texts = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        kind = (part.get("type") or "text") if isinstance(part, Mapping) else None
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            raise UserError(
                f"A part of a message is not text: {part!a:.80}. The model reads only parts such "
                'as {"type": "text", "text": "Hello"}, so remove it.'
            )
        texts.append(part["text"])
    return "".join(texts)


def _usual_message(given: Any) -> dict[str, Any]:
    fault = f"A message needs a role and its content, as in {EXAMPLE}, not "
    if not isinstance(given, Mapping):
        raise UserError(f"{fault}{given!a:.80}.")
    message = {key: value for key, value in given.items() if not is_missing(value)}
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message and ours not in message:
            message[ours] = message.pop(theirs)

    calls = from_json(message.pop("tool_calls", None), "tool_calls")
    calls = calls or from_json(message.pop("function_call", None), "function_call")
    if message.get("role") == "function_call" and not calls:
        calls = from_json(message.pop("content", None), "function_call")
    if calls:
        listed = calls if isinstance(calls, list | tuple) else [calls]
        message["tool_calls"] = list(map(_usual_call, listed))

    has_more = calls or any(key in message for key in REASONING_KEYS)
    if not (isinstance(message.get("role"), str) and ("content" in message or has_more)):
        raise UserError(f"{fault}{given!a:.80}.")
    message["role"] = _ROLES.get(message["role"], message["role"])
    if "content" in message:
        message["content"] = _usual_content(message["content"], message["role"])
    return message


def _usual_content(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list | tuple) else [content]
    are_parts = all(isinstance(part, Mapping) and "type" in part for part in parts)
    # A tool's result may be any value, and a spreadsheet makes numbers of answers.
    if type(content) in (int, float) or (role == TOOL and not (parts and are_parts)):
        return _as_json(content)
    return content_text(parts)


def _usual_call(given: Any) -> dict[str, Any]:
    call = _as_function(from_json(given, "tool_calls"))
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise UserError(f"A tool call needs a function's name and arguments, not {given!a:.80}.")
    arguments = from_json(function.get("arguments"), "arguments")
    arguments = {} if is_missing(arguments) else arguments
    require(
        isinstance(arguments, Mapping),
        f"A tool call's arguments must be a JSON object, not {arguments!a:.60}.",
    )
    present = {key: value for key, value in call.items() if not is_missing(value)}
    return present | {"function": {**function, "arguments": arguments}}


def _as_function(entry: Any) -> Any:
    """OpenAI's older form, and ShareGPT's, lack the wrapping of a tool or of a call."""
    is_bare = isinstance(entry, Mapping) and "name" in entry and "function" not in entry
    if not is_bare or entry.get("type", "function") != "function":
        return entry
    outer = {key: entry[key] for key in ("id", "type") if key in entry}
    inner = {key: value for key, value in entry.items() if key not in outer}
    return {"type": "function", **outer, "function": inner}


def _with_json_arguments(message: dict[str, Any]) -> dict[str, Any]:
    calls = []
    for call in calls_of(message):
        arguments = _as_json(call["function"]["arguments"])
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise UserError(
            f"A message holds {value!a:.60}, which cannot be written as JSON."
        ) from None
