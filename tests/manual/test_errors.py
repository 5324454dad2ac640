"""Each message that docs/reference/errors.md quotes can be made of strings in the source."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reference/errors.md").read_text()
QUOTES = re.findall(r"^```text\n(.*?)\n```", PAGE, re.M | re.S)
# Python itself words this one, and only under a JAX that loopjax excludes.
FROM_PYTHON = "ImportError: cannot import name"


def templates_in(node):
    """Each string, as the pieces of text between its placeholders."""
    if isinstance(node, ast.JoinedStr):
        text = "".join(x.value if isinstance(x, ast.Constant) else "\0" for x in node.values)
        yield tuple(text.split("\0"))
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                yield from templates_in(part.value)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield (node.value,)
    else:
        for child in ast.iter_child_nodes(node):
            yield from templates_in(child)


@functools.cache
def templates():
    jax_warnings = Path(importlib.util.find_spec("jax").origin).parent / "_src/xla_bridge.py"
    paths = [*(ROOT / "loopjax").rglob("*.py"), jax_warnings]
    found = {each for path in paths for each in templates_in(ast.parse(path.read_text()))}
    # One such as "{a} {b}" could spell any text.
    return [x for x in found if re.search("[a-z]{2}" if len(x) > 2 else r"\S", "".join(x))]


@functools.cache
def can_produce(text):
    """A placeholder holds one word, or else more of the source's strings."""
    if " " not in text:
        return True
    fitting = (x for x in templates() if text.startswith(x[0]) and all(part in text for part in x))
    return any(fills(pieces, text) for pieces in fitting)


def fills(pieces, text):
    first, *others = pieces
    if not text.startswith(first):
        return False
    rest = text.removeprefix(first)
    if not others:  # A string that ends in a space may have another added to it.
        return not rest or (first.count(" ") > 3 and first.endswith(" ") and can_produce(rest))
    cuts = range(len(rest) + 1)
    return any(fills(others, rest[cut:]) and can_produce(rest[:cut]) for cut in cuts)


@pytest.mark.parametrize("quote", QUOTES, ids=lambda quote: quote[:30])
def test_a_quoted_message_is_the_sources(quote):
    assert quote.startswith(FROM_PYTHON) or can_produce(quote)


def test_a_message_with_other_words_is_noticed():
    assert len(QUOTES) >= 10
    assert can_produce("Unknown config key 'a'. Did you mean 'b'?")
    assert not can_produce("Unknown config key 'a'. Do you mean 'b'?")
    assert not can_produce("Another process is using run. Stop it, or name another.")
