"""The forms that a stored model takes, and every way in which one is refused."""

import json
import subprocess
import sys

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import load_file, save_file

import loopjax
from loopjax import UserError
from loopjax.data.bpe import byte_level_spec
from loopjax.data.tokenizer import Tokenizer
from loopjax.parallel.mesh import make_mesh

pytestmark = pytest.mark.interpreted

INDEX = "model.safetensors.index.json"


def write_sharded(model, folder):
    (model.write(folder) / "model.safetensors").unlink()
    homes = {key: f"part-{index % 2}.safetensors" for index, key in enumerate(model.tensors)}
    for name in set(homes.values()):
        save_file({k: v for k, v in model.tensors.items() if homes[k] == name}, folder / name)
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Stands in for the hub, with a folder for each model."""
    root = tmp_path / "hub"

    def download(name, file):
        if not (root / name).is_dir():
            raise OSError("404 Repository Not Found\nwith a long explanation")
        if not (root / name / file).exists():
            raise errors.EntryNotFoundError("404")
        return str(root / name / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return root


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_half_precision_shards(dtype, release, tmp_path, assert_same_weights):
    half, full = release("huginn"), release("huginn")
    half.tensors = {key: value.astype(dtype) for key, value in half.tensors.items()}
    full.tensors = {key: value.astype(np.float32) for key, value in half.tensors.items()}
    loaded = loopjax.load(write_sharded(half, tmp_path / "half"))
    assert_same_weights(loaded, loopjax.load(full.write(tmp_path / "full")))


def test_gpt2_keys_with_their_prefix(release, tmp_path, assert_same_weights):
    model = release("gpt2")
    bare = loopjax.load(model.write(tmp_path / "bare"))
    model.tensors = {f"transformer.{key}": value for key, value in model.tensors.items()}
    model.tensors["lm_head.weight"] = model.tensors["transformer.wte.weight"]
    assert_same_weights(loopjax.load(model.write(tmp_path / "prefixed")), bare)


def test_weights_are_sharded_over_a_mesh(reference):
    sharded = loopjax.load(reference / "ouro", mesh=make_mesh((1, 4, 2)))
    kernel = sharded.groups[0].blocks[0].ffn.up.kernel[...]
    assert {shard.data.shape for shard in kernel.addressable_shards} == {(12, 40)}
    expected = load_file(reference / "ouro" / "expected.safetensors")
    logits = sharded(expected["input_ids"]).logits
    np.testing.assert_allclose(logits, expected["logits_loops_4"], rtol=0, atol=1e-4)
    with pytest.raises(UserError, match="Auto axes"):
        loopjax.load(reference / "ouro", mesh=jax.sharding.Mesh(jax.devices(), ("x",)))


@pytest.mark.parametrize(
    ("listed", "chosen"),
    [(257, 257), ([257, 256], 256), ([999, 257], 257), (None, 256), (999, 256)],
)
def test_the_config_names_the_end_of_text(listed, chosen, release, tmp_path):
    model, spec = release("gpt2"), byte_level_spec()
    model.config["eos_token_id"] = listed
    assert loopjax.load(model.write(tmp_path)).tokenizer is None
    spec["added_tokens"].append(spec["added_tokens"][0] | {"id": 257, "content": "<stop>"})
    Tokenizer(spec).save(tmp_path)
    assert loopjax.load(tmp_path).tokenizer.end_of_text == chosen


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_theta": None},
        {"rope_scaling": {"type": "default"}},
        {"sliding_window": 4096, "use_sliding_window": False},
        {"hidden_size": 48.0, "early_exit_threshold": 1, "attention_dropout": 0.1},
    ],
)
def test_other_spellings_of_the_same_model(fields, release, reference, tmp_path):
    model = release("ouro")
    model.config |= fields
    assert loopjax.load(model.write(tmp_path)).config == loopjax.load(reference / "ouro").config


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("llama", "model_type", "mistral"),
        ("llama", "model_type", None),
        ("llama", "model_type", ["llama"]),
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        ("llama", "rope_scaling", "yarn"),
        ("llama", "rope_parameters", {"rope_type": "yarn", "rope_theta": 1e4}),
        ("llama", "rope_interleaved", True),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "hidden_act", "gelu"),
        ("llama", "attention_bias", True),
        ("llama", "quantization_config", {"quant_method": "gptq"}),
        ("llama", "hidden_size", "48"),
        ("llama", "num_key_value_heads", 3),
        ("llama", "vocab_size", 0),
        ("llama", "tie_word_embeddings", "false"),
        ("ouro", "early_exit_threshold", 0.5),
        ("ouro", "use_sliding_window", True),
        ("ouro", "layer_types", ["full_attention", "sliding_attention"]),
        ("ouro", "rope_scaling", {"type": "linear", "factor": 2.0}),
        ("ouro", "total_ut_steps", 0),
        ("gpt2", "activation_function", "silu"),
        ("gpt2", "sliding_window", 8),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "add_cross_attention", True),
        ("huginn", "injection_type", "add"),
        ("huginn", "nonlin_name", "GELU"),
        ("huginn", "n_embd", -48),
        ("adaptive_memory", "halt_threshold", 0.9),
    ],
)
def test_a_field_that_we_cannot_honour_is_named(name, field, value, release, tmp_path):
    model = release(name)
    model.config[field] = value
    with pytest.raises(UserError, match=rf"config\.json: .*{field}"):
        loopjax.load(model.write(tmp_path))


def test_a_missing_field_is_named(release, tmp_path):
    model = release("ouro")
    del model.config["total_ut_steps"]
    with pytest.raises(UserError, match="total_ut_steps is missing"):
        loopjax.load(model.write(tmp_path))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("transformer.ln_f.weight", None, r"missing: transformer\.ln_f\.weight\)"),
        ("transformer.adapter.bias", np.zeros(48, "f"), r"unexpected: transformer\.adapter\.bias"),
        (
            "transformer.adapter.weight",
            np.zeros((96, 48), "f"),
            r"adapter\.weight is \(96, 48\) and should be \(48, 96\)",
        ),
        ("transformer.ln_f.weight", np.ones(48, np.int8), r"ln_f\.weight .* has type I8"),
        ("lm_head.weight", np.zeros((97, 48), "f"), r"ties the head .* lm_head\.weight differs"),
    ],
)
def test_a_wrong_tensor_is_named(key, value, message, release, tmp_path):
    model = release("huginn")
    model.drop(key)
    model.tensors |= {} if value is None else {key: value}
    with pytest.raises(UserError, match=message):
        loopjax.load(model.write(tmp_path))


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file_is_named(kept, release, tmp_path):
    path = write_sharded(release("ouro"), tmp_path) / "part-1.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"part-1\.safetensors .* is truncated"):
        loopjax.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "broken JSON"),
        ("config.json", "[]", "one JSON object"),
        ("part-0.safetensors", None, "lacks part-0.safetensors"),
        (INDEX, None, r"pickles \(pytorch_model\.bin\)"),
        (INDEX, "{}", "needs a weight_map"),
        (INDEX, '{"weight_map": {"a": "../other.safetensors"}}', "not a file beside it"),
        ("tokenizer.json", "{}", "not a usable Hugging Face tokenizer"),
    ],
)
def test_a_missing_or_broken_file_is_named(name, content, message, release, tmp_path):
    write_sharded(release("ouro"), tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    if content is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        loopjax.load(tmp_path)


def test_a_tensor_in_two_shards_is_named(release, tmp_path):
    write_sharded(release("ouro"), tmp_path)
    (tmp_path / "part-1.safetensors").write_bytes((tmp_path / "part-0.safetensors").read_bytes())
    with pytest.raises(UserError, match="is in both"):
        loopjax.load(tmp_path)


def test_a_broken_link_is_not_taken_for_an_absent_file(release, tmp_path):
    (release("gpt2").write(tmp_path) / "tokenizer.json").symlink_to("../blobs/gone")
    with pytest.raises(UserError, match=r"tokenizer\.json is a link"):
        loopjax.load(tmp_path)


def test_a_hub_name(hub, release, reference, assert_same_weights):
    Tokenizer.load("bytes").save(write_sharded(release("ouro"), hub / "someone" / "tiny"))
    model = loopjax.load("someone/tiny")
    assert_same_weights(model, loopjax.load(reference / "ouro"))
    assert model.tokenizer.encode("ab") == [97, 98]
    with pytest.raises(UserError, match=r"someone/else does not exist\. Nor did .*Not Found\)"):
        loopjax.load("someone/else")


def test_a_dropped_connection_is_not_taken_for_an_absent_file(hub, release, monkeypatch):
    release("gpt2").write(hub / "someone" / "tiny")
    working = huggingface_hub.hf_hub_download

    def download(name, file):
        if file == "tokenizer.json":
            raise errors.LocalEntryNotFoundError("Connection reset")
        return working(name, file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: False)
    with pytest.raises(UserError, match=r"did not give tokenizer\.json"):
        loopjax.load("someone/tiny")
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: True)
    assert loopjax.load("someone/tiny").tokenizer is None


@pytest.mark.parametrize("name", ["runs/tiyn", "./runs/tiyn", "runs/tiyn/"])
def test_a_mistyped_path_does_not_go_to_the_hub(name, tmp_path, monkeypatch):
    (tmp_path / "runs" / "tiny").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: pytest.fail("asked"))
    with pytest.raises(UserError, match=r"runs/tiyn does not exist\. Did you mean runs/tiny\?"):
        loopjax.load(name)


def test_what_is_not_a_folder(reference):
    with pytest.raises(UserError, match="Name the folder"):
        loopjax.load(reference / "ouro" / "model.safetensors")
    with pytest.raises(UserError, match="does not name a model"):
        loopjax.load("")
    with pytest.raises(UserError, match="is a URL"):
        loopjax.load("s3://bucket/model")


def test_loading_imports_neither_pytorch_nor_the_folders_code(release, tmp_path):
    for name in ("modeling_ouro.py", "configuration_ouro.py", "torch.py", "transformers.py"):
        (release("ouro").write(tmp_path) / name).write_text(f"raise SystemExit('ran {name}')")
    script = "import loopjax; print(loopjax.load('.').loops)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b"4"), done.stderr
