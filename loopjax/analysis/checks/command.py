"""`loopjax.check`, and what it returns."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from loopjax.analysis.checks.findings import CHECKS, Finding
from loopjax.analysis.checks.subject import subject_of
from loopjax.compilation import keep_compiled_programs
from loopjax.model.weights_mesh import on_mesh_of, without_mesh

log = logging.getLogger("loopjax")


@dataclasses.dataclass(frozen=True, repr=False)
class Checked:
    """True if no check failed."""

    findings: dict[str, Finding]

    @property
    def faults(self) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.passed is False]

    def __bool__(self) -> bool:
        return not self.faults

    def __repr__(self) -> str:
        words = {True: "passed", False: "FAILED", None: "skipped"}
        lines = (f"{name:10} {words[f.passed]:8} {f.detail}" for name, f in self.findings.items())
        return "\n".join(lines)


@without_mesh()
def check(
    model: Any, overrides: Mapping[str, Any] | None = None, *, frozen: Sequence[str] = ()
) -> Checked:
    """Looks for four faults, in float32, with any weights that are all zero moved off it.

    They are a later token that changes an earlier logit (`causality`), cached decoding that differs
    from the full pass (`cache`), a row that depends on its batch (`rows`), and a parameter that
    gets no gradient (`gradients`).

    Args:
        model: A model or its folder, or else a `ModelConfig` or a run's config. A config is
            shrunk and given random weights, and its gradients are those of its own objective.
        overrides: Values for a config's dotted keys.
        frozen: Patterns of parameters that need no gradient, besides those that a config freezes.

    Returns:
        The `findings` by name, and the names of the `faults`. It is true if there are none.
    """
    keep_compiled_programs()
    subject = subject_of(model, overrides or {}, [frozen] if isinstance(frozen, str) else frozen)
    with on_mesh_of(subject.model):
        checked = Checked({name: find(subject) for name, find in CHECKS.items()})
    if not checked:
        log.warning("The model fails the check of %s.", " and of ".join(checked.faults))
    return checked
