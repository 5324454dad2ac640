import re

import jax
import pytest

from loopjax_experiments.speed.abstract import lower_step, make_learner

BATCH, LENGTH, WIDTH = 8, 32, 32


def compiled(overrides):
    sizes = {"model.vocab_size": 257, "train.batch_size": BATCH, "model.context": LENGTH}
    return lower_step(make_learner("lm:smoke", sizes | overrides, jax.devices()[:1])).compile()


def test_a_loop_costs_one_hidden_state_of_memory_and_no_more_code():
    short, long = (compiled({"model.loops": loops}) for loops in (4, 64))
    growth = long.memory_analysis().temp_size_in_bytes - short.memory_analysis().temp_size_in_bytes
    assert 0.5 < growth / 60 / (BATCH * LENGTH * WIDTH * 4) < 1.25
    assert long.as_text().count("\n") < 1.05 * short.as_text().count("\n")


def test_whole_logits_never_exist():
    vocabulary, length = 50_000, 512
    step = compiled({"model.vocab_size": vocabulary, "model.context": length})
    assert step.memory_analysis().temp_size_in_bytes < BATCH * length * vocabulary * 4 / 2


@pytest.mark.slow
def test_keeping_products_multiplies_no_weight_again_and_holds_less_than_keeping_all():
    steps = {remat: compiled({"model.remat": remat}) for remat in ("loop", "products", "none")}
    held = [step.memory_analysis().temp_size_in_bytes for step in steps.values()]
    assert held == sorted(set(held))
    again = re.compile(r"rematted_computation/\.\.\.i,io->\.\.\.o/dot_general")
    assert again.search(steps["loop"].as_text())
    assert not again.search(steps["products"].as_text())
