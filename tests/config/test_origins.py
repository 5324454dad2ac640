"""A config knows which keys the user set, and refuses those that nothing would read."""

import contextlib
import copy
import functools
import json
import pickle
from pathlib import Path

import optax
import pytest
from ml_collections import ConfigDict

import loopjax
from loopjax import Study, UserError, load_config
from loopjax.config.run import parse_config
from loopjax.runs.folder import as_json
from loopjax.studies.definition import Design, find_study
from loopjax.training.objectives import make_objective
from loopjax.training.start import start_from

pytestmark = pytest.mark.interpreted

SHIPPED = loopjax.shipped()
STORED = Path(__file__).parents[1] / "released" / "27288ee"


def parsed(config, overrides=None):
    return parse_config(load_config(config, overrides))


def test_a_key_set_to_its_default_is_known_however_it_was_set():
    assigned = load_config("lm:smoke")
    assigned.model.loops = 4
    updated = load_config("lm:smoke")
    updated.update_from_flattened_dict({"model.loops": 4})
    for config in (
        *(assigned, updated, copy.deepcopy(assigned), pickle.loads(pickle.dumps(assigned))),
        *(ConfigDict(assigned), load_config("lm:smoke", {"model.loops": 4})),
        *({"model": {"loops": 4}}, ConfigDict({"model": {"loops": 4}})),
    ):
        assert parsed(config).chosen - {"seed"} == {"model.loops"}
    assert parsed("lm:smoke").chosen == parsed(loopjax.default_config()).chosen == set()


def test_a_config_that_is_written_out_in_full_chooses_only_what_differs():
    listed = json.loads(json.dumps(as_json(load_config({"train": {"steps": 7}}))))
    assert parsed(listed).chosen - {"model.options", "seed"} == {"train.steps"}


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        ("lm:smoke", {"depth.sigma": 2.0}),
        ("lm:smoke", {"depth.sigma": 0.5}),  # its default
        ("lm:smoke", {"depth.min_loops": 2}),
        ("lm:smoke", {"depth.gradient_loops": 9}),
        ("lm:smoke", {"depth.kind": "progressive", "depth.gradient_loops": 2}),
        ("lm:smoke", {"optimizer.decay_share": 0.9}),
        ("lm:smoke", {"optimizer.muon_momentum": 0.9}),
        ("lm:smoke", {"optimizer.muon_except": ("*.up.*",)}),
        ("lm:smoke", {"optimizer.kind": "sgd", "optimizer.weight_decay": 0.1}),
        ("lm:smoke", {"optimizer.kind": optax.sgd, "optimizer.b1": 0.8}),
        ("lm:smoke", {"optimizer.step_scale_boost": 3}),
        ("lm:smoke", {"reuse.kind": "freeze"}),
        ("lm:smoke", {"reuse.start_step": 3}),
        ("lm:smoke", {"eval.shots": 5}),
        ("lm:smoke", {"eval.limit": 3}),
        ("finetune", {"init.fold_by": "mean"}),
        ("finetune:answers", {"data.separator": "--"}),
        ("ouro:smoke", {"objective.rate": 0.5}),
        ("halting:smoke", {"task.pass_accuracy": 0.5}),
        ("mealy:smoke", {"train.length": 8}),
        ("trm:smoke", {"depth.gradient_loops": 1}),
        ("trm:smoke", {"depth.kind": "uniform"}),
        ("trm:smoke", {"data.valid_tokens": 64}),
        ("trm:smoke", {"data.format": "csv"}),
        ("arithmetic:demo", {"data.train": "a.txt"}),
        ("arithmetic:demo", {"data.tokenizer": "bpe:300"}),
        ("arithmetic:demo", {"data.mask_documents": True}),
        ("maze:smoke", {"data.train": "a.txt"}),
        ("lm:smoke", {"init.source": "a", "init.prelude": 0}),
        ("lm:smoke", {"model.adapter_bias": True}),
        ("lm:smoke", {"model.modulation_init": "normal"}),  # its default
        ("trm:smoke", {"model.heads": 4}),
        ("trm:smoke", {"model.cell": None, "objective.exploration": 0.2}),
        ("lm:smoke", {"reuse.sequences": 0, "reuse.share": 0.5}),
        ("lm:smoke", {"objective.kind": "progressive", "objective.alpha": 0.5}),
        (
            "lm:smoke",
            {"objective.kind": "distill", "objective.alpha": 0, "objective.temperature": 2},
        ),
        (
            "memory:smoke",
            {"optimizer.schedule": "wsd", "optimizer.final_share": 1, "optimizer.decay_share": 0.5},
        ),
        ("mealy:smoke", {"train.needs_data": True}),
        ("mealy:smoke", {"task.pass_accuracy": 0, "task.probe": "last"}),
        ("mealy:smoke", {"task.stages": 3, "task.stage_steps": 5}),
        ("trm:smoke", {"data.train": "a.csv", "task.clues": 5}),
        ("trm:smoke", {"task.kind": "maze", "data.train": "a.csv", "task.count": 5}),
    ],
)
def test_a_key_that_nothing_reads_is_refused_by_name(config, keys):
    with pytest.raises(UserError, match=rf"{list(keys)[-1]} has no effect"):
        parsed(config, keys)


