"""The number that a text gives as its result, however it is written."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

MARK = "####"
_MINUS = r"[-\N{MINUS SIGN}\N{EN DASH}]"
_CURRENCY = r"(?:\\?[$€£¥₹] ?)"
_SEPARATOR = r"(?:,\\!|\{,\}|\\,|[,'\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}])"
# Groups of two are India's, as in 1,00,000.
_WHOLE = rf"(?:\d{{1,3}}(?:(?:,\d\d){{0,3}}{_SEPARATOR}\d{{3}}(?!\d))+|\d+)"
_PLAIN = rf"(?:(?:{_WHOLE}(?:\.\d+)?|(?<![\w.)])\.\d+)(?:[eE][-+]?\d{{1,3}}(?!\d))?)"
# A dash after a word or a number joins or subtracts. An exponent is no number of its own.
_NUMBER = re.compile(
    rf"""
    (?:(?<![\w)}}%-])(?P<minus>{_MINUS}))? {_CURRENCY.replace(" ", "[ ]")}?
    (?:(?<=[$€£¥₹])(?P<inner_minus>{_MINUS}))?
    (?<![\d^])(?<!\^\{{)
    (?:
        (?:(?P<whole>\d+)[ ]?)? \\[dt]?frac[ ]?
            (?P<top>\{{[ ]?-?{_PLAIN}[ ]?\}}|\d) [ ]? (?P<bottom>\{{[ ]?-?{_PLAIN}[ ]?\}}|\d)
      | (?:(?P<mixed>\d+)[ ](?=\d+/\d))? (?P<first>{_PLAIN}) (?:[ ]?/[ ]?(?P<second>{_PLAIN}))?
    )
    """,
    re.VERBOSE,
)
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_MARKED = re.compile(rf"(?<!#){MARK}(?!#)")
_HEADING = re.compile(r" {0,3}#{1,6}[ \t]")
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_WORDS = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
# Emphasis, the marks of a formula, and signs of units.
_DECORATION = re.compile(r"\\boxed|\\[()\[\]%$!,; ]|\^ ?\{?\\circ|[*_`{}$€£¥₹%°]")

# These are of lm-evaluation-harness's task `gsm8k`.
GSM8K_NEW_TOKENS = 256
GSM8K_STOPS = ("Question:", "</s>", "<|im_end|>")
_STRICT = re.compile(r"#### (-?[0-9.,]+)")
_FLEXIBLE = re.compile(r"-?[$0-9.,]{2,}|-?[0-9]+")


def marked_result(reference: str) -> Fraction | None:
    """The number of a reference that ends as GSM8K's do, perhaps with a unit after it."""
    found = _after_mark(_spelt_out(reference).strip().rpartition("\n")[2])
    return _value(found[0]) if found and re.fullmatch(r"[a-z]*\.?", found[1]) else None


def final_number(text: str) -> Fraction | None:
    """That after the mark, or else that in the last box, or else the last one in no heading."""
    lines = _spelt_out(text).strip().split("\n")
    marked = [(index, found) for index, line in enumerate(lines) if (found := _after_mark(line))]
    for _, (number, rest) in marked:
        if rest in ("", "."):
            return _value(number)
    for index, (number, rest) in marked:
        # A heading may open with a number too, but has a title in capitals or more lines under it.
        is_heading = _HEADING.match(lines[index]) and (
            re.match(r"[.):]? ?[A-Z]|[.)] \w", rest) or (index + 1 < len(lines) and " " in rest)
        )
        if not is_heading:
            return None if re.match(r"[\\^]", rest) else _value(number)

    body = "\n".join(x for x in lines if not _HEADING.match(x) or re.search("(?i)answer|boxed", x))
    if (box := _last_box(body)) is not None:
        numbers = list(_NUMBER.finditer(box))
        is_formula = len(numbers) != 1 or "\\" in _DECORATION.sub("", _NUMBER.sub("", box))
        return None if is_formula or re.search(r"\d\^ ?\{?[-\d]", box) else _value(numbers[0])
    # A mark within a line is no heading, so what comes before it is only the working.
    results = (line.rpartition(MARK)[2] for line in lines[-1:] if not _HEADING.match(line))
    numbers = list(_NUMBER.finditer(next((x for x in results if x != lines[-1]), body)))
    return _value(numbers[-1]) if numbers else None


def _spelt_out(text: str) -> str:
    def fraction(found: re.Match[str]) -> str:
        top, bottom = unicodedata.normalize("NFKC", found[0]).split("\N{FRACTION SLASH}")
        return rf"\frac{{{top}}}{{{bottom}}}"

    return _VULGAR.sub(fraction, _WORDS.sub(r"\1", text))


def _after_mark(line: str) -> tuple[re.Match[str], str] | None:
    """The number that comes straight after a line's first mark, and the rest of the line."""
    if not (mark := _MARKED.search(line)) or not (number := _NUMBER.search(line, mark.end())):
        return None
    if _DECORATION.sub("", line[mark.end() : number.start()]).strip(" \t+:"):
        return None
    return number, _DECORATION.sub("", line[number.end() :]).strip()


def _last_box(text: str) -> str | None:
    """What it holds, if it is closed."""
    starts = [found.end() for found in _BOX.finditer(text)]
    if not starts:
        return None
    depth = 1
    for place in range(starts[-1], len(text)):
        depth += (text[place] == "{") - (text[place] == "}")
        if not depth:
            return text[starts[-1] : place]
    return None


def _value(number: re.Match[str]) -> Fraction | None:
    def read(text: str | None, default: int) -> Fraction:
        return Fraction(Decimal(re.sub(r"[^-+.\deE]", "", text))) if text else Fraction(default)

    top = read(number["top"] or number["first"], 0)
    if not (bottom := read(number["bottom"] or number["second"], 1)):
        return None
    size = read(number["whole"] or number["mixed"], 0) + top / bottom
    return -size if number["minus"] or number["inner_minus"] else size


def harness_matches(output: str, reference: str) -> dict[str, bool]:
    """GSM8K's two published figures. They compare spellings, so that 18.00 is not 18."""
    found = {
        "strict_match": _STRICT.findall(output)[:1],
        "flexible_extract": _FLEXIBLE.findall(output)[-1:],
    }
    wanted = [_normalised(reference)]
    return {name: list(map(_normalised, texts)) == wanted for name, texts in found.items()}


def _normalised(text: str) -> str:
    result = text.replace(",", "").replace("$", "").rpartition("#### ")[2]
    return re.sub(r"\.$", "", result).lower()
