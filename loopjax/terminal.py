"""Text from a model or from a user's file, made safe to show in a terminal."""

# Every control character but the tab and the line feed.
_ESCAPES = {
    code: ascii(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if code not in (9, 10)
}


def printable(text: str) -> str:
    """With control characters spelt out, so that a terminal shows them and does not obey them."""
    return text.translate(_ESCAPES)
