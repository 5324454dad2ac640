import json

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import loopjax
from loopjax.analysis.checks.subject import subject_of
from loopjax.cli import main
from loopjax.pretrained.mapping import function_of

pytestmark = pytest.mark.interpreted

CHECKED = {}
SMALL = {"model.width": 16, "model.heads": 2, "model.loops": 2}
# Their other sizes differ only in numbers, or need a user's files, and each takes long to compile.
FORMS = {
    "trm": ["smoke"],
    "hrm": ["smoke_maze"],
    "hrm_text": ["smoke"],
    "parcae": ["smoke"],
    "mor": ["smoke", "smoke_token"],
    "nanbeige": ["smoke"],
    "dory": ["smoke"],
    "loom": ["smoke"],
}


def shipped_configs():
    for each in loopjax.shipped()["configs"]:
        name = each["name"]
        if name in FORMS:
            yield from (f"{name}:{size}" for size in FORMS[name])
            continue
        yield from (f"{name}:{size}" for size in each["sizes"])
        yield from (f"{name}:smoke_{other}" for other in each["relatives"])


@pytest.mark.slow
@pytest.mark.parametrize("name", list(shipped_configs()))
def test_every_shipped_config_passes(name, random_model, tmp_path):
    overrides = {}
    if name.startswith("finetune"):
        loopjax.export(random_model("llama"), tmp_path / "source")
        overrides = {"init.source": tmp_path / "source"}
        overrides |= {"init.loop_layers": (1, 1)} if "looped" in name else {}
        overrides |= {"init.loop_layers": (1, 1), "init.prelude": 0} if "retrofit" in name else {}
        overrides |= {"init.loops": 2} if "gate" in name else {}
    # Sizes of one recipe shrink to the same model, which is checked once.
    subject = subject_of(name, overrides, ())
    config = getattr(subject.model, "config", None)
    form = repr((config and function_of(config), subject.objective, subject.trained, subject.plan))
    if form not in CHECKED:
        CHECKED[form] = loopjax.check(name, overrides)
    checked = CHECKED[form]
    assert checked, checked
    assert checked.findings["rows"].passed and checked.findings["gradients"].passed


class Planted(loopjax.Cell):
    """Each fault lies behind a weight that starts at zero."""

    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.scale = nnx.Param(jnp.zeros(config.width))

    def __call__(self, state, step):
        return self.run_blocks(state + self.scale[...] * self.fault(state), step)


class SeesAhead(Planted):
    def fault(self, x):
        return x.mean(1, keepdims=True)


class ShiftsTokens(Planted):
    def fault(self, x):
        return jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]


class MixesRows(Planted):
    def fault(self, x):
        return x.mean(0, keepdims=True)


class CutsGradient(Planted):
    def __call__(self, state, step):
        return self.run_blocks(state + jax.lax.stop_gradient(self.scale[...]), step)


class GateSeesAhead(loopjax.Cell):
    def gate_logit(self, state, iteration, loops):
        return state[..., 0] - state[..., 0].mean(1, keepdims=True)


@pytest.mark.parametrize(
    ("cell", "faults"),
    [
        (SeesAhead, ["causality", "cache"]),
        (GateSeesAhead, ["causality"]),
        (ShiftsTokens, ["cache"]),
        (MixesRows, ["rows"]),
        (CutsGradient, ["gradients"]),
    ],
)
def test_a_planted_fault_is_caught(cell, faults):
    checked = loopjax.check("lm:smoke", SMALL | {"model.cell": cell})
    assert checked.faults == faults and not checked


def test_a_frozen_parameter_is_skipped_and_visibility_is_respected():
    frozen = {"model.cell": CutsGradient, "optimizer.frozen": ("*.scale",)}
    assert loopjax.check("lm:smoke", SMALL | frozen)
    config = loopjax.ModelConfig(width=16, heads=2, cell=SeesAhead, visibility="bidirectional")
    passed = {name: found.passed for name, found in loopjax.check(config).findings.items()}
    assert passed == {"causality": None, "cache": None, "rows": True, "gradients": True}


def test_the_command_names_what_a_configs_own_objective_leaves_untrained(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["check", "lm:smoke", "--config.model.gate=linear", "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (
        not found["passed"] and "groups.0.gate.kernel" in found["findings"]["gradients"]["detail"]
    )
    main(["check", "lm:smoke"])
    assert capsys.readouterr().out.count("passed") == 4