@pytest.mark.parametrize(
    ("config", "keys", "left_over"),
    [
        ("lm:base", {"depth.kind": "fixed"}, lambda run: run.depth.max_loops),
        ("lm:base", {"depth.kind": "progressive"}, lambda run: run.depth.gradient_loops),
        ("parcae:smoke", {"depth.kind": "fixed"}, lambda run: run.depth.by_row),
        ("parcae:smoke", {"model.qk_norm": False}, lambda run: run.model.qk_norm_eps),
        ("lm:smoke", {"task.kind": "sudoku"}, lambda run: run.make_task().data.valid_tokens),
        ("lm:smoke", {"model.cell": "mor_token"}, lambda run: run.model.injection != "none"),
        ("trm:smoke", {"model.block": None}, lambda run: "mixer_width" in run.model.options),
        ("finetune:retrofit", {"init.loop_layers": ()}, lambda run: run.init.prelude),
        ("arithmetic:demo", {"task.kind": "text"}, lambda run: not run.text_model()),
        ("mealy:smoke", {"task.kind": "facts"}, lambda run: hasattr(run.make_task(), "length")),
        (
            "maze:smoke",
            {"objective.kind": "last_loop"},
            lambda run: vars(make_objective(run.objective)),
        ),
    ],
)
def test_a_recipes_leftover_is_dropped(config, keys, left_over):
    assert not left_over(parsed(config, keys))


def test_switching_a_key_off_and_overriding_ones_own_config_are_no_mistakes():
    parsed("lm:base", {"depth.kind": "fixed", "depth.max_loops": None})
    parsed("lm:smoke", {"optimizer.kind": "sgd", "optimizer.weight_decay": 0})
    parsed("lm:smoke", {"model.cell": "mor_token", "model.injection": "none", "model.state_std": 0})
    mine = load_config("lm:smoke", {"depth.kind": "uniform", "depth.min_loops": 2})
    assert parsed(mine, loopjax.same_flops(mine)).depth.min_loops == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.lora_blocks": "all"}, None),
        (
            {"model.lora_loops": 7},
            "model.lora_loops is set to 7, but it is . in the model of init.source",
        ),
        ({"model.adapter_bias": True}, "model.adapter_bias has no effect unless model.injection"),
        ({"optimizer.step_scale_boost": 3}, "step_scale_boost has no effect without"),
        ({"depth.gradient_loops": 99}, "gradient_loops has no effect when no step runs"),
    ],
)
def test_beside_a_source_its_model_decides_what_is_read(keys, message):
    run = parsed("finetune", {"init.source": str(STORED / "lora"), **keys})
    with pytest.raises(UserError, match=message) if message else contextlib.nullcontext():
        assert start_from(run, None)[0].model.lora_rank


def test_a_task_that_a_function_makes_may_hold_examples_out():
    keys = {"task.kind": lambda **_: loopjax.Task(), "train.validate_every": 2}
    assert parsed("mealy:smoke", keys).train.validate_every == 2


def test_an_option_of_another_objective_is_refused_if_the_user_set_it():
    run = parsed("loopformer:smoke", {"objective.kind": "last_loop", "objective.group_rows": 2})
    with pytest.raises(UserError, match=r"objective\.group_rows"):
        make_objective(run.objective)


def test_a_key_of_a_study_must_suit_one_of_its_conditions():
    study = Study("lm:smoke", {"fixed": {}, "drawn": {"depth.kind": "poisson"}})
    design = Design(study, {"depth.sigma": 2.0, "conditions": "fixed"})
    sigma = functools.partial(design.run_config, seed=0)
    assert [parse_config(sigma(name)).depth.sigma for name in study.conditions] == [0.5, 2.0]
    with pytest.raises(UserError, match=r"depth\.jitter has no effect"):
        Design(study, {"depth.jitter": 2})
    tuning = Study("finetune", {"plain": {}, "adapted": {"model.lora_rank": 2}})
    design = Design(tuning, {"init.source": "a", "model.lora_loops": 2})
    runs = [parse_config(design.run_config(name, 0)) for name in tuning.conditions]
    assert [run.asked.get("model.lora_loops") for run in runs] == [None, 2]
    with pytest.raises(UserError, match=r"Condition 'a': depth\.sigma has no effect"):
        Design(Study("lm:smoke", {"a": {"depth.sigma": 1.0}}), {})


@pytest.mark.parametrize("name", [each["name"] for each in SHIPPED["studies"]])
def test_a_shipped_study_could_be_a_users_own(name):
    study = find_study(f"{name}:smoke")
    assert Design(study, {}).conditions.keys() == study.conditions.keys()


@pytest.mark.parametrize(
    "config",
    [
        *("lm:base", "reuse:paper", "hrm_text:paper_text", "ouro:paper", "nanbeige:paper"),
        *("loopformer:paper", "memory:paper", "mor:paper", "parcae:paper", "hrm:paper"),
        *("trm:paper", "trm:paper_maze"),
    ],
)
def test_a_large_size_asks_for_data(config, tmp_path):
    with pytest.raises(UserError, match=r"Name one with --config\.data\.train"):
        loopjax.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
