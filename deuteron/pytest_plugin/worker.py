"""One rank of a test job: a pytest that runs the tests it is sent, and sends back its reports."""

from __future__ import annotations

import faulthandler
import json
import os
import queue
import signal
import socket
import threading
from pathlib import Path
from typing import Any

import pytest

from deuteron.generators import seed_globals
from deuteron.pytest_plugin import capture, collection, marks, reports
from deuteron.pytest_plugin.rank_hooks import RankHooks
from distmat import world
from distmat.comm.strays import collectives_entered, is_ahead

# Choosing tests and reporting on them is the controller's job.
_SWITCHED_OFF: dict[str, Any] = {
    **dict.fromkeys(["keyword", "markexpr"], ""),
    **dict.fromkeys(["xmlpath", "report_log", "htmlpath", "deselect", "pastebin", "log_file"]),
    **dict.fromkeys(["usepdb", "trace", "lf", "failedfirst", "stepwise", "cacheclear"], False),
    **dict.fromkeys(["numprocesses", "maxfail", "only_mpi"], 0),
    "dist": "no",
    "tx": [],
    "with_mpi": True,
    "continue_on_collection_errors": True,
}


class Worker:
    def __init__(self, config: pytest.Config) -> None:
        descriptor, folder = os.environ.pop(marks.WORKER_VARIABLE).split(":", 1)
        self._config, self._socket = config, socket.socket(fileno=int(descriptor))
        self._socket.set_inheritable(False)
        self._folder, self._sending = Path(folder), threading.Lock()
        self._orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._listener = threading.Thread(target=self._listen, name="orders", daemon=True)
        self._listener.start()
        self.rank = world().rank
        self._hooks = RankHooks(config)
        config.pluginmanager.register(self._hooks)
        # It stays open, since a rank may also hang while Python exits.
        self._stack_file = os.open(self._folder / f"stack{self.rank}", os.O_WRONLY | os.O_CREAT)
        self._send(rank=self.rank, pid=os.getpid())
        for name, value in _SWITCHED_OFF.items():
            if hasattr(config.option, name):
                setattr(config.option, name, value)
        if getattr(config.option, "hypothesis_seed", 0) is None:  # ranks must draw alike
            config.option.hypothesis_seed = "0"
        capture.leave_coverage_report_to_another(config)
        first_order = self._orders.get()
        config.option.basetemp = str(Path(first_order["temporary"], f"rank{self.rank}"))
        config.args = first_order["files"]

    def _listen(self) -> None:
        """Answer what the controller may ask while a test is stuck, and pass the rest on."""
        try:
            with self._socket.makefile("r") as lines:
                while order := json.loads(lines.readline() or "null"):
                    if "saved" in order:
                        capture.save_coverage()
                        self._send(saved=True)
                    elif "compare" in order:
                        if any(is_ahead(dict(counts)) for counts in order["compare"]):
                            self._send(ahead_in=order["test"])
                    else:
                        self._orders.put(order)
        except OSError:  # the controller has gone
            pass
        finally:
            self._orders.put(None)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        faulthandler.enable(self._stack_file, all_threads=False)
        faulthandler.register(signal.SIGUSR2, self._stack_file, all_threads=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        capture.capture_into(self._config, self._folder, self.rank)
        capture.save_coverage()
        tests = collection.lineages(session.items, world().size)
        self._send(tests=tests, problems=collection.problems(self._config))
        while order := self._orders.get():
            if "strays" in order:
                capture.save_coverage()  # only now, when no rank's abort can cut the writing short
                self._send(strays=self._hooks.strays.sweep())
                continue
            item = items[order["test"]]
            seed_globals()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=items.get(order["next"]))
            self._send(done=list(collectives_entered().items()), stop=session.shouldstop)
        if failure := reports.tear_down(session, None):
            self._send(trouble=failure)
        capture.save_coverage()
        session.testsfailed = 0  # they are reported, so any other status is news
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        item.session._setupstate.teardown_exact(item)  # in case another test was announced

    def pytest_warning_recorded(self, warning_message: Any, when: str) -> None:
        if when == "runtest":
            text = f"{warning_message.category.__name__}: {warning_message.message}"
            self._send(warning=[text, warning_message.filename, warning_message.lineno])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._send(report=reports.serialized(self._config, report))

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self) -> Any:
        # The cache of last failures is the controller's too.
        if (last_failed := self._config.pluginmanager.get_plugin("lfplugin")) is not None:
            last_failed.lastfailed = self._config.cache.get("cache/lastfailed", {})
        return (yield)

    def pytest_unconfigure(self) -> None:
        with self._socket:
            self._socket.shutdown(socket.SHUT_RD)
            self._listener.join()

    def _send(self, **message: Any) -> None:
        with self._sending:
            self._socket.sendall(f"{json.dumps(message, default=repr)}\n".encode())
