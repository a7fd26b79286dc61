"""A running `mpiexec` of workers, as the controller sees it. They talk in lines of JSON."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from deuteron.launch.job import Job
from deuteron.pytest_plugin import capture, marks

_START_UP_SECONDS, ANSWER_SECONDS = 300, 5
_XDIST = "PYTEST_XDIST"  # its variables would make a rank pass for one of its processes


class JobError(Exception):
    """The ranks could not start."""


@dataclass(eq=False)
class _Peer:
    socket: socket.socket
    rank: int = -1
    pid: int = 0
    unread: bytes = b""


class Workers:
    """A job of workers. Once it is made, `collected` has each rank's tests and problems."""

    def __init__(self, config: pytest.Config, size: int, files: Sequence[str]) -> None:
        self.size = size
        self.collected: dict[int, tuple[list[list[str]], dict[str, str]]] = {}
        # Only its owner can enter it. A socket's path may have about 100 characters.
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 60 else "/tmp"
        self._folder = Path(tempfile.mkdtemp(prefix="deuteron-", dir=parent))
        self._peers: list[_Peer] = []
        self._selector = selectors.DefaultSelector()
        self._sockets = contextlib.ExitStack()
        self._job: Job | None = None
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
        # pytest-cov would erase the data of earlier jobs.
        options = ["--cov-append"] if config.pluginmanager.has_plugin("_cov") else []
        if config.getoption("capture", "fd") != "fd":  # the controller prints what ranks capture
            options.append("--capture=fd")
        end = worker.index("--") if "--" in worker else len(worker)
        worker[end:end] = options
        job = Job(self.size, ["-I", "-S", *supervisor, marks.WORKER_VARIABLE, *worker])
        job.environment = {k: v for k, v in job.environment.items() if not k.startswith(_XDIST)}
        job.environment["PYTHONPATH"] = os.pathsep.join(_import_path(config))
        job.start(config.invocation_params.dir, log=self._folder / "output")
        self._job = job
        deadline = time.monotonic() + _START_UP_SECONDS
        while len(self.collected) < self.size:
            for peer, message in self._receive():
                if "rank" in message:
                    peer.rank, peer.pid = message["rank"], message["pid"]
                    temporary = _temporary_folder(config) or self._folder.as_posix()
                    peer.socket.sendall(_line({"files": list(files), "temporary": temporary}))
                if "tests" in message:
                    self.collected[peer.rank] = message["tests"], message["problems"]
                deadline = 0 if "exit" in message else deadline
            if job.has_ended() or time.monotonic() > deadline:
                time.sleep(0.2)  # for mpiexec to pass the last output on
                raise JobError(f"{self.size} rank(s) did not start.{self.launcher_output()}")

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
        """Yield each message that arrives within a moment, with its rank."""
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
        """Return where these ranks are, or where they were when they crashed."""
        for peer in self._peers:
            if ask and peer.rank in ranks:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(peer.pid, signal.SIGUSR2)
        files = {rank: self._folder / f"stack{rank}" for rank in ranks}
        stacks, deadline = dict.fromkeys(ranks, ""), time.monotonic() + ANSWER_SECONDS * ask
        while True:  # until every rank has written, and has stopped writing
            before, stacks = stacks, {r: f.read_text(errors="replace") for r, f in files.items()}
            if (all(stacks.values()) and stacks == before) or time.monotonic() >= deadline:
                return stacks
            time.sleep(0.2)

    def launcher_output(self) -> str:
        """Return the end of what the job printed outside its tests."""
        text = (self._folder / "output").read_text(errors="replace")[-4000:]
        return f"\nThe job printed:\n{text}" if text.strip() else ""

    def unreported_output(self) -> list[tuple[str, str]]:
        return [s for rank in range(self.size) for s in capture.unreported(self._folder, rank)]

    def wait(self) -> int | None:
        """Return the launcher's status, once it has ended by itself or been killed."""
        return self._job.end(ANSWER_SECONDS) if self._job else None

    def kill(self) -> None:
        self._selector.close()
        self._sockets.close()
        self.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _temporary_folder(config: pytest.Config) -> str | None:
    """Make a folder among pytest's own, so that the ranks' files outlast a failure."""
    factory = getattr(config, "_tmp_path_factory", None)
    return factory and str(factory.mktemp("job"))


def _import_path(config: pytest.Config) -> list[str]:
    """List the ranks' PYTHONPATH. Only `python -m pytest` has the current folder in it."""
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    here = str(config.invocation_params.dir)
    return [path for path in (here if here in sys.path else "", *inherited) if path]


def _line(message: Any) -> bytes:
    return f"{json.dumps(message)}\n".encode()
