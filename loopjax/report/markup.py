"""The HTML that a page and a notebook share."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources
from string import Template
from typing import Any

# The range or interval that follows a mean, which is set under it so that a column stays narrow.
_RANGE = re.compile(r" (\((?:difference )?[^ ()]+ to [^ ()]+\))$")


def packaged(name: str, **fields: str) -> str:
    """A template of this package. The fields are markup, so escape any text in them."""
    text = resources.files("loopjax.report").joinpath(name).read_text("utf-8")
    return Template(text).substitute(fields)


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    def line(tag: str, cells: Sequence[Any]) -> str:
        texts = (_RANGE.sub(r" <small>\1</small>", escape(str(cell))) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f'<div class="table"><table>{line("th", header)}{body}</table></div>'


def folded(title: str, content: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{content}</details>"


def shaded(lines: Mapping[str, Sequence[tuple[str, float]]]) -> str:
    def cell(text: str, level: float) -> str:
        strength = min(abs(level), 1) if math.isfinite(level) else 0
        colour = f"hsl({32 if level < 0 else 205} 85% {100 - 35 * strength:.0f}%)"
        return f'<td style="background:{colour}">{escape(text)}</td>'

    body = "".join(
        f"<tr><th>{escape(title)}</th>{''.join(cell(*each) for each in cells)}</tr>"
        for title, cells in lines.items()
    )
    return f'<div class="table"><table class="shaded">{body}</table></div>'


def for_notebook(article: str) -> str:
    # The classes keep MathJax, old and new, from reading a user's dollar signs as a formula.
    return (
        f"<style>{packaged('style.css')}</style>"
        f'<div class="tex2jax_ignore mathjax_ignore">{article}</div>'
    )
