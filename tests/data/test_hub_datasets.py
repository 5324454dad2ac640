"""`hf:` names, against a stand-in for the hub on loopback, and against its cache."""

import hashlib
import json
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from loopjax.data.documents import read_pieces
from loopjax.data.sources import find_sources, scored_sources, training_split_beside
from loopjax.errors import UserError
from loopjax.evaluation.benchmarks import read_benchmark
from loopjax.planning.inputs import planned_run
from loopjax.runs.locations import located

from .reading import read_documents

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: en/train-*}
  - {split: test, path: en/last.jsonl}
- config_name: fr
  data_dir: fr
---
"""
SHARDS = ["en/train-00000-of-00002.jsonl", "en/train-00001-of-00002.jsonl"]


def rows(*names):
    return {x: json.dumps({"text": x, "question": x, "answer": "a"}) for x in names}


REPOSITORIES = {
    "me/books": {"README.md": CARD, **rows(*SHARDS, "en/last.jsonl", "fr/train.jsonl")},
    "books": {"README.md": CARD, **rows(*SHARDS, "fr/train.jsonl")},
    "me/bare": {".gitattributes": "*", **rows("train.jsonl", "Test.jsonl")},
    "me/script": {"script.py": "raise SystemExit", "urls.txt": "a"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        repository, _, rest = path.partition("/datasets/")[2].partition(f"/resolve/{COMMIT}/")
        repository = repository.partition("/revision/")[0].partition("/tree/")[0]
        files, headers = REPOSITORIES.get(repository), {"X-Repo-Commit": COMMIT}
        if files is None:
            headers["X-Error-Code"], body = "RepoNotFound", "{}"
        elif rest:
            body = files[rest]
            headers["ETag"] = f'"{digest(body)}"'
            self.server.fetched.add(rest)
        elif "/tree/" in path:
            entries = ({"path": x, "size": len(y), "oid": digest(y)} for x, y in files.items())
            body = json.dumps([{"type": "file", **entry} for entry in entries])
        else:
            body = json.dumps({"id": repository, "sha": COMMIT})
        self.send_response(404 if files is None else 200)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fetched, look_up = set(), socket.getaddrinfo

    def only_the_stand_in(host, port, *arguments, **options):
        assert (host, port) == server.server_address
        return look_up(host, port, *arguments, **options)

    url = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def texts(sources):
    return [piece.text for piece in read_pieces(sources)]


def test_only_the_split_that_is_read_is_downloaded(hub):
    assert list(read_documents("hf:me/books")) == SHARDS
    assert hub.fetched == {"README.md", *SHARDS}
    assert texts(scored_sources("hf:me/books")) == ["en/last.jsonl"]
    assert list(read_documents("hf:me/books/en@test")) == ["en/last.jsonl"]
    assert list(read_documents("hf:me/books/fr, hf:books/fr")) == ["fr/train.jsonl"] * 2
    assert list(read_documents("hf:me/bare/default")) == ["train.jsonl"]
    assert training_split_beside("hf:me/books/en@test") == "hf:me/books/en@train"


def test_a_benchmark_takes_its_examples_from_the_training_split(hub):
    [item] = read_benchmark("gsm8k", "hf:me/bare", shots=1)[0].items
    assert item.requests[0].context.split()[1::4] == ["train.jsonl", "Test.jsonl"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:me/absent", "did not give the dataset hf:me/absent"),
        ("hf:me/books/de", "no subset 'de'. Its subsets are: en, fr"),
        ("hf:me/books@dev", "no split 'dev'. Its splits are: train, test. .* hf:me/books@SPLIT"),
        ("hf:me/script", "made by a script, which is never run"),
        ("hf://datasets/me/books", r"is not hf:NAME\[/CONFIG\]"),
    ],
)
def test_a_mistake_is_named(hub, name, message):
    with pytest.raises(UserError, match=message):
        find_sources(name)


def test_offline_the_cache_is_read_if_the_split_is_whole(hub, tmp_path, monkeypatch):
    find_sources("hf:me/books")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(read_documents("hf:me/books")) == SHARDS
    with pytest.raises(UserError, match="did not give"):
        find_sources("hf:me/books@test")
    # As `datasets` leaves the cache, with no list of the hub's files.
    shutil.copytree(tmp_path / "cache", tmp_path / "copy", ignore=shutil.ignore_patterns("trees"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "copy"))
    shards = find_sources("hf:me/books")
    assert texts(shards) == SHARDS
    shards[1].path.unlink()
    with pytest.raises(UserError, match="Only 1 of the 2 shards"):
        find_sources("hf:me/books")


def test_planning_asks_the_hub_nothing(hub):
    run, _ = planned_run("lm:smoke", {"data.train": "hf:me/books", "data.tokenizer": ""})
    assert run.model.vocab_size == 257 and not hub.fetched


def test_a_run_leaves_the_name_alone(tmp_path):
    (tmp_path / "hf:books").mkdir()
    assert located("data.train", "hf:books", [tmp_path]) == "hf:books"


def test_a_plain_folder_imports_no_hub_library(tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nconfigs: none")
    (tmp_path / "train.txt").write_text("text")
    code = f"""import sys
from loopjax.data.documents import read_pieces
from loopjax.data.sources import find_sources
assert "".join(x.text for x in read_pieces(find_sources({str(tmp_path)!r}))) == "text"
assert not sys.modules.keys() & {{"datasets", "huggingface_hub", "pyarrow"}}"""
    subprocess.run([sys.executable, "-c", code], check=True)
