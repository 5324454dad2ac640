import socket

import pytest

from .stand_in import StandIn, point_libraries_at


@pytest.fixture(scope="session")
def stand_in():
    server = StandIn()
    point_libraries_at(server.url)
    return server


@pytest.fixture(autouse=True)
def store(stand_in, monkeypatch):
    """An empty `gs://bucket`. A test fails if it asks of it what a bucket cannot do."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            stand_in.refused.append(f"a connection to {host}")
            raise OSError(f"Tests may not reach {host}.")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    stand_in.clear()
    yield stand_in
    assert stand_in.refused == []


@pytest.fixture
def upload(store):
    """Copies a local folder's files into the bucket."""

    def copy(folder, prefix):
        for file in filter(lambda path: path.is_file(), folder.rglob("*")):
            store.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())

    return copy
