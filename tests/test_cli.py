import importlib.metadata
import json
import re
import subprocess
import sys

import pytest

import loopjax
from loopjax.cli import main
from loopjax.cli.eval import TASK_NAMES
from loopjax.data.tokenizer import Tokenizer
from loopjax.evaluation.tasks import NAMES
from loopjax.training.step import Learner

pytestmark = pytest.mark.interpreted


def flags(overrides):
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def test_prepare_then_train_from_a_users_config_file(tmp_path, corpus, small_run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import loopjax\ndef get_config(steps):\n"
        "    return loopjax.load_config('lm:smoke', {'train.steps': steps})\n"
    )
    main(["prepare", str(corpus), "--out", "tokens"])
    main(["train", "mine.py:2", "--workdir", "run", *flags(small_run | {"data.train": "tokens"})])
    assert [row["step"] for row in loopjax.read_metrics("run")] == [1, 2]
    assert json.loads((tmp_path / "run" / "config.json").read_text())["version"] == 3


@pytest.mark.parametrize(
    ("kind", "has_template", "prompt"),
    [
        ("answers", True, "--chat --prompt Hello"),
        ("answers", False, "--prompt The"),
        ("text", True, "--prompt The"),
    ],
)
def test_the_hint_after_training_formats_the_prompt_as_the_run_did(
    tmp_path, small_run, capsys, monkeypatch, kind, has_template, prompt
):
    monkeypatch.chdir(tmp_path)
    tokenizer = Tokenizer.load("bytes")
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    (tokenizer.with_template(template) if has_template else tokenizer).save("tokenizer")
    overrides = small_run | {"task.kind": kind, "data.tokenizer": "tokenizer", "train.steps": 1}
    if kind == "answers":
        (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "answer": "b"}')
        overrides |= {"data.train": "rows.jsonl", "data.valid_tokens": 0}
    main(["train", "lm:smoke", "--workdir", "run", *flags(overrides)])
    assert capsys.readouterr().err.endswith(f"loopjax generate run {prompt}\n")


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("lm:tinny", {}, "Did you mean 'tiny'"),
        ("missing.py", {}, "missing.py does not exist"),
        ("lm:smoke", {"train.step": 5}, "Did you mean 'train.steps'"),
        ("lm:smoke", {"train.steps": "many"}, "train.steps must be a whole number"),
        ("lm:smoke", {"model.ffn": "gleu"}, "model.ffn must be one of"),
        ("lm:smoke", {"model.heads": 3}, "model.heads (3) must divide model.width"),
        ("lm:smoke", {"model.vocab_size": 100}, "smaller than the tokenizer's"),
        ("lm:smoke", {"mesh.tensor": 4}, "mesh.tensor=4 does not divide model.heads"),
        ("lm:smoke", {"depth.jitter": 2}, "no effect unless depth.kind"),
        ("lm:smoke", {"objective.alfa": 1}, "objective.alfa"),
        ("lm:smoke", {"optimizer.frozen": "embeding"}, "Did you mean 'embedding'"),
        ("lm:smoke", {"data.train": "nowhere.txt"}, "nowhere.txt"),
        ("lm:smoke", {"data.valid": "*.none"}, "*.none"),
        ("lm:smoke", {"model.context": 100_000}, "text.txt"),
    ],
)
def test_a_mistake_gives_one_message_before_compiling(
    tmp_path, small_run, capsys, monkeypatch, config, overrides, message
):
    monkeypatch.delattr(Learner, "first_state")
    with pytest.raises(SystemExit) as stop:
        main(["train", config, "--workdir", str(tmp_path), *flags(small_run | overrides)])
    assert stop.value.code == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train", "('a.txt','b, c.txt')", ("a.txt", "b, c.txt")),
        ("train", '["a.txt", "b.txt"]', ("a.txt", "b.txt")),
        ("train", "(a.txt,b.txt)", ("a.txt", "b.txt")),
        ("train", "'a.txt'", "a.txt"),
        ("train", "[12]", "[12]"),
        ("train", "[ab]*.txt", "[ab]*.txt"),
        ("train", "2024", "2024"),
        ("valid", "None", ""),
        ("valid", None, ""),
        ("valid", "()", ()),
        ("separator", "None", ""),
        ("separator", "(a,b)", "(a,b)"),
        ("field", "None", "None"),
    ],
)
def test_sources_may_be_spelt_as_in_python(key, text, value):
    assert loopjax.load_config("lm:smoke", {f"data.{key}": text}).data[key] == value


def test_the_trainer_needs_none_of_the_libraries_that_read_text():
    absent = ("pyarrow", "backports.zstd", "grain", "tensorflow_datasets")
    code = f"import sys; sys.modules |= dict.fromkeys({absent}); import loopjax.training.trainer"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_public_name_resolves():
    assert all(callable(getattr(loopjax, name)) for name in loopjax.__all__)


def test_the_help_of_eval_names_every_task():
    assert set(NAMES) <= set(re.findall(r"\w+", TASK_NAMES))


def test_help_loads_no_heavy_library():
    command = "from loopjax.cli import main; main(['--help'])"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", command], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "train" in done.stdout and "loopjax.cli" in imported
    assert not imported & {"jax", "numpy", "ml_collections", "tokenizers"}


def test_every_listed_name_loads_and_show_counts_its_model(capsys):
    main(["list", "--json"])
    shipped = json.loads(capsys.readouterr().out)
    assert {"mealy", "families"} <= {each["name"] for each in shipped["studies"]}
    for each in shipped["configs"]:
        assert loopjax.load_config(each["name"]) == loopjax.load_config(
            "{name}:{default}".format(**each)
        )
    main(["show", "lm:tiny", "--config.model.loops=2"])
    printed = capsys.readouterr().out
    assert "model.loops = 2\n" in printed and "model.heads" not in printed
    flops = 2 * (2 * (128 * (4 * 128 + 2 * 384) + 128 * 128) + 128 * 257)
    assert f"230,016 parameters, and {flops:,} FLOPs" in printed


def test_the_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["--version"])
    assert stopped.value.code == 0
    assert capsys.readouterr().out == f"loopjax {importlib.metadata.version('loopjax')}\n"
