"""How deep to run a model, and the file in which `diagnose` hands that on."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from loopjax.data.files import read_json
from loopjax.errors import UserError, require
from loopjax.halting.readouts import Exit, make_exit
from loopjax.limits import require_counts
from loopjax.model.transformer import LoopedTransformer
from loopjax.recurrence.plan import Plan, resolve_plan
from loopjax.storage.formats import Format
from loopjax.storage.paths import as_path, write_whole

FORMAT = Format("loopjax.policy", 1, "a policy", "Give the policy.json of loopjax diagnose.")


class Policy(NamedTuple):
    """With no readout, every token runs all the `loops`."""

    loops: int
    readout: str | None = None
    threshold: float | None = None
    delay: int = 0

    @property
    def exit(self) -> Exit | None:
        return make_exit(self.readout, self.threshold, self.delay)

    def __str__(self) -> str:
        if self.readout is None:
            return f"{self.loops} loop{'s' * (self.loops > 1)} for every token"
        return f"{self.readout} at {self.threshold:.4g} with a delay of {self.delay}"


def write_policy(path: Path, policy: Policy) -> None:
    record = FORMAT.marked(**policy._asdict())
    write_whole(path, json.dumps(record, indent=2) + "\n")


def read_policy(path: str | os.PathLike) -> Policy:
    record = FORMAT.checked(read_json(as_path(path)), path)
    del record["format"], record["version"]
    try:
        for key in record.keys() - set(Policy._fields):
            raise UserError(f"'{key}' is none of {', '.join(Policy._fields)}.")
        require_counts(1, loops=record.get("loops"))
        policy = Policy(**record)
        require(isinstance(policy.readout, str | None), "readout must be a name, or null.")
        make_exit(*policy[1:])
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return policy


def with_policy(path: str | os.PathLike | None, given: tuple, schedule: object) -> tuple:
    """A call's own values for a policy's fields, or else the file's, but never a mixture."""
    values = dict(zip(Policy._fields, given, strict=True)) | {"schedule": schedule}
    if path is None:
        loops, readout, threshold, delay = given
        require(
            delay is None or readout is not None,
            "A delay needs a readout, such as 'entropy' or 'gate'.",
        )
        return loops, readout, threshold, 0 if delay is None else delay
    clashes = " and ".join(name for name, value in values.items() if value is not None)
    require(not clashes, f"A policy sets the depth and the exit. Leave out {clashes}.")
    return read_policy(path)


def asked_plan(model: LoopedTransformer, loops: Any, schedule: Sequence[float] | None) -> Plan:
    plan, _ = resolve_plan(model.loops, loops, schedule)
    require(
        schedule is None or model.config.reads_schedule,
        "schedule has no effect: this model does not read step sizes. "
        f"Give loops={plan.max_loops} (--loops) in its place.",
    )
    return plan
