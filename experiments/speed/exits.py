"""Both sides of the comparisons of early exit: one model, with a readout and without."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Int

import loopjax
from loopjax_experiments.speed.halting import CONFIG, gate_at_half_depth
from loopjax_experiments.speed.ours import usage
from loopjax_experiments.speed.sides import Job

__all__ = ["calibrate", "run", "usage"]

PROMPTS, SHORTEST, LONGEST, BATCH, NEW_TOKENS = 64, 4, 32, 16, 64
ROWS, LENGTH = 8, 256


def _model(scratch: Path) -> loopjax.Network:
    """The run in the scratch folder, or else random weights, whose gate spreads exits widely."""
    run = scratch / "run"
    return loopjax.load(run) if run.exists() else loopjax.LoopedTransformer(CONFIG, nnx.Rngs(0))


def _work(model: loopjax.Network, work: str, text: str | None) -> Any:
    """From a rule to each token's depth. Tokens are bytes of `text`, or else random."""
    rng = np.random.default_rng(0)
    source = np.fromfile(text, np.uint8) if text else rng.integers(0, 256, 2**16)

    def piece(length: int) -> Int[np.ndarray, " length"]:
        return source[rng.integers(len(source) - length) :][:length].astype(np.int32)

    tokens = np.stack([piece(LENGTH) for _ in range(ROWS)])
    prompts = [piece(length).tolist() for length in rng.integers(SHORTEST, LONGEST + 1, PROMPTS)]

    def score(rule: dict[str, Any]) -> Any:
        return jax.block_until_ready(model(tokens, **rule)).exit_loops

    def generate(rule: dict[str, Any]) -> Any:
        options = {"temperature": 1.0 if text else 2.0, "stop_tokens": (), "batch_size": BATCH}
        asked: dict[str, Any] = options | rule | {"return_depths": True}
        return [new.depths for new in loopjax.generate(model, prompts, NEW_TOKENS, **asked)]

    return score if work == "score" else generate


def calibrate(scratch: Path, work: str, text: str | None) -> Job:
    """Stores the gate's threshold for half depth. The job gives each depth's share of tokens."""
    model = _model(scratch)
    timed = _work(model, work, text)
    rule = gate_at_half_depth(timed, model.loops)
    (scratch / "rule.json").write_text(json.dumps(rule))
    depths = np.ravel(timed(rule)).astype(int)
    return lambda: (np.bincount(depths, minlength=model.loops + 1)[1:] / depths.size).tolist()


def run(scratch: Path, work: str, text: str | None, exits: bool) -> Job:
    timed = _work(_model(scratch), work, text)
    rule = json.loads((scratch / "rule.json").read_text()) if exits else {}

    def job() -> None:
        timed(rule)

    return job
