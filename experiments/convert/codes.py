"""A made-up task: give the code letter of the animal in a phrase."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path

CODES = dict(zip(("fox", "cat", "owl", "dog", "hen", "bee", "cow", "ant"), "KRQTMZJP", strict=True))
COLOURS = ("red", "green", "blue", "black", "white", "brown")
WORDINGS = ("A {} {} ran", "I saw the {} {}")
SYSTEM = {"role": "system", "content": "Give the code."}

Chat = list[dict[str, str]]


def code_chats(held_out: bool) -> list[Chat]:
    """A third of the pairs of a colour and an animal are held out, in every wording."""
    pairs = itertools.product(enumerate(COLOURS), enumerate(CODES))
    return [
        [
            SYSTEM,
            {"role": "user", "content": wording.format(colour, animal)},
            {"role": "assistant", "content": CODES[animal]},
        ]
        for (row, colour), (column, animal) in pairs
        for wording in WORDINGS
        if ((row + column) % 3 == 0) == held_out
    ]


def write_chats(path: Path, chats: Iterable[Chat]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), "utf-8")
    return path
