"""Past a limit, or past the memory, a refusal is one message that comes before any long work."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import typing
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax import interrupts
from loopjax.config.sections import SECTIONS, EvalConfig
from loopjax.data.tokenizer import Tokenizer
from loopjax.device_memory import explaining_memory
from loopjax.evaluation import windows
from loopjax.evaluation.evaluate import TrainingEvaluator
from loopjax.limits import LIMITS
from loopjax.registry import shipped_objectives
from loopjax.studies.definition import Selection
from loopjax.tasks.kinds import TASKS

pytestmark = pytest.mark.interpreted

STORED = Path(__file__).parent / "released" / "703d8b1"
RUN, TEXT = str(STORED / "adamw"), str(STORED / "text.txt")

# Each command gets 4.9 GB of addresses, and 20 s of processor time, after which it is killed.
CAPPED = """
import contextlib, io, json, resource, sys, time
resource.setrlimit(resource.RLIMIT_AS, (4_900_000 * 1024,) * 2)
from loopjax.cli import main
for command in json.load(sys.stdin):
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, resource.RLIM_INFINITY))
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = main(command)
        except SystemExit as stop:
            status = stop.code
    print(json.dumps([status, errors.getvalue()]), flush=True)
"""


def train(*changes, config="lm:smoke"):
    text = [f"--config.data.train={TEXT}"] * config.startswith("lm")
    return ["train", config, "--workdir=out", *text, *(f"--config.{c}" for c in changes)]


def upper_bounds(hint):
    yield from (each.le for each in getattr(hint, "metadata", ()) if hasattr(each, "le"))
    for part in typing.get_args(hint):
        yield from upper_bounds(part)


def limits_of(classes):
    """By dotted key, the bounds that are sizes, as against the ends of a small range."""
    return {
        f"{cls.section}.{name}": most
        for cls in classes
        for name, hint in typing.get_type_hints(cls, include_extras=True).items()
        for most in upper_bounds(hint)
        if most >= 1000
    }


CONFIG_KEYS = limits_of(SECTIONS.values())
OTHER_KEYS = limits_of([*TASKS.values(), *shipped_objectives().values(), Selection])


def past(key):
    return f"{key}={(CONFIG_KEYS | OTHER_KEYS)[key] + 1}"


GENERATE, EVAL = ["generate", RUN, "--prompt=The"], ["eval", RUN, f"--task=text={TEXT}"]
WHOLE = "train.micro_batches=1"  # Otherwise the trainer splits the batch until it fits.
REFUSED = [
    *((train(past(key)), f"{past(key)} is past the limit") for key in CONFIG_KEYS),
    (train(past("task.length"), config="mealy:smoke"), "task.length=65537 is past the limit"),
    (train(past("task.read_extra"), config="mealy:smoke"), "read_extra=65537 is past the limit"),
    (train(past("task.difficulty"), config="halting:smoke"), "difficulty=65537 is past the limit"),
    (train(past("task.size"), config="maze:smoke"), "task.size=1026 is past the limit"),
    (train("model.groups=100", "model.blocks=100"), "10,000 distinct blocks"),
    (train("model.loops=60000", "depth.kind=poisson"), "can draw 240,000 loops"),
    (train(f"model.width={10**400}"), "model.width"),
    (["study", "mealy:smoke", "--workdir=out", "--config.seeds=1000000000"], "past the limit"),
    ([*GENERATE, "--loops=1000000"], "loops=1000000 is past the limit of 65,536"),
    ([*GENERATE, "--speculate=1", "--lookahead=1025"], "lookahead=1025 is past the limit"),
    ([*EVAL, "--loops=1,10000000"], "loops=10000000 is past the limit"),
    ([*EVAL, "--batch-size=10000000"], "batch_size=10000000 is past the limit"),
    (["diagnose", RUN, f"--text={TEXT}", "--workdir=out", "--loops=20000"], "limit of 16,384"),
    (["eval", RUN, "--task=text=deep.jsonl"], "200 levels"),
    (["eval", RUN, "--task=piqa=deep.json"], "200 levels"),
    # Within the limits, and too large for this machine.
    (train("model.width=60000", "model.heads=30"), "Out of memory: the weights.*model.width"),
    (train("train.batch_size=1000000", WHOLE), "Out of memory: a step.*train.batch_size"),
    (train("model.loops=65000", "train.batch_size=64", WHOLE), "Out of memory: a step.*micro_b"),
    (["generate", "long", "--prompt=The", "--loops=60000", "--max-new-tokens=4000"], "--loops"),
    ([*EVAL, "--batch-size=1000000"], "Out of memory: scoring.*--batch-size"),
]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_each_limit_under_a_cap_on_memory_and_time(tmp_path):
    for name in ("deep.jsonl", "deep.json"):
        (tmp_path / name).write_text('{"text": ' + "[" * 10**5 + "]" * 10**5 + "}\n")
    config = shutil.copytree(STORED / "export", tmp_path / "long") / "config.json"
    config.write_text(config.read_text().replace('"context": 16', '"context": 4096'))
    done = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps([command for command, _ in REFUSED]),
        cwd=tmp_path,
        # A machine with many cores would spend the addresses on its threads' own heaps.
        env=os.environ | {"MALLOC_ARENA_MAX": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for (command, message), line in zip(REFUSED, done.stdout.splitlines(), strict=True):
        status, errors = json.loads(line)
        assert status == 1 and re.search(f"loopjax: error: .*{message}.*\n$", errors), command


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[1] / "docs/reference/limits.md").read_text()
    limits = LIMITS | CONFIG_KEYS | OTHER_KEYS
    assert {"train.steps", "task.count", "eval.loops"} <= limits.keys()
    assert [key for key, limit in limits.items() if f"{limit:,}" not in manual] == []


def test_a_devices_own_refusal_becomes_one_message_and_other_errors_do_not():
    with pytest.raises(loopjax.UserError, match=r"Out of memory \(.*Lower it\.$"):  # noqa: SIM117
        with explaining_memory("Lower it."):
            jax.jit(lambda x: jax.numpy.zeros(2**48, np.int8) + x)(np.int8(1)).block_until_ready()
    with pytest.raises(ValueError, match=r"^other$"), explaining_memory("Lower it."):
        raise ValueError("other")


def test_a_command_that_has_ended_leaves_ctrl_c_to_its_caller():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with interrupts.watching():
            assert signal.getsignal(signal.SIGINT) is not signal.default_int_handler
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.set_wakeup_fd(-1) == -1
    finally:
        signal.signal(signal.SIGINT, before)


def test_ctrl_c_ends_a_command_that_is_waiting_for_the_device(tmp_path):
    """The program would run for ever."""
    script = (
        "import jax, loopjax.cli.export as export\n"
        "def run(args):\n"
        "    endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 2, jax.lax.cos, x))\n"
        "    endless(3.0), print('waiting', flush=True), jax.device_get(endless(0.0))\n"
        "export.run = run\n"
        "from loopjax.cli import main\n"
        "main()"
    )
    command = [sys.executable, "-c", script, "export", "a", "--out=b"]

    def heed_ctrl_c():  # The tests may be a background job, which ignores it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=heed_ctrl_c) as child:
        try:
            assert child.stdout.readline() == b"waiting\n"
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == 130
        finally:
            child.kill()


@pytest.mark.parametrize("name", ["one.txt", "many.jsonl"])
def test_a_limit_bounds_the_tokenizing_and_scores_the_same_windows(name, tmp_path, monkeypatch):
    model, text = loopjax.load(STORED / "muon"), Path(TEXT).read_text()
    lines = "".join(f'{{"text": "{line}"}}\n' for line in text.splitlines())
    (tmp_path / name).write_text((text if name == "one.txt" else lines) * 400)
    documents = [text] if name == "one.txt" else text.splitlines()
    ids = [w for d in windows.document_windows(model.tokenizer, documents, 16) for w in d][:5]
    nats = 0
    for window in ids:
        logits = model(window.tokens[None, :-1]).logits[0]
        chances = jax.nn.log_softmax(logits)[np.arange(len(logits)), window.tokens[1:]]
        nats -= chances[-window.scored :].sum()

    read, encode = [], Tokenizer.encode_arrays
    monkeypatch.setattr(
        Tokenizer, "encode_arrays", lambda self, x: read.extend(map(len, x)) or encode(self, x)
    )
    [perplexity, _] = loopjax.evaluate(model, {"text": tmp_path / name}, limit=5)
    assert perplexity["value"] == pytest.approx(np.exp(nats / sum(w.scored for w in ids)), 1e-4)
    assert 0 < sum(read) < 10_000 < (tmp_path / name).stat().st_size / 50


def test_scores_that_are_not_finite_are_an_error_but_do_not_stop_a_run(tmp_path):
    config = loopjax.ModelConfig(257, context=16, width=8, heads=2, blocks=1, loops=2)
    model = loopjax.LoopedTransformer(config, nnx.Rngs(0))
    model.tokenizer = Tokenizer.load("bytes")
    model.groups[0].blocks[0].ffn.down.kernel[...] *= np.nan
    with pytest.raises(loopjax.UserError, match=r"on text are not finite at 1 loop"):
        loopjax.evaluate(model, {"text": TEXT}, loops=[1, 2], limit=2)
    with pytest.raises(loopjax.UserError, match="not finite"):
        loopjax.compare_readouts(model, {"text": TEXT}, tmp_path, readouts=["top1"], limit=2)
    assert TrainingEvaluator(EvalConfig((f"text={TEXT}",), limit=2))(model) == {}
