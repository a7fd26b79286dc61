"""The process that mpiexec starts for each rank of a test job. It runs the worker as its child.

When a rank crashes, mpiexec kills all the others at once, and nobody could tell which was first.
A supervisor outlives its worker, and says how it ended. It also kills the worker as soon as the
controller hangs up, so that no rank outlives pytest. It is run by path, and imports none of ours.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys


def supervise(folder: str, variable: str, command: list[str]) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # the controller decides what Ctrl-C ends
    with socket.socket(socket.AF_UNIX) as lifeline, socket.socket(socket.AF_UNIX) as channel:
        lifeline.connect(os.path.join(folder, "lifeline"))
        channel.connect(os.path.join(folder, "channel"))
        channel.set_inheritable(True)
        environment = {**os.environ, variable: f"{channel.fileno()}:{folder}"}
        worker = subprocess.Popen(command, env=environment, close_fds=False)
        try:
            while worker.poll() is None:
                if select.select([lifeline], [], [], 0.1)[0]:
                    return
            with contextlib.suppress(OSError):
                channel.sendall(f"\n{json.dumps({'exit': worker.returncode})}\n".encode())
                lifeline.recv(1)
        except OSError:  # the controller has gone
            pass
        finally:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    supervise(sys.argv[1], sys.argv[2], sys.argv[3:])
