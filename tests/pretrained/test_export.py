import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors import SafetensorError
from safetensors.numpy import load_file

import loopjax
from loopjax import UserError, cli
from loopjax.data.tokenizer import Tokenizer
from loopjax.parallel.mesh import make_mesh
from loopjax.pretrained import weights
from loopjax.pretrained.files import STAGING
from loopjax.pretrained.mapping import function_of, mapping_that, mappings
from loopjax.runs.remote_code import RemoteCode

pytestmark = pytest.mark.interpreted

NAMES = ["gpt2", "llama", "ouro", "huginn", "loopformer", "adaptive_memory"]


def filled(**settings):
    config = loopjax.ModelConfig(vocab_size=257, width=16, blocks=1, **settings)
    shapes = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: jax.device_put(random.random(x.shape, np.float32)), shapes)


def saved_fields(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_a_family_is_written_as_it_was_released(name, release, tmp_path):
    model, out = release(name), tmp_path / "out"
    loaded = loopjax.load(model.write(tmp_path / "in"), mesh=make_mesh((1, 2, 2)))
    loopjax.export(loaded, out)
    if name == "gpt2":
        model.drop(".attn.bias")
        model.tensors = {f"transformer.{key}": value for key, value in model.tensors.items()}

    written, fields = load_file(out / "model.safetensors"), saved_fields(out)
    assert written.keys() == model.tensors.keys()
    for key, value in model.tensors.items():
        tolerance = 1e-5 if key == "freqs_cis" else 0
        np.testing.assert_allclose(written[key], value, 0, tolerance, err_msg=key, strict=True)
    shared = fields.keys() & model.config.keys() - {"bos_token_id", "eos_token_id"}
    assert {key: fields[key] for key in shared} == {key: model.config[key] for key in shared}
    assert function_of(loopjax.load(out).config) == function_of(loaded.config)


@pytest.mark.parametrize("name", NAMES)
def test_a_model_that_differs_from_a_family_does_not_fit_it(name, release):
    fields = release(name).config
    family = mapping_that(lambda mapping: mapping.describes(fields))
    config = family.read(fields)
    assert family.fits(dataclasses.replace(config, init_std=0.5, dtype="bfloat16"))
    for change in ({"embedding_scale": 2.0}, {"injection": "add"}, {"block": loopjax.Block}):
        assert not family.fits(dataclasses.replace(config, **change))
    deeper = dataclasses.replace(config, loops=config.loops + 1)
    assert family.fits(deeper) == (name in ("ouro", "huginn", "adaptive_memory"))


def test_any_other_model_has_our_own_layout(tmp_path, assert_same_weights):
    model = filled(injection="add", prelude=1, tie_head=False, outputs=(3, 5))
    model.tokenizer = Tokenizer.load("bytes")
    loopjax.export(model, tmp_path)
    names = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in tmp_path.iterdir()} == {*names, "README.md"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert "prelude.0.attention.query.kernel" in load_file(tmp_path / "model.safetensors")
    loaded, fields = loopjax.load(tmp_path), saved_fields(tmp_path)
    assert (fields["model_type"], fields["version"], fields["eos_token_id"]) == ("loopjax", 1, 256)
    assert (loaded.config, loaded.tokenizer) == (model.config, model.tokenizer)
    assert_same_weights(loaded, model)

    for change, message in (
        ({"version": 2}, "version 2.*Upgrade"),
        ({"model": None}, "'model' is missing"),
        ({"model": fields["model"] | {"window": 8}}, "model.window"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(fields | change))
        with pytest.raises(UserError, match=message):
            loopjax.load(tmp_path)


class OwnBlock(loopjax.Block):
    pass


def test_a_users_block_is_named_and_never_imported(tmp_path, assert_same_weights):
    model, config = filled(block=OwnBlock), {"model": {"block": OwnBlock}}
    loopjax.export(model, tmp_path / "first")
    with pytest.raises(UserError, match=r"OwnBlock.*config="):
        loopjax.load(tmp_path / "first")
    loopjax.export(tmp_path / "first", tmp_path / "second", config=config)
    loaded = loopjax.load(tmp_path / "second", config=config)
    assert isinstance(loaded.groups[0].blocks[0], OwnBlock)
    assert_same_weights(loaded, model)


def test_a_users_network_is_refused(tmp_path):
    with pytest.raises(UserError, match="Only loopjax's own transformer"):
        loopjax.export(loopjax.Network(), tmp_path / "out")


def test_a_large_model_is_sharded(reference, tmp_path, monkeypatch, assert_same_weights):
    monkeypatch.setattr(weights, "SHARD_BYTES", 100_000)
    loopjax.export(reference / "huginn", tmp_path)
    shards = {path.name: load_file(path) for path in tmp_path.glob("model-*-of-*.safetensors")}
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(shards) > 2
    assert index["weight_map"] == {key: name for name in shards for key in shards[name]}
    assert_same_weights(loopjax.load(tmp_path), loopjax.load(reference / "huginn"))


def test_the_command_replaces_nothing(release, tmp_path, capsys):
    source, out = release("ouro").write(tmp_path / "in"), tmp_path / "new" / "out"
    cli.main(["export", str(source), "--out", str(out)])
    assert saved_fields(out)["model_type"] == "ouro"
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for taken in (out, source, tmp_path, source / "config.json"):
        with pytest.raises(SystemExit, match="1"):
            cli.main(["export", str(source), "--out", str(taken)])
        assert "Name a new or empty folder" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_failed_export_leaves_nothing(reference, tmp_path, monkeypatch):
    def full_disk(arrays, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(weights, "save_file", full_disk)
    with pytest.raises(UserError, match="No space left"):
        loopjax.export(reference / "ouro", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_export_under_way_is_neither_loaded_nor_joined(reference, tmp_path, monkeypatch):
    save = weights.save_file

    def look(*arguments, **options):
        save(*arguments, **options)
        with pytest.raises(UserError, match="unfinished export"):
            loopjax.load(tmp_path)
        with pytest.raises(UserError, match="unfinished export"):
            loopjax.export(reference / "huginn", tmp_path)

    monkeypatch.setattr(weights, "save_file", look)
    loopjax.export(reference / "ouro", tmp_path)
    assert saved_fields(tmp_path)["model_type"] == "ouro"
    assert not (tmp_path / STAGING).exists()


def test_a_file_that_appears_meanwhile_is_kept(reference, tmp_path, monkeypatch):
    mine = tmp_path / "config.json"
    monkeypatch.setattr(weights, "save_file", lambda *_, **__: mine.write_text("mine"))
    with pytest.raises(UserError, match="already holds"):
        loopjax.export(reference / "ouro", tmp_path)
    assert mine.read_text() == "mine"


OWN_FILES = {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "owner/name--own.Own"}}


@pytest.mark.parametrize("name", ["ouro", "huginn"])
def test_an_export_names_the_python_files_of_its_familys_release(name, release, tmp_path):
    model = release(name)
    released = model.config.pop("auto_map")
    loopjax.export(model.write(tmp_path / "in"), tmp_path / "out")
    assert saved_fields(tmp_path / "out")["auto_map"] == released


def test_a_sources_python_files_are_named_while_they_can_read_the_export(release, tmp_path):
    model = release("llama")
    model.config |= OWN_FILES
    source = model.write(tmp_path / "in")
    loopjax.export(loopjax.load(source, dtype="bfloat16"), tmp_path / "same")
    loopjax.export(source, tmp_path / "deeper", unroll=True, loops=2)
    loopjax.convert(source, tmp_path / "looped", loop_layers=(1, 1))
    loopjax.convert(source, tmp_path / "nanbeige", loop_layers=(0, 1))
    for name in ("same", "deeper"):
        assert saved_fields(tmp_path / name).items() >= OWN_FILES.items()
    assert "auto_map" not in saved_fields(tmp_path / "looped")
    assert "own" not in json.dumps(saved_fields(tmp_path / "nanbeige"))


@pytest.mark.slow
def test_a_fine_tune_names_its_sources_python_files(release, small_run, tmp_path):
    model = release("gpt2")
    model.config |= OWN_FILES
    keys = {key: value for key, value in small_run.items() if not key.startswith("model.")}
    keys |= {"init.source": str(model.write(tmp_path / "in")), "data.tokenizer": "bytes"}
    keys |= {"train.steps": 1, "train.length": 8, "optimizer.only": ("final_norm.*",)}
    loopjax.train("finetune", tmp_path / "run", keys)
    shutil.rmtree(tmp_path / "in")
    resumed = loopjax.train("finetune", tmp_path / "run", keys | {"train.steps": 2})
    for name, source in {"of_model": resumed, "of_run": tmp_path / "run"}.items():
        loopjax.export(source, tmp_path / name)
        assert saved_fields(tmp_path / name).items() >= OWN_FILES.items()


def test_a_run_folders_record_of_python_files_still_finds_its_mapping(release, tmp_path):
    model = loopjax.load(release("llama").write(tmp_path / "in"))
    model.remote_code = RemoteCode("Llama", OWN_FILES)  # As run folders spell it.
    loopjax.export(model, tmp_path / "out")
    assert saved_fields(tmp_path / "out").items() >= OWN_FILES.items()
    stored = "GPT2 Llama Qwen2 Qwen3 Ouro Huginn LoopFormer AdaptiveMemory TRM HRM HRMText Nanbeige"
    assert set(stored.split()) <= {type(mapping).__name__ for mapping in mappings()}


@pytest.mark.parametrize("order", [list, reversed])
def test_precedence_and_not_order_chooses_among_mappings(order, release, monkeypatch):
    every = list(order(mappings()))
    monkeypatch.setattr("loopjax.pretrained.mapping.mappings", lambda: every)

    def reader(fields):
        return type(mapping_that(lambda mapping: mapping.describes(fields))).__name__

    names = {"huginn": "Huginn", "retrofit_llama": "Retrofit", "llama": "Llama"}
    names["mor_token"] = "MixtureOfRecursions"
    assert {name: reader(release(name).config) for name in names} == names
    with pytest.raises(UserError, match="is both"):
        reader(release("mor_token").config | {"_class_name": "ParcaeConfig"})
