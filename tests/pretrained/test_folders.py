"""A Hugging Face folder means what it means to transformers, whose outputs `folders/` stores."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import loopjax
from loopjax import UserError, cli
from loopjax.config.origins import as_recipe
from loopjax.config.run import parse_config
from loopjax.data.tokenizer import Tokenizer
from loopjax.generation.prompting import prompt_ids
from loopjax.pretrained.mapping import mappings
from loopjax.runs import saved as runs
from loopjax.runs.folder import RunFolder
from loopjax.training.setup import opened

pytestmark = pytest.mark.interpreted

FOLDERS = Path(__file__).parent / "folders"
EARLY_RUN = Path(__file__).parents[1] / "released" / "703d8b1" / "adamw"
NAMES = ["llama2", "llama3", "qwen2", "qwen3"]


@functools.cache
def load(name):
    return loopjax.load(FOLDERS / name)


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def expected(name):
    return read(FOLDERS / name / "expected.json")


def changed(name, change, folder):
    shutil.copytree(FOLDERS / name, folder, dirs_exist_ok=True)
    for file, fields in change.items():
        (folder / file).write_text(json.dumps(read(folder / file) | fields))
    return folder


def assert_reads_text(tokenizer, theirs):
    assert {key: text for key, text in tokenizer.config.names.items() if text} == theirs["names"]
    assert [ids.tolist() for ids in tokenizer.encode_prompts(theirs["texts"])] == theirs["ids"]
    assert list(map(tokenizer.decode, theirs["ids"])) == theirs["decoded"]


def assert_reads_as(name, model):
    theirs = expected(name)
    assert_reads_text(model.tokenizer, theirs["text"])
    assert model.tokenizer.end_tokens == np.ravel(theirs["end_tokens"]).tolist()
    for chat in theirs["chats"]:
        assert prompt_ids(model, chat["messages"]) == chat["ids"]


@pytest.mark.parametrize("name", NAMES)
def test_logits(name, record_property):
    theirs = load_file(FOLDERS / name / "expected.safetensors")
    error = abs(load(name)(theirs["tokens"]).logits[:, 7::8] - theirs["logits"]).max()
    record_property("error", float(error))
    assert error < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_prompts_chats_and_replies(name):
    model, chats = load(name), expected(name)["chats"]
    assert_reads_as(name, model)
    assert loopjax.generate(model, [c["ids"] for c in chats], 10) == [c["new"] for c in chats]
    replies = loopjax.generate(model, [chat["messages"] for chat in chats], 10)
    for reply, chat in zip(replies, chats, strict=True):
        # After a stray byte token, theirs loses the characters around it.
        assert reply == chat["reply"] or (name == "llama2" and "\ufffd" in chat["reply"])


@pytest.mark.parametrize(
    ("name", "theirs"), [(name, case) for name in NAMES for case in expected(name)["changed"]]
)
def test_other_things_that_the_files_may_say(name, theirs, tmp_path):
    tokenizer = Tokenizer.load(changed(name, theirs["change"], tmp_path / "in"))
    assert_reads_text(tokenizer, theirs)
    tokenizer.save(tmp_path / "out")
    # Where no file names an end token, saving names the one that ends documents.
    theirs = theirs | {"names": {"eos_token": "</s>"} | theirs["names"]}
    assert_reads_text(saved := Tokenizer.load(tmp_path / "out"), theirs)
    assert saved == tokenizer


@pytest.mark.parametrize("name", ["llama2", "llama3", "qwen2"])
def test_the_harness_gets_the_answers_of_its_own_class(name):
    harness = pytest.importorskip("loopjax.harness", exc_type=ModuleNotFoundError)
    theirs = expected(name)["harness"]
    lm = harness.LoopjaxLM(load(name), max_length=theirs["max_length"])
    for kind in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
        requests = [harness.Instance(kind, {}, tuple(a), 0) for a in theirs[kind]["requests"]]
        ours, results = getattr(lm, kind)(requests), theirs[kind]["results"]
        if kind == "generate_until":
            assert ours == results
        else:
            np.testing.assert_allclose(ours, results, rtol=1e-6, atol=1e-4)
    for messages, add_generation_prompt, text in theirs["chats"]:
        # The harness drops a system message that the template refuses, and we keep its text.
        if name == "llama2" and messages[0]["role"] == "system":
            system, user = (message["content"] for message in messages[:2])
            text = text.replace(user, f"{system}\n\n{user}", 1)
        assert lm.apply_chat_template(messages, add_generation_prompt) == text


def test_the_harness_can_name_a_template():
    harness = pytest.importorskip("loopjax.harness", exc_type=ModuleNotFoundError)
    lm, chat = harness.LoopjaxLM(load("qwen3")), [{"role": "user", "content": "a"}]
    usual = lm.tokenizer_name
    assert lm.chat_template(True) == (FOLDERS / "qwen3" / "chat_template.jinja").read_text()
    assert "generation" in lm.chat_template("turns") and lm.tokenizer_name != usual
    assert lm.apply_chat_template(chat) == "<|turn|>user\na<|done|>\n<|turn|>assistant\n"


def test_perplexity_starts_from_the_start_token_and_reads_no_special_token(tmp_path):
    model, text = load("llama3"), "the<|turn|>"
    (tmp_path / "text.txt").write_text(text)
    ids = [264, 257, *b"<|turn|>"]
    logits = np.asarray(model([ids[:-1]]).logits[0], np.float64)
    nats = np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(ids) - 1), ids[1:]]
    rows = loopjax.evaluate(model, {"text": str(tmp_path / "text.txt")})
    [perplexity] = (row["value"] for row in rows if row["metric"] == "perplexity")
    assert perplexity == pytest.approx(np.exp(nats.mean()), 1e-4)


def test_a_prompt_has_one_start_token():
    prompts = ["the", "<s>the", ""]
    assert [prompt_ids(load("llama3"), text) for text in prompts] == [[264, 257]] * 2 + [[264]]


@pytest.mark.parametrize("name", NAMES)
def test_an_export_keeps_all_of_it(name, tmp_path, assert_same_weights):
    loopjax.export(load(name), tmp_path)
    exported, source = loopjax.load(tmp_path), FOLDERS / name
    assert_reads_as(name, exported)
    assert_same_weights(exported, load(name))
    assert exported.tokenizer == load(name).tokenizer
    assert exported.tokenizer.config.templates == load(name).tokenizer.config.templates
    fields = read(source / "config.json")
    for key in ("rope_parameters", "sliding_window"):  # These are spelt otherwise.
        fields.pop(key, None)
    assert fields.items() <= read(tmp_path / "config.json").items()
    assert read(tmp_path / "generation_config.json") == read(source / "generation_config.json")


class Counting(loopjax.Task):
    def __init__(self, batch_size, seed):
        self.tokens = np.tile(np.arange(17, dtype=np.int32), (batch_size, 1))

    def batch(self, step):
        inputs, targets = self.tokens[:, :-1], self.tokens[:, 1:]
        return {"inputs": inputs, "targets": targets, "weights": np.ones(inputs.shape, np.float32)}


def fine_tune(name, run, changes):
    one_device = {f"mesh.{axis}": 1 for axis in ("data", "fsdp", "tensor")}
    settings = {"init.source": str(FOLDERS / name), "train.steps": 1, **one_device}
    return loopjax.train("finetune", run, settings | changes)


@pytest.mark.parametrize("own_task", [False, True])
def test_training_keeps_all_of_it(own_task, corpus, tmp_path):
    text = {"data.train": str(corpus), "data.valid_tokens": 16, "train.length": 16}
    changes = {"task.kind": Counting} if own_task else text
    trained = fine_tune("qwen2", tmp_path / "run", changes)
    resumed = fine_tune("qwen2", tmp_path / "run", changes)
    loopjax.export(tmp_path / "run", tmp_path / "out")
    for model in (trained, resumed, loopjax.load(tmp_path / "run"), loopjax.load(tmp_path / "out")):
        assert_reads_as("qwen2", model)
        assert model.generation_config.fields["pad_token_id"] == 263
        assert model.tokenizer.end_of_text == 263


@pytest.mark.parametrize(
    ("config", "generation", "ends"),
    [([2, 3], None, [2, 3]), (2, 3, [3]), (2, [3, 270], [3, 270]), (None, None, [2])],
)
def test_generation_config_overrules_config(config, generation, ends, tmp_path):
    change = {"config.json": {"eos_token_id": config}}
    change["generation_config.json"] = {"eos_token_id": generation}
    assert loopjax.load(changed("llama2", change, tmp_path)).tokenizer.end_tokens == ends


def test_any_end_token_ends_an_output(tmp_path):
    chats = expected("llama3")["chats"]
    ends = [chats[0]["new"][3], chats[1]["new"][1]]
    folder = changed("llama3", {"generation_config.json": {"eos_token_id": ends}}, tmp_path)
    outputs = loopjax.generate(loopjax.load(folder), [chat["ids"] for chat in chats], 10)
    assert outputs[:2] == [chats[0]["new"][:4], chats[1]["new"][:2]]


def test_the_command_chats(capsys):
    chat = expected("llama3")["chats"][1]
    system, user = (message["content"] for message in chat["messages"])
    command = ["generate", str(FOLDERS / "llama3"), "--prompt", user, "--system", system]
    cli.main([*command, "--chat", "--max-new-tokens", "10"])
    shown = "".join(c if c >= " " or c in "\t\n" else ascii(c)[1:-1] for c in chat["reply"])
    assert capsys.readouterr().out == shown.replace("\x7f", "\\x7f") + "\n"
    with pytest.raises(SystemExit, match="1"):
        cli.main(command)
    assert "Add --chat" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "file", "field", "value"),
    [
        ("qwen2", "config.json", "use_sliding_window", True),
        ("qwen3", "config.json", "layer_types", ["sliding_attention"] * 2),
        ("qwen3", "config.json", "rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("qwen3", "config.json", "attention_bias", "no"),
        ("llama3", "config.json", "eos_token_id", "</s>"),
        ("llama3", "generation_config.json", "eos_token_id", [[263]]),
        ("llama3", "tokenizer_config.json", "bos_token", 264),
        ("llama3", "tokenizer_config.json", "loopjax", []),
    ],
)
def test_a_field_that_we_cannot_read_is_named(name, file, field, value, tmp_path):
    with pytest.raises(UserError, match=f"{file}.*{field}"):
        loopjax.load(changed(name, {file: {field: value}}, tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rotary_scaling": (8, 4, 1, 64)}, "low below high"),
        ({"rotary_scaling": (8,)}, "four positive numbers"),
        ({"rotary_scaling": (8, 1, 4, 64), "positions": "none"}, "without rotary positions"),
        ({"qk_norm_order": "before_rotary"}, "without model.qk_norm"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        loopjax.ModelConfig(**change)


def test_norms_after_rotation_are_another_model_than_qwen3():
    config = dataclasses.replace(load("qwen3").config, qk_norm_order="after_rotary")
    assert not any(family.fits(config) for family in mappings())


@pytest.mark.parametrize("has_weights", [False, True])
def test_absurd_layers_are_refused_before_any_is_built(has_weights, tmp_path, monkeypatch):
    changed("llama2", {"config.json": {"num_hidden_layers": 900}}, tmp_path)
    if not has_weights:
        (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr(loopjax.Block, "__init__", lambda *_: pytest.fail("built"))
    with pytest.raises(UserError, match="900 layers" if has_weights else "has no model"):
        loopjax.export(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_is_named(value, tmp_path):
    file = changed("qwen2", {}, tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value
    save_file(tensors, file)
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up_proj\.weight of .* holds NaN or inf"):
        loopjax.load(tmp_path)


def test_a_run_with_a_weight_that_is_not_finite_is_refused(monkeypatch):
    def restore(checkpoint, wanted, partial):
        return jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), wanted), {}

    monkeypatch.setattr(runs, "restore", restore)
    with pytest.raises(UserError, match=r"tensor \S+ of .*checkpoints.3 holds NaN"):
        loopjax.load(EARLY_RUN)


def test_a_run_from_before_start_tokens_gets_none(tmp_path):
    shutil.copytree(EARLY_RUN, tmp_path, dirs_exist_ok=True)
    shutil.copy(FOLDERS / "llama3" / "tokenizer.json", tmp_path)
    tokenizer = runs.saved_tokenizer(RunFolder(tmp_path))
    assert [ids.tolist() for ids in tokenizer.encode_prompts(["the", ""])] == [[257], []]
    assert (tokenizer.first_token, tokenizer) == (263, Tokenizer.load(tmp_path))


@pytest.mark.parametrize(("size", "is_kept"), [(0, True), (300, True), (17, False)])
def test_a_task_of_ones_own_takes_the_named_tokenizer_if_it_fits(size, is_kept, tmp_path):
    changes = {"task.kind": Counting, "data.tokenizer": "bytes", "model.vocab_size": size}
    config = parse_config(as_recipe(loopjax.load_config("lm:smoke", changes)))
    mesh = loopjax.make_mesh((1, 1, 1))
    with opened(config, RunFolder(tmp_path), mesh, None, "") as (learner, _):
        assert learner.config.model.vocab_size == (size or 257)
    assert runs.saved_tokenizer(RunFolder(tmp_path)) == (
        Tokenizer.load("bytes") if is_kept else None
    )
