"""`shoal ui`."""

import errno
import signal
import tempfile
from pathlib import Path

import click

from shoal.api.directory import Scope
from shoal.cli.options import with_scope
from shoal.errors import UsageError


@click.command
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=7460,
    show_default=True,
    help="On 127.0.0.1; 0 for any.",
)
@with_scope
def ui(scope: Scope, port: int) -> None:
    """Serve a page that shows and steers your jobs, and /metrics for Prometheus.

    Example: shoal ui --port 8000
    """
    from shoal.cli.ui.actions import Actions
    from shoal.cli.ui.server import Server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="shoal-ui-") as scratch:
        try:
            server = Server(port, Actions(scope, Path(scratch)))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise UsageError(f"port {port} is in use; choose another --port") from error
        print(server.link, flush=True)
        with server:
            server.serve_forever()


COMMANDS = (ui,)
