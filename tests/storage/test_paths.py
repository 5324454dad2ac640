import gc
import glob
import subprocess
import sys
from pathlib import Path

import pytest
from etils import epath

from loopjax.errors import UserError
from loopjax.storage import buckets
from loopjax.storage.paths import as_path, matching, owning, remove_folder, write_whole

NAMES = ["a.txt", "b.bin", ".hidden", "x/a.txt", "x/y/c.txt", "x/.git/d.txt", "z [1]%20/a.txt"]


@pytest.mark.parametrize(
    "pattern", ["*", ".*", "**", "**/*.txt", "*/a.txt", "x/**/?.txt", "[ab].*", "no/*", "no/**"]
)
def test_a_pattern_matches_what_it_does_on_a_disk(tmp_path, store, pattern):
    for name in [*NAMES, *(f"many/{n}.txt" for n in range(45))]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        store.put(f"top/{name}", b"")
    store.put("top/x/", b"")  # As the console marks a folder.
    store.put("top2/a.txt", b"")
    local = map(Path, glob.glob(f"{tmp_path}/{pattern}", recursive=True))
    expected = [path.relative_to(tmp_path).parts for path in sorted(local) if path.exists()]
    found = matching(as_path(f"gs://bucket/top/{pattern}"))
    assert [path.relative_to("gs://bucket/top").parts for path in found] == expected


def test_what_another_host_writes_is_seen_at_once_by_us_and_by_epath(store):
    store.put("run/old", b"")
    for number, folder in enumerate([as_path("gs://bucket/run"), epath.Path("gs://bucket/run")]):
        before = len(list(folder.iterdir()))
        store.put(f"run/{number}/new", b"")
        assert (folder / str(number)).is_dir() and len(list(folder.iterdir())) == before + 1


def test_owning_and_writing_leave_one_object_and_no_lock(store):
    folder = as_path("gs://bucket/run/").resolve()
    with owning(folder):
        write_whole(folder / "a.csv", "é\r\n")
    assert store.objects == {"run/a.csv": "é\r\n".encode()}
    assert [name for name, _ in store.writes] == ["run/.lock", "run/a.csv"]
    with pytest.raises(OSError, match="cannot be appended to"):
        (folder / "a.csv").open("a")
    with pytest.raises(OSError, match="cannot be renamed"):
        (folder / "a.csv").replace(folder / "b.csv")


@pytest.mark.parametrize("sent", [0, 3])
def test_an_interrupted_upload_publishes_nothing(store, monkeypatch, sent):
    def blocks():
        yield from [b"start"] + [bytes(1 << 18)] * sent
        assert len(store.uploads) == bool(sent)
        raise KeyboardInterrupt

    monkeypatch.setattr(buckets, "BLOCK_BYTES", 1 << 18)
    store.put("file", b"old")
    with pytest.raises(KeyboardInterrupt):
        as_path("gs://bucket/file").write_blocks(blocks())
    gc.collect()
    assert as_path("gs://bucket/file").read_bytes() == b"old" and not store.uploads


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gs://absent/run", "There is no bucket absent. Create it"),
        ("gs://private/run", "no access.* credentials"),
        ("gs://signed-out/run", "no access.* credentials"),
    ],
)
def test_a_bucket_that_cannot_be_written_says_why(path, message, caplog):
    with pytest.raises(OSError, match=message), owning(as_path(path)):
        write_whole(as_path(path) / "config.json", "{}")
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("path", ["gs://", "gs:///run", "s3://bucket/run", Path("gs://bucket/run")])
def test_other_addresses_are_refused(path):
    with pytest.raises(UserError, match="gs://BUCKET/"):
        as_path(path)


def test_local_paths_load_no_library_for_buckets():
    code = "import sys, loopjax.storage.paths as f; f.as_path('a')"
    check = "assert 'etils.epath' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"{code}; {check}"], check=True)


def test_a_folder_is_deleted_without_tensorflow_where_that_is_installed(store, monkeypatch):
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: True)
    monkeypatch.setattr(epath.backend, "tf_backend", None)
    for name in ("old/a", "old/b/c", "older"):
        store.put(name, b"x")
    remove_folder(as_path("gs://bucket/old"))
    as_path("gs://bucket/mark").touch()
    assert sorted(store.objects) == ["mark", "older"]
