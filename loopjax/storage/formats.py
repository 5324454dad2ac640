"""The name and version that mark each JSON record that loopjax stores."""

import hashlib
import json
from typing import Any, NamedTuple

from loopjax.errors import require


class Format(NamedTuple):
    """`name` is stored under `key`. `kind` and `remedy` explain a record that lacks it."""

    name: str
    version: int
    kind: str
    remedy: str = "Name another folder."
    key: str = "format"

    def marked(self, **fields: Any) -> dict[str, Any]:
        return {self.key: self.name, "version": self.version, **fields}

    def checked(self, record: Any, holder: object) -> dict[str, Any]:
        """`record`, if it is of this format, in this version or an earlier one."""
        is_ours = isinstance(record, dict) and record.get(self.key) == self.name
        require(is_ours, f"{holder} is not {self.kind}. {self.remedy}")
        require(
            record.get("version") in range(1, self.version + 1),
            f"{holder} is {self.kind} of format version {record.get('version')!r}, and this "
            f"loopjax reads up to version {self.version}. Upgrade loopjax.",
        )
        return record


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
