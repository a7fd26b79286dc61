"""A running `mpiexec` of workers, as the controller sees it. They talk in lines of JSON."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from deuteron.launch import job_command, job_environment
from deuteron.pytest_plugin import marks

_START_UP_SECONDS = 300


class JobError(Exception):
    """The ranks could not start."""


@dataclass(eq=False)
class _Peer:
    socket: socket.socket
    rank: int = -1
    pid: int = 0
    unread: bytes = b""


class Job:
    def __init__(self, config: pytest.Config, size: int, files: Sequence[str]) -> None:
        self.size = size
        # Only its owner can enter it. A socket's path may have about 100 characters.
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 60 else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="deuteron-", dir=parent))
        self._peers: list[_Peer] = []
        self._selector = selectors.DefaultSelector()
        self._sockets = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._start(config, files)
        except BaseException:
            self.kill()
            raise

    def _start(self, config: pytest.Config, files: Sequence[str]) -> None:
        self._listen("lifeline")  # never accepted: closing it is the signal
        self._selector.register(self._listen("channel"), selectors.EVENT_READ)
        supervisor = [str(Path(__file__).with_name("supervisor.py")), str(self._folder)]
        worker = [sys.executable, "-P", "-m", "pytest", *map(str, config.invocation_params.args)]
        # The controller prints what the ranks capture.
        if config.getoption("capture", "fd") != "fd":
            worker.insert(worker.index("--") if "--" in worker else len(worker), "--capture=fd")
        environment = job_environment(self.size)
        environment["PYTHONPATH"] = os.pathsep.join(_import_path(config))
        with (self._folder / "output").open("wb") as output:
            self._process = subprocess.Popen(
                job_command(self.size, ["-I", "-S", *supervisor, marks.WORKER_VARIABLE, *worker]),
                cwd=config.invocation_params.dir,
                env={k: v for k, v in environment.items() if not k.startswith("PYTEST_XDIST")},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        ready, deadline = 0, time.monotonic() + _START_UP_SECONDS
        while ready < self.size:
            for peer, message in self._receive():
                if "rank" in message:
                    peer.rank, peer.pid = message["rank"], message["pid"]
                    temporary = _temporary_folder(config) or self._folder.as_posix()
                    peer.socket.sendall(_line({"files": list(files), "temporary": temporary}))
                ready += "ready" in message
                deadline = 0 if "exit" in message else deadline
            if self._process.poll() is not None or time.monotonic() > deadline:
                time.sleep(0.2)  # for mpiexec to pass the last output on
                raise JobError(f"{self.size} rank(s) did not start. They printed:\n{self.output()}")

    def _listen(self, name: str) -> socket.socket:
        server = self._sockets.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(str(self._folder / name))
        server.listen(self.size)
        return server

    def send(self, message: Any) -> None:
        for peer in self._peers:
            with contextlib.suppress(OSError):  # its death will be the next message
                peer.socket.sendall(_line(message))

    def messages(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each rank's messages that arrive within a moment."""
        return ((peer.rank, message) for peer, message in self._receive())

    def _receive(self) -> list[tuple[_Peer, dict[str, Any]]]:
        messages: list[tuple[_Peer, dict[str, Any]]] = []
        for key, _ in self._selector.select(timeout=0.1):
            source: Any = key.fileobj
            if (peer := key.data) is None:
                peer = _Peer(self._sockets.enter_context(source.accept()[0]))
                self._peers.append(peer)
                self._selector.register(peer.socket, selectors.EVENT_READ, peer)
                continue
            try:
                chunk = source.recv(1 << 20)
            except ConnectionError:
                chunk = b""
            if not chunk:
                self._selector.unregister(source)
                messages.append((peer, {"exit": None}))
            *lines, peer.unread = (peer.unread + chunk).split(b"\n")
            for line in lines:
                with contextlib.suppress(ValueError):  # a crash can cut a line short
                    messages.append((peer, json.loads(line)))
        return messages

    def stacks(self, ranks: Sequence[int], ask: bool) -> dict[int, str]:
        """Where these ranks are, or where they were when they crashed."""
        for peer in self._peers:
            if ask and peer.rank in ranks:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(peer.pid, signal.SIGUSR2)
        time.sleep(0.3 if ask else 0)
        return {rank: (self._folder / f"stack{rank}").read_text(errors="replace") for rank in ranks}

    def output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")[-4000:]

    def close(self, patience: float) -> None:
        """Let the workers tear their fixtures down and end."""
        self.send(None)
        ended: set[int] = set()
        deadline = time.monotonic() + patience
        while len(ended) < self.size and time.monotonic() < deadline:
            ended.update(rank for rank, message in self.messages() if "exit" in message)
        self.kill()

    def kill(self) -> None:
        self._selector.close()
        self._sockets.close()
        if self._process is not None:
            try:
                self._process.wait(timeout=5)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _temporary_folder(config: pytest.Config) -> str | None:
    """Among pytest's own, so that the ranks' files are still there after a failure."""
    factory = getattr(config, "_tmp_path_factory", None)
    return factory and str(factory.mktemp("job"))


def _import_path(config: pytest.Config) -> list[str]:
    """`python -m pytest` puts the current folder on the path, and the `pytest` script does not."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    here = str(config.invocation_params.dir)
    return [path for path in (here if here in sys.path else "", *inherited) if path]


def _line(message: Any) -> bytes:
    return f"{json.dumps(message)}\n".encode()
