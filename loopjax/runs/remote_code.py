"""How `transformers` finds the Python files of a released model. We only pass the names on."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class RemoteCode:
    # The class name of the checkpoint mapping whose layout those files read.
    family: str
    # Fields of config.json: `auto_map`, and the `architectures` that go with it.
    fields: dict[str, Any] = dataclasses.field(hash=False)
