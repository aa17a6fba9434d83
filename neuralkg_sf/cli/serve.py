"""The `serve` command."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neuralkg_sf.cli.run_options import add_run_flags, load_link_run
from neuralkg_sf.config.flags import Parser
from neuralkg_sf.console import log_status
from neuralkg_sf.errors import UserError


def serve(
    run: str,
    host: str = "127.0.0.1",
    port: int = 8000,
    allowed_hosts: Sequence[str] = (),
    decisions: str | None = None,
    list_size: int = 200,
    max_seconds: float = 600,
    **options: Any,
) -> None:
    """Serve a JSON API, and a page for reviewing missing and wrong facts."""
    from neuralkg_sf.server.access import TOKEN_VARIABLE, AccessPolicy
    from neuralkg_sf.server.launch import bind_socket, create_server, format_url

    for name, value in (("list_size", list_size), ("max_seconds", max_seconds)):
        if not value > 0:
            raise UserError(f"{name} must be positive, not {value}.")
    given_token = os.environ.get(TOKEN_VARIABLE)
    with bind_socket(host, port) as listener:  # A busy port is reported before the slow imports.
        policy = AccessPolicy.from_address(listener.getsockname()[0], allowed_hosts, given_token)
        from neuralkg_sf.server.app import create_app
        from neuralkg_sf.server.decisions import DecisionStore, choose_decisions_path
        from neuralkg_sf.server.service import Service

        loaded = load_link_run(run, options)
        graph_source = options.get("data_path"), options.get("dataset_name")
        store = DecisionStore(Path(decisions or choose_decisions_path(loaded.path, *graph_source)))
        app = create_app(Service(loaded, store, list_size, max_seconds), policy)
        log_status("Storing", f"decisions in {store.path}")
        # A token from the environment is not printed, so that it stays out of log files.
        log_status("Serving", format_url(listener, None if given_token else policy.token))
        create_server(app).run([listener])


def add_flags(flags: Parser) -> None:
    """Add the command's flags."""
    add_run_flags(flags)
    flags.add_argument("--host", help="127.0.0.1 by default. Beyond loopback, a token is required.")
    flags.add_argument("--port", type=int, help="8000 by default; 0 selects a free port.")
    flags.add_argument(
        "--allowed_hosts", nargs="+", metavar="NAME", help="Further DNS names of this server."
    )
    flags.add_argument(
        "--decisions", metavar="FILE", help="An SQLite file; by default stored with the graph."
    )
    flags.add_argument(
        "--list_size", type=int, metavar="N", help="Rows of complete and audit; 200 by default."
    )
    flags.add_argument(
        "--max_seconds", type=float, metavar="S", help="Their time limit; 600 by default."
    )
