"""Where the server listens, and whose requests it takes."""

import dataclasses
import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Mapping

from loopjax.errors import UserError, require
from loopjax.serving.errors import ApiError

KEY_VARIABLE = "LOOPJAX_API_KEY"
SHORTEST_KEY = 16

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclasses.dataclass(frozen=True)
class Access:
    address: Address
    port: int
    key: str | None = dataclasses.field(repr=False)

    @classmethod
    def checked(cls, host: str, port: int, key: str | None) -> "Access":
        address = _address(host)
        if address is None:
            raise UserError(f"host must be an IP address, such as 127.0.0.1, not {host!r}.")
        require(
            type(port) is int and 0 <= port < 2**16,
            f"port must be from 1 to 65535, or 0 for any free one, not {port!r}.",
        )
        key = os.environ.get(KEY_VARIABLE) if key is None else key
        require(
            key is not None or address.is_loopback,
            f"Other machines could reach {host}, so the server needs an API key. Put one in the "
            f"environment variable {KEY_VARIABLE}, or leave the host at 127.0.0.1.",
        )
        require(
            key is None
            or (isinstance(key, str) and re.fullmatch(rf"[!-~]{{{SHORTEST_KEY},}}", key)),
            f"The API key ({KEY_VARIABLE}) must have at least {SHORTEST_KEY} characters, all of "
            "them ASCII and none a space. `openssl rand -hex 16` prints one.",
        )
        return cls(address, port, key)

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if self.address.version == 6 else socket.AF_INET
        try:
            listener = socket.create_server((str(self.address), self.port), family=family)
        except OSError as error:
            raise UserError(
                f"Cannot listen on port {self.port} of {self.address} ({error.strerror}). "
                "Choose another port or host."
            ) from None
        # Or the small pieces of a stream would wait for one another.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def admit(self, method: str, headers: Mapping[str, str]) -> None:
        """Raises the refusal of a request, before its body is read."""
        # The server has no page of its own, so any page that calls it is another site's.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "This server takes no request from a web page.", "cross_site")
        if self.key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode(), self.key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
                raise ApiError(401, message, "invalid_api_key")
        # A site can point its own name at loopback, and so pass for the same origin.
        elif not _names_loopback(headers.get("host", "")):
            message = "Without an API key, the Host must be localhost or a loopback address."
            raise ApiError(403, message, "invalid_host")
        # A page can post other types without the browser asking first.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and media_type != "application/json":
            raise ApiError(415, "Send `Content-Type: application/json`.", "invalid_content_type")


def _address(host: str) -> Address | None:
    """No name is looked up, so what is checked is what is bound."""
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else str(host))
    except ValueError:
        return None


def _names_loopback(header: str) -> bool:
    address = _address(re.sub(r":\d+$", "", header.lower()).strip("[]"))
    return address is not None and address.is_loopback
