import contextlib
import http.client
import json
import threading
import time
from urllib.parse import urlsplit

import jax
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.data.tokenizer import Tokenizer
from loopjax.layers.parameters import named_parameters, with_parameters

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if enable_thinking %}?{% endif %}a:"
)
# Only a test that fails waits this long.
PATIENCE = 300


@pytest.fixture(scope="session", autouse=True)
def plain_environment():
    pytest.importorskip("fastapi")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LOOPJAX_API_KEY", raising=False)
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="session")
def model():
    """It writes random bytes, so many of its characters are broken or take several tokens."""
    sizes = {"width": 16, "heads": 2, "blocks": 1, "loops": 3, "context": 64, "tie_head": False}
    config = loopjax.ModelConfig(257, **sizes, injection="add")
    skeleton = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    values = {
        name: (name.endswith("gain") + 0.3 * rng.standard_normal(x.shape)).astype(np.float32)
        for name, x in named_parameters(skeleton).items()
    }
    model = with_parameters(skeleton, jax.device_put(values))
    model.tokenizer = Tokenizer.load("bytes").with_template(TEMPLATE)
    return model


@pytest.fixture(scope="session")
def serve(model):
    """All servers have one size, and so share their programs."""

    def start(served=model, **options):
        return loopjax.serve(served, **{"port": 0, "batch_size": 4, "name": "tiny"} | options)

    return start


@pytest.fixture(scope="module")
def server(serve):
    with serve() as running:
        yield running


@pytest.fixture
def client(server):
    openai = pytest.importorskip("openai")
    with openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0) as opened:
        yield opened


class Http:
    """Sends what it is given, which a client library would not."""

    def __init__(self, server):
        self.port = urlsplit(server.url).port

    def begin(self, body=None, path="/v1/completions", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers = {"content-type": "application/json"} | headers
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def finish(self, connection):
        with contextlib.closing(connection):
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def __call__(self, *arguments, **options):
        return self.finish(self.begin(*arguments, **options))

    def await_health(self, **expected):
        deadline = time.monotonic() + PATIENCE
        while not expected.items() <= (found := self(path="/health")[1]).items():
            assert time.monotonic() < deadline, found
            time.sleep(0.01)


@pytest.fixture(scope="session")
def http_to():
    return Http


@pytest.fixture
def decoding(monkeypatch):
    """An event. While it is clear, engines take requests but add no token."""
    event, step = threading.Event(), loopjax.Engine.step
    event.set()
    monkeypatch.setattr(
        loopjax.Engine, "step", lambda self, *_: step(self, 0) if event.wait(0.005) else []
    )
    return event
