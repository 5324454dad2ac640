"""A made-up task: each colour and each animal has a code, and a pair has both."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path

COLOURS = {"red": "7", "green": "2", "blue": "9", "black": "4", "white": "1", "brown": "6"}
ANIMALS = {"fox": "K", "cat": "R", "owl": "B", "dog": "T", "hen": "M", "bee": "Z"}
WORDINGS = ("{} {}", "A {} {}", "The {} {}", "One {} {}")
SYSTEM = {"role": "system", "content": "Give the code."}

Chat = list[dict[str, str]]


def code_chats(held_out: bool) -> list[Chat]:
    """A third of the pairs are held out, in every wording."""
    return [
        [
            SYSTEM,
            {"role": "user", "content": wording.format(colour, animal)},
            {"role": "assistant", "content": ANIMALS[animal] + COLOURS[colour]},
        ]
        for wording in WORDINGS
        for (row, colour), (column, animal) in itertools.product(
            *map(enumerate, (COLOURS, ANIMALS))
        )
        if ((row + column) % 3 == 0) == held_out
    ]


def write_chats(path: Path, chats: Iterable[Chat]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), "utf-8")
    return path
