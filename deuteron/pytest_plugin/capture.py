"""Keeping a rank's output and coverage, though it may be killed at any moment.

pytest captures output in nameless files, which die with the rank.
"""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import IO, Any

import pytest
from _pytest.capture import FDCapture

_saving = threading.Lock()


class _LogCopy(logging.StreamHandler[IO[str]]):
    """This handler writes the records since the last report to a file. pytest's are in memory."""

    def pytest_runtest_makereport(self) -> None:
        self.stream.seek(0)
        self.stream.truncate()


def _capture_files(config: pytest.Config) -> dict[str, int]:
    """Return the descriptor behind each stream. From now on, subtests print there too."""
    files, plugins = {}, config.pluginmanager
    capture = getattr(plugins.get_plugin("capturemanager"), "_global_capturing", None)
    if capture is not None and isinstance(capture.out, FDCapture):
        config.option.capture = "no"  # which only subtests still read
        files = {"stdout": capture.out.tmpfile.fileno(), "stderr": capture.err.tmpfile.fileno()}
    if (logs := plugins.get_plugin("logging-plugin")) is not None:
        copy = _LogCopy(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        copy.setFormatter(logs.formatter)
        plugins.register(copy)
        logging.root.addHandler(copy)
        config.add_cleanup(copy.stream.close)
        config.add_cleanup(copy.close)  # or logging would flush it at exit
        config.add_cleanup(lambda: logging.root.removeHandler(copy))
        files["log"] = copy.stream.fileno()
    return files


class _UntilReported:
    """This plugin keeps a phase's output while its report is made. pytest has taken it by then."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files

    @pytest.hookimpl(wrapper=True, trylast=True)  # within pytest's capturing
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            for file in self._files:
                if file.stat().st_size:
                    shutil.copyfile(file, file.with_suffix(".held"))

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self) -> None:
        for file in self._files:
            file.with_suffix(".held").unlink(missing_ok=True)


def capture_into(config: pytest.Config, folder: Path, rank: int) -> None:
    """Put files that the controller can read in place of pytest's. Call it between tests."""
    files = {folder / f"{name}{rank}": number for name, number in _capture_files(config).items()}
    for path, descriptor in files.items():
        with path.open("w+b") as file:
            os.dup2(file.fileno(), descriptor, inheritable=False)
    config.pluginmanager.register(_UntilReported(list(files)))


def unreported(folder: Path, rank: int) -> list[tuple[str, str]]:
    """Return what a rank has printed since its last report, as sections of a report."""
    files = {stream: folder / f"{stream}{rank}" for stream in ("stdout", "stderr", "log")}
    return [
        (f"Captured {stream} on rank {rank}", text)
        for stream, file in files.items()
        if (text := _text_of(file) or _text_of(file.with_suffix(".held")))
    ]


def _text_of(file: Path) -> str:
    try:
        return file.read_text("utf-8", errors="replace")
    except FileNotFoundError:
        return ""


class CrashReporter:
    """This child process outlives a rank with no controller, and prints its note and output.

    A launcher that is ending a job may pass on nothing more, so they also go into pytest's cache.
    """

    def __init__(self, config: pytest.Config, rank: int) -> None:
        log = os.devnull
        with contextlib.suppress(AttributeError, OSError):  # no cache, or no right to write it
            path = config.cache.mkdir("crashes") / f"rank{rank}.log"
            path.unlink(missing_ok=True)
            log = str(path)
        self._note = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        files = [self._note.fileno(), *_capture_files(config).values()]
        # It prints in one piece, so that the ranks' reports do not mingle.
        script = (
            'read _; text=$(cat "$@"); printf "%s\\n" "$text" > "$0"; printf "%s\\n" "$text" >&2'
        )
        self._child = subprocess.Popen(
            ["/bin/sh", "-c", script, log, *(f"/dev/fd/{number}" for number in files)],
            stdin=subprocess.PIPE,
            pass_fds=files,
            start_new_session=True,  # a launcher kills the rank's whole group
        )

    def note(self, text: str) -> None:
        self._note.seek(0)
        self._note.truncate()
        self._note.write(text.encode(errors="replace"))

    def speak(self) -> None:
        self._child.communicate(b"\n")

    def close(self) -> None:
        with self._note, self._child:
            self._child.kill()


def save_coverage() -> None:
    """Write what has been measured so far into this process's data file. Any thread may."""
    measurer = getattr(sys.modules.get("coverage"), "Coverage", None)
    if measurer is not None and (running := measurer.current()):
        with _saving, warnings.catch_warnings(action="ignore"):  # of modules not yet imported
            running.get_data()


def leave_coverage_report_to_another(config: pytest.Config) -> None:
    """Go on measuring, but do not combine: that deletes files that other ranks still write."""
    if (plugin := config.pluginmanager.get_plugin("_cov")) is not None:
        plugin._disabled = True
