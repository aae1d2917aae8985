"""A private PostgreSQL server in a temporary folder, from the binaries that are installed."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path


def find_binaries() -> Path | None:
    """The folder of initdb and pg_ctl, which Debian keeps off the PATH."""
    on_path = shutil.which("initdb")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].resolve().parent if found else None


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    def __init__(self, *, durable: bool = False) -> None:
        binaries = find_binaries()
        if binaries is None:
            raise FileNotFoundError("PostgreSQL's initdb is not installed")
        self._binaries = binaries
        self._folder = Path(tempfile.mkdtemp(prefix="loopwright-postgres-"))
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self._durable = durable
        self._numbers = itertools.count()
        self.port = free_port()
        if self._user:
            shutil.chown(self._folder, self._user)

    def _run(self, program: str, *arguments: str, check: bool = True) -> None:
        done = subprocess.run(
            [self._binaries / program, *arguments],
            user=self._user,
            cwd=self._folder,
            capture_output=True,
            text=True,
            timeout=300,
        )
        if check and done.returncode:
            log = self._folder / "log"
            raise RuntimeError(f"{program}: {done.stderr}{log.read_text() if log.exists() else ''}")

    def start(self) -> None:
        options = (
            f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' "
            f"-c max_connections=200 -c fsync={'on' if self._durable else 'off'}"
        )
        self._run("pg_ctl", "start", "-D", "data", "-l", "log", "-w", "-t", "240", "-o", options)

    def stop(self, mode: str = "fast") -> None:
        """Mode "immediate" is a crash: the server recovers from its log when it starts again."""
        self._run("pg_ctl", "stop", "-D", "data", "-w", "-m", mode, check=False)

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def new_database(self) -> str:
        """The URL of a new, empty database."""
        name = f"loopwright_{next(self._numbers)}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "loopwright", name)
        return f"postgresql://loopwright@127.0.0.1:{self.port}/{name}"

    def __enter__(self) -> "Postgres":
        try:
            self._run("initdb", "-D", "data", "-U", "loopwright", "-A", "trust", "-E", "UTF8", "-N")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop("immediate")
        shutil.rmtree(self._folder, ignore_errors=True)
