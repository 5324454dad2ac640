import re

import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.config.run import parse_config
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.model.cell import Cell
from loopjax.studies.definition import Design
from loopjax_experiments.families import get_study
from loopjax_experiments.families.designs import parameters, training_flops
from loopjax_experiments.families.untied import Untied

ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}


class Twice(Cell):
    def __call__(self, state, step):
        return self.run_blocks(self.run_blocks(state, step), step)


def test_every_design_matches_the_plain_loop_in_parameters_and_again_in_training_flops():
    design = Design(get_study("demo", own={"model.cell": Twice}), {})
    runs = {name: parse_config(design.run_config(name, 0)) for name in design.conditions}
    assert ("own", 0) in design.asked and runs["own"].model.cell is Twice
    for name in ("transformer", "loopformer", "parcae", "own"):
        assert parameters(runs[name]) == pytest.approx(parameters(runs["loop"]), rel=0.02)
        flops = training_flops(runs[f"{name}_flops"])
        assert flops == pytest.approx(training_flops(runs["loop"]), rel=0.02)
    assert runs["own_flops"].model.ffn_width < runs["loop"].model.ffn_width / 2


def test_a_twin_has_its_designs_flops_and_layers_for_each_loop():
    design = Design(get_study("demo"), {})
    for name in ("loop", "ouro"):
        tied, twin = (parse_config(design.run_config(n, 0)) for n in (name, f"{name}_untied"))
        # A traced block's attention is counted whole, and a shipped one's at its causal half.
        assert training_flops(twin) == pytest.approx(training_flops(tied), rel=0.07)
        assert parameters(twin) > 4 * parameters(tied)


@pytest.mark.interpreted
def test_the_twin_of_a_plain_loop_is_a_plain_transformer():
    sizes = {"vocab_size": 7, "context": 4, "width": 8, "heads": 2}
    twin = loopjax.LoopedTransformer(
        loopjax.ModelConfig(**sizes, blocks=1, loops=3, block=Untied), nnx.Rngs(0)
    )
    plain = loopjax.LoopedTransformer(loopjax.ModelConfig(**sizes, blocks=3, loops=1), nnx.Rngs(1))
    weights = {
        re.sub(r"0\.later\.(\d)", lambda match: str(int(match[1]) + 1), name): value
        for name, value in named_parameters(twin).items()
    }
    plain, tokens = with_parameters(plain, named_parameters(plain) | weights), [[1, 2, 3, 4]]
    np.testing.assert_allclose(twin(tokens).logits, plain(tokens).logits, atol=1e-5)


@pytest.mark.slow
def test_a_design_takes_its_best_rate_and_exits_within_half_the_flops(tmp_path):
    options = {"conditions": "loop", "rate_factors": "0.001,1", "measure.readouts": "entropy"}
    results = loopjax.study("families:smoke", tmp_path, ONE_DEVICE | options)
    value = {row["metric"]: row["value"] for row in results.rows}
    slow, usual, too_fast = results.where(metric="search_loss").rows
    assert usual["value"] < slow["value"] and value["learning_rate"] == usual["rate"]
    assert too_fast["rate_factor"] == 1000
    # The threshold is chosen on eight rows and measured on eight others, which differ a little.
    assert value["exit_flops"] / value["flops"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_a_routed_design_is_measured_causally_and_with_hindsight(tmp_path):
    study = get_study("smoke")
    study.conditions.update({name: {} for name in study.conditions if "flops" in name})
    results = loopjax.study(study, tmp_path, ONE_DEVICE | {"conditions": "mor_expert"})
    value = {row["metric"]: row["value"] for row in results.rows}
    assert 1 < value["depth"] < 4 and value["loss"] != value["loss_with_hindsight"]
    assert value["cache_bytes"] == pytest.approx(2 * 16 * 4 * value["depth"])
    assert "may see later tokens" in (tmp_path / "report.html").read_text()
