"""What the server turns away, and that it is still answering afterwards."""

import json
import socket
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import loopjax
from loopjax import UserError
from loopjax.cli import main
from loopjax.serving import bodies, served, visits
from loopjax.serving.access import Access

pytestmark = pytest.mark.interpreted

KEY = "0123456789abcdef"
GOOD = {"prompt": "a", "max_tokens": 8, "temperature": 0}
USER = {"role": "user", "content": "a"}


def error_of(reply):
    status, body = reply
    assert body["error"].keys() == {"message", "type", "param", "code"}
    return status, body["error"]["message"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frequency_penalty": 0.5}, "'frequency_penalty' is not supported"),
        ({"depth": 2}, "'depth' is not supported. Use 'loops'"),
        ({"\x1b[2J": 1}, r"'\x1b[2J' is not supported"),
        ({"prompt": None}, "prompt is missing"),
        ({"prompt": []}, "prompt must be a text"),
        ({"prompt": [1, "a"]}, "prompt must be a text"),
        ({"prompt": [[1], [2**70]]}, "prompt must be a text"),
        ({"prompt": [257]}, "ids 0 to 256"),
        ({"prompt": "a" * 57}, "57 tokens, and with 8 new ones would pass this server's 64"),
        ({"prompt": "a" * 10**6}, "far past this server's 64"),
        ({"max_tokens": True}, "max_tokens: Input should be a valid integer"),
        ({"temperature": 2.5}, "temperature: "),
        ({"top_p": 0.5}, "top_p has no effect at temperature 0"),
        ({"top_k": 65, "temperature": 1}, "top_k: "),
        ({"stop": ["a" * 129]}, "stop must be"),
        ({"logprobs": 6}, "logprobs: "),
        ({"prompt": ["a", "b"], "n": 65}, "at most 128"),
        ({"stream_options": {"include_usage": True}}, "unless stream is true"),
        ({"loops": 4}, "at most 3 loops"),
        ({"schedule": [0.25] * 4}, "at most 3 loops"),
        ({"schedule": [0.5, 0.5]}, "does not read step sizes"),
        ({"readout": "kl", "threshold": 1}, "It has: entropy"),
        ({"readout": "entropy"}, "needs a threshold"),
        ({"delay": 1}, "needs a readout"),
    ],
)
def test_a_wrong_parameter_is_named(server, http_to, changes, message):
    status, found = error_of(http_to(server)(GOOD | changes))
    assert status == 400 and message in found


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"messages": [USER], "tools": [{"type": "function"}]}, "'tools' is not supported"),
        ({"messages": [USER | {"name": "x"}]}, "'name' is not supported"),
        ({"messages": [USER | {"role": "tool"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content is missing"),
        ({"messages": [USER | {"content": [{"type": "text"}]}]}, "messages.0.content must be"),
        ({"messages": [USER], "top_logprobs": 2}, "unless logprobs is true"),
        ({"messages": [USER], "max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"messages": [USER], "chat_template_kwargs": {"eos_token": ""}}, "not supported"),
        (b'{"messages": [', "not JSON"),
        (b'{"temperature": NaN}', "not JSON"),
        (b'{"messages": "\\ud800"}', "not JSON"),
        (b"\xff", "not JSON"),
        pytest.param(b"[" * 10**5, "not JSON", id="deep"),
        (b"[]", "JSON object"),
    ],
)
def test_a_wrong_chat_is_explained(server, http_to, body, message):
    status, found = error_of(http_to(server)(body, "/v1/chat/completions"))
    assert status == 400 and message in found


@pytest.mark.parametrize(
    ("body", "options", "status"),
    [
        (GOOD, {"origin": "https://example.com"}, 403),
        (GOOD, {"origin": "null"}, 403),
        (None, {"path": "/v1/models", "sec_fetch_site": "cross-site"}, 403),
        (GOOD, {"host": "example.com"}, 403),
        (GOOD, {"host": "127.0.0.1.example.com:80"}, 403),
        (GOOD, {"content_type": "text/plain; application/json"}, 415),
        (GOOD | {"model": "other"}, {}, 404),
        (GOOD, {"path": "/v1/embeddings"}, 404),
        (None, {"path": "/docs"}, 404),
        (None, {}, 405),
        (b"", {"content_length": str(2**30)}, 413),
        ({"tokens": [257]}, {"path": "/detokenize"}, 400),
    ],
)
def test_a_stranger_or_a_wrong_route_is_turned_away(server, http_to, body, options, status):
    assert error_of(http_to(server)(body, **options))[0] == status


def test_every_name_for_loopback_is_taken(server, http_to):
    for host in ("localhost", "LocalHost:80", "[::1]:8000", "[::1]"):
        assert http_to(server)(path="/v1/models", host=host)[0] == 200


def test_a_body_of_no_stated_length_or_that_stalls_is_refused(server, http_to, monkeypatch):
    http = http_to(server)
    monkeypatch.setattr(visits, "MOST_BODY_BYTES", 100)
    chunk = b"65\r\n" + b" " * 101 + b"\r\n"
    assert error_of(http(chunk, transfer_encoding="chunked"))[0] == 413
    monkeypatch.setattr(visits, "BODY_SECONDS", 0.01)
    assert error_of(http(b"{", content_length="9"))[0] == 408
    http.await_health(places_taken=0)


def test_a_key_is_needed_on_every_route_and_is_never_shown(serve, http_to, monkeypatch, capfd):
    monkeypatch.setenv("LOOPJAX_API_KEY", KEY)
    with serve() as server:
        http = http_to(server)
        for given in ("", KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", f"Bearer {KEY}é"):
            assert error_of(http(GOOD, authorization=given))[0] == 401
        for path in ("/v1/models", "/health", "/tokenizer_info", f"/{KEY}"):
            assert error_of(http(path=path))[0] == 401
        assert http(GOOD, authorization=f"Bearer {KEY}", host="example.com")[0] == 200
        assert http(GOOD, authorization=f"Bearer {KEY}", origin="https://example.com")[0] == 403
    logged = "".join(capfd.readouterr())
    assert "with an API key" in logged and KEY not in logged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs an API key"),
        ({"host": "::"}, "needs an API key"),
        ({"host": ""}, "must be an IP address"),
        ({"host": "0.0.0.0", "api_key": ""}, "at least 16 characters"),
        ({"port": 2**16}, "port must be"),
    ],
)
def test_an_open_address_is_refused_before_anything_listens(serve, monkeypatch, options, message):
    monkeypatch.setattr(Access, "listen", lambda self: pytest.fail("It would have listened."))
    with pytest.raises(UserError, match=message):
        serve(**options)


def test_a_server_that_cannot_start_says_why(server, serve, http_to, monkeypatch, capsys):
    with pytest.raises(UserError, match="Cannot listen"):
        serve(port=http_to(server).port)
    with pytest.raises(UserError, match="needs an exit gate"):
        serve(readouts=["gate"])
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(SystemExit):
        main(["serve", "no-such-model"])
    message = capsys.readouterr().err
    assert "the extra `serve`" in message and 'pip install ".[serve]"' in message


def test_the_command_says_that_it_is_loading_before_it_loads(tmp_path, caplog):
    pytest.importorskip("fastapi")
    caplog.set_level("INFO", "loopjax")
    with pytest.raises(SystemExit):
        main(["serve", str(tmp_path)])
    assert f"Loading and compiling {tmp_path}." in caplog.text


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(serve, http_to, decoding):
    with serve(max_queue=1) as server:
        http = http_to(server)
        expected = http(GOOD)[1]["choices"]
        decoding.clear()
        plain, streamed = http.begin(GOOD | {"n": 2}), http.begin(GOOD | {"n": 2, "stream": True})
        staying = http.begin(GOOD)
        http.await_health(places_taken=5, unfinished=5)
        assert error_of(http(GOOD))[0] == 429
        streamed.close()
        http.await_health(places_taken=3, unfinished=3)
        assert error_of(http(GOOD | {"n": 3}))[0] == 429
        assert error_of(http(GOOD | {"n": 6})) == (
            400,
            "This server has room for 5 choices at once. Ask for fewer.",
        )
        plain.close()
        http.await_health(places_taken=1, unfinished=1)
        decoding.set()
        assert http.finish(staying)[1]["choices"] == expected


def test_a_failure_ends_only_the_running_requests(server, http_to, monkeypatch, capfd):
    def fail(*_):
        raise RuntimeError("/secret/path \x1b[2J")

    http = http_to(server)
    expected = http(GOOD)[1]["choices"]
    for owner, name in [(loopjax.Engine, "_collect"), (visits.Visit, "start")]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fail)
            status, message = error_of(http(GOOD))
        assert status == 500 and "secret" not in message
        assert r"/secret/path \x1b[2J" in capfd.readouterr().err
        assert http(GOOD)[1]["choices"] == expected


def test_logits_that_are_not_finite_end_their_own_request(model, serve, http_to):
    damaged = jax.tree.map(lambda x: x, model)
    damaged.embedding[...] = model.embedding[...].at[200].set(np.nan)
    with serve(damaged) as server:
        http, bad = http_to(server), GOOD | {"prompt": [[1], [200, 1]], "n": 2}
        for echo in ({}, {"echo": True, "logprobs": 1}):
            assert http(bad | echo)[1]["error"]["code"] == "not_finite"
        last = http.begin(bad | {"stream": True}).getresponse().read().split(b"data: ")[-1]
        assert json.loads(last)["error"]["code"] == "not_finite"
        assert http(GOOD | {"max_tokens": 1})[0] == 200
        http.await_health(places_taken=0, unfinished=0)


def test_closing_ends_what_is_running_and_frees_the_port(serve, http_to, decoding):
    with serve() as server:
        http = http_to(server)
        decoding.clear()
        waiting = http.begin(GOOD)
        http.await_health(unfinished=1)
    assert error_of(http.finish(waiting)) == (503, "The server is stopping.")
    server.wait()
    socket.create_server(("127.0.0.1", http.port)).close()


def test_the_manual_gives_the_limits():
    page = (Path(__file__).parents[2] / "docs/reference/sharing.md").read_text()
    limits = {
        "Size of a request's body": f"{visits.MOST_BODY_BYTES // 2**20} MiB",
        "Time for the body to arrive": f"{visits.BODY_SECONDS} seconds",
        "Choices in a request": bodies.MOST_CHOICES,
        "Messages in a chat": f"{bodies.MOST_MESSAGES:,}",
        "Stop strings": bodies.MOST_STOPS,
        "Characters in a stop string": bodies.LONGEST_STOP,
        "`top_k`": bodies.FEWEST_CANDIDATES,
        "`logprobs`": bodies.MOST_LOGPROBS,
        "`top_logprobs`": bodies.MOST_TOP_LOGPROBS,
        "Log-probabilities in a reply": f"{served.MOST_LOG_PROBS:,}",
    }
    table = page.partition("### Limits")[2]
    assert not [what for what, most in limits.items() if f"| {what} | {most} |" not in table]
