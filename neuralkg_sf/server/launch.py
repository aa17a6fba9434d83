"""Binds the server's socket, and runs an application on it."""

import socket
from ipaddress import ip_address
from urllib.parse import urlencode

import uvicorn
from starlette.types import ASGIApp

from neuralkg_sf.errors import UserError

_SHUTDOWN_TIMEOUT_SECONDS = 3


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket. Port 0 selects a free port.

    Raises:
        UserError: If `host` is not an address of this machine, or `port` is invalid or in use.
    """
    if not 0 <= port < 2**16:
        raise UserError(f"port must be from 0 to 65535, not {port}.")
    if not host:  # The socket library would read it as every interface.
        raise UserError("host is empty. Give an address, such as 127.0.0.1.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}.") from error
    # Accepted connections inherit this. Without it, each response waits 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def format_url(listener: socket.socket, token: str | None = None) -> str:
    """Return the page's URL. `token` goes in the fragment, which a browser does not send."""
    host, port = listener.getsockname()[:2]
    if ip_address(host).is_unspecified:
        host = socket.gethostname()
    fragment = f"#{urlencode({'token': token})}" if token else ""
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/{fragment}"


def create_server(app: ASGIApp) -> uvicorn.Server:
    """Return a server for `app`. `server.run([listener])` blocks until SIGINT or SIGTERM."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)
