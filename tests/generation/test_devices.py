"""Types, batch sizes, windows and meshes: what lets a large model fit, and changes nothing else."""

import csv
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import loopjax
from loopjax.cli import main
from loopjax.data.tokenizer import Tokenizer
from loopjax.evaluation import scoring
from loopjax.generation import engine
from loopjax.layers.parameters import named_parameters
from loopjax.model.config import ModelConfig
from loopjax.parallel import batch_size
from loopjax.parallel.batch_size import decoding_rows, free_bytes

pytestmark = pytest.mark.interpreted

STORED = Path(__file__).parents[1] / "released" / "703d8b1"
RUN, EXPORT, TEXT = (str(STORED / name) for name in ("adamw", "export", "text.txt"))
TOKENS = [[49, 50, 32, 116, 105, 109, 101, 115]]


@pytest.fixture(scope="module")
def model():
    return loopjax.load(EXPORT)


@pytest.fixture
def batch_rows(monkeypatch):
    """The rows of each batch that is decoded or scored."""
    rows, decode, score = [], engine.decode_in_lockstep, scoring.score_depths
    monkeypatch.setattr(
        engine, "decode_in_lockstep", lambda *x: rows.append(len(x[-1].limits)) or decode(*x)
    )
    monkeypatch.setattr(
        scoring, "score_depths", lambda *x: rows.append(len(x[1]["inputs"])) or score(*x)
    )
    return rows


@pytest.mark.parametrize("source", [RUN, EXPORT], ids=["run", "export"])
def test_weights_in_bfloat16_compute_what_rounded_weights_do(source, tmp_path):
    rounded = shutil.copytree(EXPORT, tmp_path / "rounded")
    tensors = load_file(rounded / "model.safetensors")
    matrices = {k: v.astype(ml_dtypes.bfloat16) for k, v in tensors.items() if v.ndim == 2}
    save_file(tensors | matrices, rounded / "model.safetensors")

    held = loopjax.load(source, param_dtype="bfloat16")
    types = {name: value.dtype for name, value in named_parameters(held).items()}
    assert {name for name, kind in types.items() if kind == jnp.bfloat16} == matrices.keys()
    np.testing.assert_allclose(held(TOKENS).logits, loopjax.load(rounded)(TOKENS).logits, atol=1e-6)


def test_dtype_is_that_of_a_model_built_for_it(model, tmp_path):
    changed = shutil.copytree(EXPORT, tmp_path / "changed")
    fields = json.loads((changed / "config.json").read_text())
    fields["model"]["dtype"] = "bfloat16"
    (changed / "config.json").write_text(json.dumps(fields))
    narrow, wide = loopjax.load(changed)(TOKENS).logits, model(TOKENS).logits
    assert 0 < abs(narrow - wide).max() < 0.1
    np.testing.assert_array_equal(loopjax.load(EXPORT, dtype=jnp.bfloat16)(TOKENS).logits, narrow)
    np.testing.assert_array_equal(loopjax.load(changed, dtype="float32")(TOKENS).logits, wide)


@pytest.mark.parametrize("asked", [{"dtype": "float16"}, {"param_dtype": "auto"}, {"dtype": 16}])
def test_another_type_is_refused(asked):
    with pytest.raises(loopjax.UserError, match="float32 or bfloat16"):
        loopjax.load(EXPORT, **asked)


def test_scores_record_their_types_and_window_and_the_model_is_left_as_it_was(model, capsys):
    flags = ["--dtype", "bfloat16", "--param-dtype", "bfloat16", "--max-length", "12", "--json"]
    main(["eval", EXPORT, "--task", f"text={TEXT}", "--limit", "4", "--mesh", "1,1,1", *flags])
    printed = json.loads(capsys.readouterr().out)
    types = {"dtype": "bfloat16", "param_dtype": "bfloat16"}
    assert printed == loopjax.evaluate(model, {"text": TEXT}, limit=4, max_length=12, **types)
    assert printed[0].items() >= (types | {"max_length": 12}).items()
    [plain, _] = loopjax.evaluate(model, {"text": TEXT}, limit=4, max_length=12)
    assert (plain["dtype"], plain["param_dtype"]) == ("float32", "float32")
    assert plain["value"] != printed[0]["value"] == pytest.approx(plain["value"], rel=0.02)


@pytest.mark.slow
def test_a_diagnosis_records_them_too(tmp_path):
    flags = ["--limit", "2", "--loops", "2", "--mesh", "1,1,1", "--param-dtype", "bfloat16"]
    main(["diagnose", EXPORT, "--text", TEXT, "--workdir", str(tmp_path), *flags])
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    recorded = {(row["dtype"], row["param_dtype"], row["max_length"]) for row in rows}
    assert recorded == {("float32", "bfloat16", "16")}
    assert "from weights in bfloat16" in (tmp_path / "report.html").read_text()


def test_the_default_window_has_a_cap():
    config = ModelConfig(257, context=65536, width=8, heads=1, blocks=1)
    long = loopjax.LoopedTransformer(config, nnx.Rngs(0))
    long.tokenizer = Tokenizer.load("bytes")
    assert scoring.Scorer(long, None).settings["max_length"] == 4096
    assert scoring.Scorer(long, None, 8192).settings["max_length"] == 8192


