"""A Prefect server on loopback, in a child process that cannot outlive this one.

Prefect's own temporary server survives a SIGKILL of its parent, and shares one SQLite file
between all of a user's runs, on every node of a cluster.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vidground._core.loopback import HOST, SameOriginMiddleware
from vidground.extractors.digests import get_cache_directory
from vidground.pipeline.errors import InputError

SHUTDOWN_TIMEOUT_SECONDS = 10

_PRELUDE = """
import sys
from vidground.pipeline.process_lifetime import die_with_parent
die_with_parent(int(sys.argv.pop(1)))
"""
_SERVER_PROGRAM = """
from vidground.flows.server.process import run_server
run_server(int(sys.argv[1]), sys.argv[2] == "True")
"""


def start_child(
    program: str, arguments: Sequence[object], environment: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Run the Python source `program` in a process that is killed when this thread exits."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _PRELUDE + program, str(os.getpid()), *map(str, arguments)],
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # only the parent gets Ctrl-C, and stops its children in order
        **options,
    )


@contextmanager
def start_server(
    port: int, settings: Mapping[str, str], temporary: bool = False, password: str | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], dict[str, str]]]:
    """Yield the process and the client environment immediately. Requests block until it is up.

    Write access to the API allows code execution, so the server always requires a password. It is
    random unless `password` is given, and valid for this process only: a client would send it to
    any other server that binds `port` later.
    """
    password = password or f"vidground:{secrets.token_urlsafe()}"
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(
            f"Cannot listen on {HOST}:{port}: {os.strerror(error.errno or 0)}. Stop what uses that "
            "port, or select a free one: `make serve SERVE_PORT=0` or `vidground serve --port 0`."
        ) from error
    with listener:
        url = f"http://{HOST}:{listener.getsockname()[1]}"
        proxy_exclusions = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        environment = {
            **settings,
            "PREFECT_API_URL": f"{url}/api",
            "PREFECT_API_KEY": "",
            "PREFECT_API_AUTH_STRING": password,
            "PREFECT_SERVER_API_MAX_PARAMETER_SIZE": "0",  # 10,000 paths exceed the default 512 KiB
            "PREFECT_PROFILE": "ephemeral",  # built in; the user's are in another PREFECT_HOME
            "no_proxy": f"{proxy_exclusions},{HOST}" if proxy_exclusions else HOST,
        }
        security_settings = {
            "PREFECT_SERVER_API_AUTH_STRING": password,
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url,
            "PREFECT_SERVER_API_CSRF_PROTECTION_ENABLED": "true",
            "PREFECT_SERVER_UI_API_URL": "/api",
        }
        process = start_child(
            _SERVER_PROGRAM,
            [listener.fileno(), temporary],
            environment | security_settings,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    try:
        yield process, environment
    finally:
        terminate_process(process, 0 if temporary else SHUTDOWN_TIMEOUT_SECONDS)


@contextmanager
def start_embedded_server() -> Iterator[dict[str, str]]:
    """Start a server with a temporary database. Yield the client environment."""
    with TemporaryDirectory(prefix="vidground-prefect-") as home:
        settings = {
            "PREFECT_HOME": home,
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{home}/prefect.db",
            "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
            "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
            "PREFECT_CLIENT_MAX_RETRIES": "1",  # this server is never restarted
            "PREFECT_API_REQUEST_TIMEOUT": "600",  # covers startup from a slow network file system
        }
        with start_server(0, settings, temporary=True) as (_, environment):
            yield environment


def terminate_process(process: subprocess.Popen[bytes], timeout_seconds: float) -> None:
    process.terminate()
    try:
        process.wait(timeout_seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def run_server(listener_fd: int, temporary: bool) -> None:
    """The entry point of the child process."""
    import asyncio
    import gc

    gc.disable()  # the imports allocate millions of long-lived objects, and almost no garbage
    import uvicorn
    from prefect.server.api.server import create_app

    app = SameOriginMiddleware(create_app(ephemeral=temporary))
    gc.freeze()
    gc.enable()

    async def serve_requests() -> None:
        if temporary:
            await _create_database(Path(os.environ["PREFECT_HOME"], "prefect.db"))
        config = uvicorn.Config(app, log_level="error", lifespan="on")
        await uvicorn.Server(config).serve([socket.socket(fileno=listener_fd)])

    asyncio.run(serve_requests())


async def _create_database(path: Path) -> None:
    """Prefect's migrations take seconds, so the migrated empty database is cached."""
    import sqlite3

    import prefect
    from prefect.server.database import provide_database_interface

    template_path = get_cache_directory() / "prefect" / f"blank-{prefect.__version__}.db"
    if template_path.is_file():
        shutil.copyfile(template_path, path)
        return
    await provide_database_interface().create_db()
    with suppress(OSError, sqlite3.Error), closing(sqlite3.connect(path)) as database:
        template_path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = template_path.with_suffix(f".{secrets.token_hex(6)}")
        database.execute("VACUUM INTO ?", [str(partial_path)])
        partial_path.replace(template_path)
