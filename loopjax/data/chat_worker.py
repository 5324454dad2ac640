"""A script that renders chat templates in Jinja's sandbox: a line of JSON in, and a line out."""

import contextlib
import datetime
import faulthandler
import functools
import json
import os
import sys
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox


class GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for a loss mask, and changes no output."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=8)
def compiled(template: str) -> jinja2.Template:
    """With the settings and functions that templates written for `transformers` count on."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, GenerationTag]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox.from_string(template)


def answer(template: str, variables: str, most_characters: int) -> tuple[str, str]:
    """The text, or else what went wrong."""
    try:
        text = compiled(template).render(json.loads(variables))
    except MemoryError:
        return "", "it needs too much memory"
    except jinja2.TemplateSyntaxError as error:
        return "", f"line {error.lineno}: {error.message!s:.300}"
    except Exception as error:  # A template can provoke any.
        return "", f"{error!s:.300}" or type(error).__name__
    if len(text) > most_characters:
        return "", f"it writes more than {most_characters:,} characters"
    return text, ""


def serve(most_bytes: int) -> None:
    # Windows has no such limit, and a stricter one may already be in force.
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin.buffer:
            template, variables, seconds, most_characters = json.loads(line)
            # This watchdog needs no interpreter lock, so it also ends one endless multiplication.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            result = answer(template, variables, most_characters)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