def test_the_default_batch_follows_the_memory_and_changes_no_result(model, batch_rows, monkeypatch):
    prompts = [[n + 1] for n in range(20)]
    written = loopjax.generate(model, prompts, 3)
    scores = loopjax.evaluate(model, {"text": TEXT}, limit=4)
    assert batch_rows == [16, 16, 128]
    batch_rows.clear()
    for module in (engine, scoring):
        monkeypatch.setattr(module, "free_bytes", lambda model, mesh: 500_000)
    assert loopjax.generate(model, prompts, 3) == written
    [fewer, _] = loopjax.evaluate(model, {"text": TEXT}, limit=4)
    assert fewer["value"] == pytest.approx(scores[0]["value"], rel=1e-5)
    assert batch_rows == [4] * 6


def test_rows_are_those_whose_caches_fit(model):
    ouro = ModelConfig(
        49152, 4096, width=2048, heads=16, ffn_width=5632, blocks=24, dtype="bfloat16"
    )
    cache, mesh = 2 * 96 * 2048 * 2048 * 2, loopjax.make_mesh((1, 1, 1))
    for free, rows in ((0, 1), (7 * cache, 4), (14 * cache, 8), (100 * cache, 16)):
        assert decoding_rows(ouro, mesh, free, 2048, [4]) == rows
    assert decoding_rows(ouro, loopjax.make_mesh((1, 1, 2)), 8 * cache, 2048, [4]) == 8
    assert 0 < free_bytes(model, mesh) - free_bytes(jnp.zeros(10**6), mesh) < 4 * 10**6


@pytest.mark.parametrize(("chip", "logits"), [("gpu", 2**28), ("tpu", 2**27)])
def test_an_accelerator_sets_a_chunk_of_logits_aside_before_its_rows(chip, logits, monkeypatch):
    monkeypatch.setattr(batch_size, "is_cpu", lambda mesh: False)
    monkeypatch.setattr(batch_size, "platform", lambda: chip)
    config, mesh = ModelConfig(49152, 2048), loopjax.make_mesh((1, 1, 1))
    # Three float32 copies of the chunk, and room for 4 rows but not 8.
    free = 12 * logits + 6 * batch_size.scoring_row_bytes(config, mesh, 2048, False)
    assert batch_size.scoring_rows(config, mesh, free, 2048, 2**14) == 4
    assert decoding_rows(config, mesh, 12 * logits, 2048, [4], probes=True) == 1
    assert decoding_rows(config, mesh, 12 * logits, 2048, [4]) > 4


@pytest.mark.parametrize(
    ("options", "most"),
    [({"batch_size": "3"}, 3), ({"batch_size": "auto:2", "max_batch_size": 2}, 2)],
)
def test_the_harness_keeps_to_its_batch_size(model, batch_rows, options, most):
    harness = pytest.importorskip("loopjax.harness", exc_type=ModuleNotFoundError)
    served = harness.LoopjaxLM(model, param_dtype="bfloat16", **options)
    requests = [(str(n), {"max_gen_toks": 2}) for n in range(6)]
    served.generate_until([harness.Instance("generate_until", {}, r, 0) for r in requests])
    served.loglikelihood([harness.Instance("loglikelihood", {}, ("1", " times"), 0)])
    assert set(batch_rows) == {most}
    assert served.get_model_info()["param_dtype"] == "bfloat16"


def test_the_command_generates_on_a_mesh(capsys, batch_rows):
    command = ["generate", EXPORT, "--prompt", "12 times", "--max-new-tokens", "3"]
    main(command)
    alone = capsys.readouterr().out
    main([*command, "--mesh", "2,1,2", "--dtype", "float32"])
    assert capsys.readouterr().out == alone and set(batch_rows) == {1, 2}


@pytest.mark.parametrize("theirs", ["explicit", "auto"])
def test_a_callers_mesh_changes_nothing(model, theirs, tmp_path):
    expected = model(TOKENS).logits
    written = loopjax.generate(model, TOKENS, 3)
    devices = jax.devices()[5:]
    explicit = jax.make_mesh((3,), ("x",), devices=devices)
    with jax.set_mesh(explicit if theirs == "explicit" else loopjax.make_mesh((3, 1, 1), devices)):
        before = jax.sharding.get_mesh()
        sharded = loopjax.load(RUN, mesh=loopjax.make_mesh((1, 2, 1)))
        plan, key = loopjax.Plan.fixed(3), jax.random.key(0)
        logits = sharded(jnp.array(TOKENS), plan=plan, key=key).logits
        assert loopjax.generate(sharded, TOKENS, 3) == written
        loopjax.export(sharded, tmp_path / "model")
        assert jax.sharding.get_mesh() == before
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    assert logits.sharding.device_set == set(jax.devices()[:2])
    closed_over = jax.jit(lambda tokens: sharded(tokens).logits)(np.array(TOKENS))
    np.testing.assert_allclose(closed_over, expected, atol=1e-5)


def test_a_run_trained_with_an_accelerators_kernel_loads_anywhere(model, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    text = (run / "config.json").read_text()
    (run / "config.json").write_text(text.replace('"attention": "auto"', '"attention": "cudnn"'))
    assert "cudnn" in (run / "config.json").read_text()
    np.testing.assert_array_equal(loopjax.load(run)(TOKENS).logits, model(TOKENS).logits)
