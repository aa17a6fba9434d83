"""Decides which requests the server answers: by Host header, origin and token."""

import re
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from neuralkg_sf.errors import UserError

API_PREFIX = "/api"
TOKEN_VARIABLE = "NEURALKG_SF_TOKEN"
_TOKEN = re.compile(r"[\w.~+/=-]{16,}", re.ASCII)
_HOST_NAME = re.compile(r"[\w.-]+", re.ASCII)
_HOST_HEADER = re.compile(rf"(?:\[([\da-f:.]+)\]|({_HOST_NAME.pattern}))(?::\d+)?", re.ASCII)
_RESPONSE_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        b"require-trusted-types-for 'script'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


@dataclass(frozen=True)
class AccessPolicy:
    """The conditions that a request must meet.

    Attributes:
        host_names: The lowercase DNS names that a Host header may have.
        token: The bearer token of the API, or None if it needs none.
    """

    host_names: frozenset[str] = frozenset({"localhost"})
    token: str | None = None

    @classmethod
    def from_address(
        cls, address: str, allowed_hosts: Iterable[str] = (), token: str | None = None
    ) -> "AccessPolicy":
        """Build the policy of a server that is bound to the IP address `address`.

        Args:
            address: Unless it is a loopback address, a token is required.
            allowed_hosts: Further names for the Host header. They imply a proxy or remote
                clients, so a token is then required too.
            token: The token to require. If one is required and this is None, it is generated.

        Raises:
            UserError: If `token` is too short or malformed, or a host name is malformed.
        """
        if token is not None and not _TOKEN.fullmatch(token):
            raise UserError(
                f"{TOKEN_VARIABLE} must have at least 16 characters, all of them ASCII letters, "
                "digits or -._~+/=. Unset it to use a random token."
            )
        names = {name.lower() for name in allowed_hosts}
        for name in names:
            if not _HOST_NAME.fullmatch(name):
                raise UserError(
                    f"allowed_hosts takes names without a scheme or port, not {name!r}."
                )
        if not ip_address(address).is_loopback:
            names.add(socket.gethostname().lower())
        if names:
            token = token or secrets.token_urlsafe(24)
        return cls(frozenset({"localhost", *names}), token)

    def find_violation(self, path: str, headers: Headers) -> tuple[int, str] | None:
        """Return the status code and the cause if the request is refused, or else None."""
        host = headers.get("host", "").lower()
        if not self._is_allowed_host(host):
            return 400, f"The Host header {host!r:.100} is not allowed. See --allowed_hosts."
        if not path.startswith(f"{API_PREFIX}/"):  # The page and the schema hold no data.
            return None
        if _is_cross_origin(host, headers):
            return 403, "Requests from a page of another origin are not allowed."
        if self.token is not None:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_valid = secrets.compare_digest(token.encode(), self.token.encode())
            if scheme.lower() != "bearer" or not is_valid:
                return 401, "The token is missing or wrong. Send 'Authorization: Bearer TOKEN'."
        return None

    def _is_allowed_host(self, host: str) -> bool:
        if not (match := _HOST_HEADER.fullmatch(host)):
            return False
        name = match[1] or match[2]
        if (address := parse_address(name)) is None:
            return name in self.host_names
        # DNS rebinding needs a name, and a server with a token may be behind address translation.
        return address.is_loopback or self.token is not None


class AccessMiddleware:
    """Refuses what `policy` forbids before any body is read, and adds the security headers."""

    def __init__(self, app: ASGIApp, policy: AccessPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *_RESPONSE_HEADERS]}
            await send(message)

        app = self._app
        if scope["type"] != "lifespan":
            if violation := self._policy.find_violation(scope["path"], Headers(scope=scope)):
                status_code, cause = violation
                challenge = {"www-authenticate": "Bearer"} if status_code == 401 else None
                app = JSONResponse({"detail": cause}, status_code, challenge)
        await app(scope, receive, send_with_headers)


def parse_address(host: str) -> IPv4Address | IPv6Address | None:
    """Return `host` as an IP address, or None if it is a name."""
    try:
        return ip_address(host)
    except ValueError:
        return None


def _is_cross_origin(host: str, headers: Headers) -> bool:
    """Return whether a browser sent the request for another origin. Other clients send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].lower().partition("://")[2] != host
