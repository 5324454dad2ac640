import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopjax
from loopjax.errors import UserError
from loopjax.runs import logs
from loopjax.runs.checkpoints import CheckpointWriter
from loopjax.runs.metrics import MetricsWriter
from loopjax.storage import leases
from loopjax.storage.paths import as_path, locked, owning, remove_folder, write_whole

pytestmark = pytest.mark.interpreted

RUN = "gs://bucket/run"
NEVER = 1000
HOLD = """
import sys, fsspec
from loopjax.storage.paths import as_path, owning
fsspec.config.conf["gs"] = fsspec.config.conf["gcs"] = {"token": "anon"}
with owning(as_path("gs://bucket/run")), owning(as_path("gs://bucket/run/inner")):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def seconds(monkeypatch):
    """Sets the times of leases. Unless a test asks, none expires."""

    def set_to(**times):
        for name, value in times.items():
            monkeypatch.setattr(leases, f"{name.upper()}_SECONDS", value)

    set_to(renew=0.05, poll=0.01, expiry=NEVER)
    return set_to


def take_over(store, name="run/.lock"):
    content = json.dumps({"name": "process 7 on far", "process": "p", "lease": "l"}).encode()
    store.put(name, content)
    return content


def test_a_second_owner_is_refused_by_name_and_the_next_need_not_wait(store):
    with owning(as_path(RUN)):
        cause = rf"Another process is using {RUN} \(process {os.getpid()} on"
        with pytest.raises(UserError, match=cause), owning(as_path(RUN)):
            pass
        write_whole(as_path(RUN) / "first", "")
        with owning(as_path(RUN + "2")):
            pass
    with pytest.raises(KeyboardInterrupt), owning(as_path(RUN)):
        raise KeyboardInterrupt
    assert list(store.objects) == ["run/first"]


@pytest.mark.parametrize("is_abandoned", [False, True])
def test_of_many_that_start_at_once_one_gets_the_folder(store, seconds, is_abandoned):
    if is_abandoned:
        take_over(store)
        seconds(expiry=1)
    store.latency = 0.02  # So that all read before any writes.
    decided = threading.Barrier(5, timeout=20)

    def start(_):
        try:
            with owning(as_path(RUN)):
                decided.wait()
                return "owned"
        except UserError:
            decided.wait()
            return "refused"

    with ThreadPoolExecutor(5) as pool:
        assert sorted(pool.map(start, range(5))) == ["owned"] + ["refused"] * 4


def test_a_killed_holder_is_waited_for_once(store, seconds):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as holder:
        assert holder.stdout.readline() == b"held\n"
        holder.kill()
    assert sorted(store.objects) == ["run/.lock", "run/inner/.lock"]
    seconds(expiry=0.5)
    began = time.monotonic()
    with owning(as_path(RUN)):
        assert time.monotonic() - began >= 0.5  # though the stand-in dates every object to 2020
        seconds(expiry=NEVER)
        with owning(as_path(RUN) / "inner"):
            write_whole(as_path(RUN) / "inner" / "file", "")
    assert list(store.objects) == ["run/inner/file"]


def test_a_holder_that_has_lost_its_folder_changes_nothing_there(store, seconds):
    seconds(renew=NEVER)  # As if it were paused.
    folder = as_path(RUN)
    store.put("run/old/file", b"old")
    with owning(folder), owning(folder / "old"):
        metrics = MetricsWriter(folder, 0)
        metrics.write(1, {"loss": 1.0})
        take_over(store)
        before = dict(store.objects)
        with CheckpointWriter(folder / "checkpoints", 1) as checkpoints:
            for change in (
                lambda: checkpoints.save(1, {"parameters": {"a": np.ones(2)}}, {}, []),
                metrics.flush,
                lambda: (folder / "old/file").write_blocks([b"new"]),
                lambda: (folder / "old/file").open("w"),
                (folder / "old/file").unlink,
                lambda: remove_folder(folder / "old"),
            ):
                with pytest.raises(UserError, match=f"no longer holds the lock on {RUN},"):
                    change()
        assert store.objects == before
        write_whole(as_path(RUN + "2/file"), "")
    assert store.objects["run/.lock"] == before["run/.lock"]


def test_a_lease_that_another_took_and_gave_up_is_not_taken_back(store):
    with owning(as_path(RUN)):
        with store.lock:
            del store.objects["run/.lock"], store.generations["run/.lock"]
        time.sleep(0.2)
        with pytest.raises(UserError, match="no longer holds"):
            write_whole(as_path(RUN) / "file", "")
        assert not store.objects


def test_a_holder_that_was_paused_renews_before_it_writes(store, seconds):
    seconds(renew=NEVER, trust=0)
    with owning(as_path(RUN)):
        store.writes.clear()
        write_whole(as_path(RUN) / "file", "")
    assert [name for name, _ in store.writes] == ["run/.lock", "run/file"]


def test_a_lost_reply_and_an_outage_do_not_cost_the_lease(store):
    store.replies_to_lose = 1
    with owning(as_path(RUN)):
        store.read_only = True
        time.sleep(0.2)
        store.read_only, generation = False, store.generations["run/.lock"]
        with pytest.raises(UserError, match="Another process"), owning(as_path(RUN)):
            pass
        assert store.generations["run/.lock"] > generation
        write_whole(as_path(RUN) / "file", "")
    assert list(store.objects) == ["run/file"]


def test_a_lock_file_from_a_disk_holds_nothing_and_a_users_file_is_kept(store):
    store.put("run/.lock", b"")
    with owning(as_path(RUN)):
        assert store.objects["run/.lock"]
    store.put("run/.lock", b"mine")
    with pytest.raises(UserError, match="did not write"), owning(as_path(RUN)):
        pass
    assert store.objects["run/.lock"] == b"mine"


def test_those_that_wait_take_turns(store):
    count = as_path(RUN) / "count"
    count.write_text("0")

    def add(_):
        with locked(as_path(RUN) / ".lock"):
            before = int(count.read_text())
            time.sleep(0.1)
            count.write_text(str(before + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert count.read_text() == "4"


def test_training_stops_when_its_lease_is_lost(store, small_run, monkeypatch):
    monkeypatch.setattr(logs, "USUAL_GAP_SECONDS", NEVER)  # No upload is under way.
    written = []

    def lose(row):
        take_over(store)
        written.append(len(store.writes))

    changes = small_run | {"train.log_every": 1, "train.checkpoint_every": 2}
    with pytest.raises(UserError, match="no longer holds"):
        loopjax.train("lm:smoke", RUN, changes, callbacks=[lose])
    assert [len(store.writes)] == written
