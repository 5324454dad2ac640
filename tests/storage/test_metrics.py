import itertools
import os
import struct
import time

import pytest
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event

from loopjax.runs import logs
from loopjax.runs.metrics import MetricsWriter, read_metrics
from loopjax.storage.paths import as_path

RUN = "gs://bucket/run"


def events(data):
    """Each event with no time. gcsfs brings Google's checksum, which is not the one that wrote."""
    from google_crc32c import value

    while data:
        size = struct.unpack_from("<Q", data)[0]
        for start, stop in ((0, 8), (12, 12 + size)):
            crc = value(data[start:stop])
            masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
            assert struct.unpack_from("<I", data, stop)[0] == masked
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        event.ClearField("wall_time")
        if not event.file_version:
            yield event


def test_many_rows_take_few_writes_and_are_all_there_after_a_flush(store, tmp_path):
    store.put("run/metrics.jsonl", b'{"step": 1}\n{"step": 2}\n{"step": 3}\n')
    store.writes.clear()
    with MetricsWriter(as_path(RUN), 2) as ours, SummaryWriter(tmp_path, purge_step=3) as theirs:
        for step in range(3, 101):
            ours.write(step, {"valid/loss": 1 / step})
            theirs.add_scalar("valid/loss", 1 / step, step)
            if step == 50:
                ours.flush()
                assert read_metrics(RUN)[-1] == {"step": 50, "valid/loss": 0.02}
    assert [row["step"] for row in read_metrics(RUN)] == list(range(1, 101))
    times = [at for name, at in store.writes if name == "run/metrics.jsonl"]
    assert len(times) == 3 and all(b - a >= 1 for a, b in itertools.pairwise(times))
    [written] = (v for name, v in store.objects.items() if "tensorboard/events.out.tfev" in name)
    assert list(events(written)) == list(events(next(tmp_path.iterdir()).read_bytes()))


def test_rows_arrive_without_a_flush_and_a_failure_in_the_background_is_raised(store, monkeypatch):
    monkeypatch.setattr(logs, "USUAL_GAP_SECONDS", 0)
    writer = MetricsWriter(as_path(RUN), 0)
    with pytest.raises(OSError, match="may not write"):
        for step in range(1, 1000):
            writer.write(step, {"loss": 1.0})
            store.read_only = bool(store.objects["run/metrics.jsonl"])
            time.sleep(0.01)
    with pytest.raises(OSError, match="may not write"):
        writer.flush()
    assert read_metrics(RUN)[0] == {"step": 1, "loss": 1.0}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("pattern", ["metrics.jsonl", "tensorboard/*"])
def test_a_full_disk_is_raised_with_the_files_name(tmp_path, pattern):
    writer = MetricsWriter(tmp_path, 0)
    [file] = tmp_path.glob(pattern)
    file.unlink()
    file.symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"No space left.*{file.name}"):
        writer.write(1, {"loss": 1.0})
