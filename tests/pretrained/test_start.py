"""Training that starts from a saved model."""

import json
import shutil

import numpy as np
import pytest

import loopjax
from loopjax import UserError
from loopjax.config.run import parse_config
from loopjax.data.tokenizer import Tokenizer
from loopjax.parallel.mesh import make_mesh
from loopjax.training.start import start_from
from loopjax.training.step import Learner

pytestmark = pytest.mark.interpreted


@pytest.fixture
def source(release, tmp_path):
    folder = release("gpt2").write(tmp_path / "source")
    Tokenizer.load("bytes").save(folder)
    return folder


def begin(source, overrides=(), config="finetune"):
    overrides = {"init.source": str(source), **dict(overrides)}
    run = parse_config(loopjax.load_config(config, overrides))
    return start_from(run, source.parent / "run")


def first_model(run, start):
    learner = Learner(run, make_mesh((1, 2, 1)))
    return learner.network(start.parameters(learner))


@pytest.mark.parametrize(("layers", "parts"), [((1, 1), (1, 1, 1)), ((1, 2), (1, 2, 0))])
def test_one_loop_of_some_layers_is_the_original(layers, parts, source, tokens):
    model = first_model(*begin(source, {"init.loop_layers": layers, "init.loops": 2}))
    config, original = model.config, np.asarray(loopjax.load(source)(tokens).logits)
    assert (config.prelude, config.blocks, config.coda, config.loops) == (*parts, 2)
    np.testing.assert_allclose(model(tokens, loops=1).logits, original, atol=1e-5)
    assert abs(model(tokens).logits - original).max() > 0.1


def test_the_context_is_kept_and_not_forced_on_training(release, tmp_path):
    model = release("gpt2")
    model.config["n_positions"], model.tensors["wpe.weight"] = 8192, np.zeros((8192, 16), "f")
    source = model.write(tmp_path / "source")
    for overrides, sizes in (
        ({}, (8192, 256)),
        ({"train.length": 1024}, (8192, 1024)),
        ({"model.context": 256}, (256, 256)),
        ({"model.context": 512}, (512, 512)),
    ):
        run, _ = begin(source, {"data.tokenizer": "bytes", **overrides})
        assert (run.model.context, run.train.length) == sizes


def test_a_shorter_context_keeps_the_first_positions(source, release):
    table = first_model(*begin(source, {"model.context": 8})).position_embedding[...]
    np.testing.assert_array_equal(table, release("gpt2").tensors["wpe.weight"][:8])


def test_keys_that_the_weights_allow_are_honoured(source):
    assert begin(source)[0].model.loops == 1
    assert begin(source, {"model.loops": 4})[0].model.loops == 4
    assert (
        begin(source, {"init.loops": 8, "depth.kind": "uniform", "depth.min_loops": 6})[
            0
        ].model.loops
        == 8
    )
    agreeing = {"model.width": 16, "model.ffn_width": 64, "data.tokenizer": "bytes"}
    assert begin(source, agreeing | {"model.dtype": "bfloat16"})[0].model.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.width": 64}, "model.width is 64 here and 16 there"),
        ({"model.heads": 4}, "model.heads is 4 here and 2 there"),
        ({"model.ffn": "relu"}, "model.ffn is 'relu' here"),
        ({"model.context": 64}, "exceeds the 32 learned positions"),
        ({"model.loops": 2, "init.loops": 3}, "disagree"),
        ({"depth.kind": "uniform", "depth.min_loops": 2}, "exceeds model.loops=1"),
        ({"init.loop_layers": (1, 3)}, "which are 0 to 2"),
        ({"init.loop_layers": (2, 1)}, "which are 0 to 2"),
        ({"init.loop_layers": (-1, 1)}, "which are 0 to 2"),
        ({"data.tokenizer": "bpe:260"}, "trains a new tokenizer"),
    ],
)
def test_keys_that_the_weights_forbid_are_named(overrides, message, source):
    with pytest.raises(UserError, match=message):
        begin(source, overrides)


def test_a_config_with_another_model_is_refused(source):
    with pytest.raises(UserError, match=r"model\.width is 32 here.*'finetune'"):
        begin(source, config="lm:smoke")


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("ouro", {"init.loop_layers": (0, 0)}, "needs a plain transformer"),
        ("adaptive_memory", {"init.loops": 6}, "step scales for its 4 loops"),
        ("ouro", {}, "has no tokenizer.json"),
        ("ouro", {"data.tokenizer": "bytes"}, "257 ids.* only 97"),
    ],
)
def test_what_a_source_cannot_do(name, overrides, message, release, tmp_path):
    with pytest.raises(UserError, match=message):
        begin(release(name).write(tmp_path / "source"), overrides)


def test_another_tokenizer_is_refused(source, tmp_path):
    spec = json.loads((source / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    Tokenizer(spec).save(tmp_path / "other")
    with pytest.raises(UserError, match="is not the tokenizer of"):
        begin(source, {"data.tokenizer": str(tmp_path / "other")})


@pytest.mark.slow
def test_a_fine_tune_resumes_and_loads_without_its_source(source, tmp_path, assert_same_weights):
    (tmp_path / "text.txt").write_text("the cat sat on the mat. " * 200)
    run, original = tmp_path / "run", loopjax.load(source)
    overrides = {
        "init.source": str(source),
        "init.loop_layers": (1, 1),
        "init.loops": 2,
        "data.train": str(tmp_path / "text.txt"),
        "optimizer.learning_rate": 1e-2,
        "optimizer.warmup_steps": 0,
        "optimizer.frozen": ("position_embedding",),
        "train.length": 16,
        "train.steps": 10,
        "train.log_every": 5,
        "model.remat": "none",
        **{f"mesh.{axis}": 1 for axis in ("data", "fsdp", "tensor")},
    }
    loopjax.train("finetune", run, overrides)
    shutil.rmtree(source)
    model = loopjax.train("finetune", run, overrides | {"train.steps": 20})

    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [5, 10, 15, 20]
    assert rows[3]["loss"] < rows[2]["loss"] < rows[1]["loss"] < rows[0]["loss"]
    np.testing.assert_array_equal(model.position_embedding[...], original.position_embedding[...])
    loopjax.export(run, tmp_path / "export")
    for folder in (run, tmp_path / "export"):
        loaded = loopjax.load(folder)
        assert_same_weights(loaded, model)
        assert (loaded.loops, loaded.config.context) == (2, 32)
        assert loaded.tokenizer == original.tokenizer

    other = {"init.source": str(tmp_path / "export")}
    for change in ({"init.loop_layers": (0, 1)}, other, {"train.length": 8}):
        with pytest.raises(
            UserError, match=r"holds a different run|not the one that .* began with"
        ):
            loopjax.train("finetune", run, overrides | {"train.steps": 30} | change)

    again = start_from(parse_config({"init": {"source": run}}), tmp_path / "next")
    assert_same_weights(first_model(*again), model)
