"""Two real processes with two devices each. They start once, and run one command after another."""

import csv
import json
import shutil
import signal
import socket
from types import SimpleNamespace

import pytest

import loopjax

pytestmark = pytest.mark.slow

FOUR_DEVICES = {"mesh.data": 1, "mesh.fsdp": 4, "mesh.tensor": 1}
STUDY = """
import numpy as np, loopjax

def measure(model, run):
    yield {"metric": "logit", "value": np.asarray(model([[1, 2]] * 4).logits)[3, 1, 0]}
    yield {"metric": "same", "value": type(loopjax.load(run.folder)) is type(model)}

def get_study():
    return loopjax.Study("lm:smoke", {"only": {}}, measure=measure)
"""


def assert_same_rows(run, other):
    for ours, theirs in zip(loopjax.read_metrics(run), loopjax.read_metrics(other), strict=True):
        assert ours | {"tokens_per_second": 0} == pytest.approx(
            theirs | {"tokens_per_second": 0}, abs=1e-4
        )


@pytest.fixture(scope="module")
def overrides(small_run):
    return small_run | {"train.checkpoint_every": 3, "train.validate_every": 5}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, overrides):
    folder = tmp_path_factory.mktemp("alone")
    return folder, loopjax.train("lm:smoke", folder, overrides)


@pytest.fixture(scope="module")
def pod(tmp_path_factory, start, overrides, alone, corpus):
    root = tmp_path_factory.mktemp("pod")
    shutil.copytree(alone[0], root / "from_one")
    for step in ("9", "10"):
        shutil.rmtree(root / "from_one" / "checkpoints" / step)
    (root / "study.py").write_text(STUDY)
    flags = [f"--config.{key}={value}" for key, value in (overrides | FOUR_DEVICES).items()]

    def train(folder, *more, number=0, step=0):
        return ["train", "lm:smoke", f"--workdir={root / folder}", *flags, *more], number, step

    scoring = ["eval", str(alone[0]), f"--task=text={corpus}", "--limit=5", "--json"]
    commands = {
        "stopped": train("stopped", number=signal.SIGTERM, step=4),
        "from_one": train("from_one"),
        "study": (["study", str(root / "study.py"), f"--workdir={root / 'study'}", *flags], 0, 0),
        "eval": (scoring, 0, 0),
        "seeds": train("seeds", "--config.seed=HOST"),
        "apart": train("disk_HOST"),
        "no_data": train("no_data", "--config.data.train=absent.txt"),
        "killed": train("killed", number=signal.SIGKILL, step=5),
    }
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    children = [start("one_of_two", n, port, commands, root / f"{n}.json") for n in (0, 1)]
    for child in children:
        child.join(400)
    outcomes = [json.loads((root / f"{n}.json").read_text()) for n in (0, 1)]
    by_name = {name: [own.get(name) for own in outcomes] for name in commands}
    return SimpleNamespace(root=root, codes=[child.exitcode for child in children], **by_name)


def test_two_hosts(pod, subtests, overrides, alone, corpus):
    """One test, so that one worker starts the processes."""
    with subtests.test("a study gives the losses of one process, and one host writes"):
        assert [own["status"] for own in pod.study] == ["returned"] * 2
        assert [own["rows"] for own in pod.study] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        run = pod.root / "study" / "runs" / "only" / "seed_0"
        assert_same_rows(run, alone[0])
        assert len(list(run.glob("tensorboard/*"))) == 1
        assert not pod.study[1]["errors"]
        rows = csv.DictReader((pod.root / "study" / "results.csv").read_text().splitlines())
        expected = {"logit": float(alone[1]([[1, 2]]).logits[0, 1, 0]), "same": 1}
        assert {r["metric"]: float(r["value"]) for r in rows} == pytest.approx(expected, abs=1e-4)

    with subtests.test("SIGTERM on one host stops both, and one device goes on"):
        assert [own["status"] for own in pod.stopped] == [0, 0]
        assert {path.name for path in pod.root.glob("stopped/checkpoints/*")} == {"3", "5"}
        loopjax.train("lm:smoke", pod.root / "stopped", overrides)
        assert_same_rows(pod.root / "stopped", alone[0])

    with subtests.test("two hosts go on from one device's checkpoint"):
        assert "Resuming from step 6" in pod.from_one[0]["errors"]
        assert_same_rows(pod.root / "from_one", alone[0])

    with subtests.test("the first host prints the scores of one process"):
        scores = loopjax.evaluate(alone[1], {"text": corpus}, limit=5)
        printed = {row["metric"]: row["value"] for row in json.loads(pod.eval[0]["output"])}
        assert printed == pytest.approx({r["metric"]: r["value"] for r in scores}, rel=1e-4)
        assert not pod.eval[1]["output"]

    for name, message in [
        ("seeds", "seed is 0 on host 0 and 1 on host 1"),
        ("apart", "must name the same run folder"),
        ("no_data", "absent.txt does not exist"),
    ]:
        with subtests.test(f"both hosts refuse: {name}"):
            assert all(o["status"] == 1 and message in o["errors"] for o in getattr(pod, name))

    with subtests.test("a dead host ends the other"):
        assert pod.codes[0] not in (None, 0) and pod.codes[1] == -signal.SIGKILL
