"""The keeper's process: `python -m tokenweir.process.keeper BACKEND GRACE`.

Like an engine, it writes one line of JSON to stdout: with `device` once the server is ready, or
with `error`, which clients may see, and `detail`, which they may not.
"""

import json
import logging
import os
import signal
import sys
import time
from typing import NoReturn

from tokenweir.process import child, output
from tokenweir.process.keeper import VARIABLE, ServerCommand, process_tree
from tokenweir.process.keeper.port import Port
from tokenweir.process.keeper.server_log import ServerLog
from tokenweir.util.errors import StartupError

log = logging.getLogger("tokenweir")
# A server that was just killed, or a container's runtime, lets go of the port a little later.
_WAIT_FOR_PORT = 1.0
_SAY_EVERY = 30.0
# Seconds of CPU time between two health checks.
_BUSY = 0.1


class Keeping:
    def __init__(self, backend: str, command: ServerCommand, grace: float) -> None:
        self._backend = backend
        self._command = command
        self._grace = grace
        self._port = Port(command)
        self._tree = process_tree.ProcessTree()
        self._log: ServerLog | None = None
        self.is_well = True

    def run(self) -> NoReturn:
        try:
            self._start()
            self._wait_until_ready()
        except StartupError as error:
            self._tree.stop(self._grace)
            lines = self._log and self._log.last_lines()
            problem, *more = error.args
            detail = "".join(more) + (f"; its last output:\n{lines}" if lines else "")
            output.flush()
            _report(error=problem, detail=detail)
            os._exit(1)
        _report(device=f"ready on port {self._command.port}", context=None)
        self._watch()
        # At once, since requests go on coming until the keeper has exited.
        self._tree.stop(0)
        self._finish_log()
        os._exit(self._tree.status if self._tree.status >= 0 else 128 - self._tree.status)

    def stop(self) -> None:
        self._tree.stop(self._grace)
        self._finish_log()
        # Only Linux shows us orphans. Elsewhere, the process group still has them.
        os.killpg(0, signal.SIGKILL)

    def _finish_log(self) -> None:
        if self._log:
            self._log.last_lines()
        output.flush()

    def _start(self) -> None:
        command, deadline = self._command, time.monotonic() + _WAIT_FOR_PORT
        while self._port.is_open():
            if time.monotonic() > deadline:
                raise self._port_is_taken()
            time.sleep(0.1)
        try:
            self._log = ServerLog(self._backend, self._tree.start(command), command.secrets)
        except OSError as error:
            detail = f" ({command.program}: {error.strerror})"
            raise StartupError("its command cannot be run", detail) from None

    def _port_is_taken(self) -> StartupError:
        detail = f" ({self._command.host}:{self._command.port}); end that, or choose another port"
        return StartupError("another program has its port", detail)

    def _wait_until_ready(self) -> None:
        command, began, said = self._command, time.monotonic(), 0
        while not (self._port.is_open() and self._is_ready()):
            waited = time.monotonic() - began
            if self._tree.has_ended.wait(min(0.02 + waited / 20, 1)):
                raise self._ended_early()
            if waited > command.start_timeout:
                problem = f"it was not ready within {command.start_timeout:g} s (start_timeout)"
                raise StartupError(problem, self._other_ports())
            if waited > (said + 1) * _SAY_EVERY:
                said += 1
                log.info("Backend %s is still starting%s", self._backend, self._other_ports())
        # A start takes long enough for another program to get to the port first.
        is_visible = self._port.is_local and not process_tree.is_out_of_sight()
        is_foreign = is_visible and command.port not in process_tree.listening_ports()
        if self._tree.has_ended.is_set():
            raise self._ended_early()
        if is_foreign:
            raise self._port_is_taken()

    def _is_ready(self) -> bool:
        return all((self._port.status(path) or 500) < 500 for path in self._command.ready_paths)

    def _ended_early(self) -> StartupError:
        status = self._tree.status
        hint = "" if status else "; it must stay in the foreground"
        return StartupError(f"its command {child.ending_in_words(status)}", hint)

    def _other_ports(self) -> str:
        ports = process_tree.listening_ports()
        if not ports or self._command.port in ports:
            return ""
        listed = ", ".join(map(str, sorted(ports)))
        return f"; it listens on port {listed}, and `url` has {self._command.port}"

    def _watch(self) -> None:
        """Until the server is gone. While it hangs there are no beats, and the hub acts on that."""
        used = None
        while not self._tree.has_ended.wait(self._command.health_interval or None):
            if self._port.status(self._command.ready_paths[0]):
                self.is_well, used = True, None
            elif not self._port.is_local or process_tree.is_out_of_sight():
                self.is_well = self._port.is_open()
            elif self._command.port not in process_tree.listening_ports():
                log.error("The server of backend %s has stopped listening", self._backend)
                return
            else:
                # A server that is too busy to answer must not lose its requests for that.
                before, used = used, process_tree.cpu_seconds()
                self.is_well = before is None or abs(used - before) > _BUSY


def _report(**fields: object) -> None:
    output.write_all(1, json.dumps(fields).encode() + b"\n")


def main() -> None:
    command = ServerCommand(**json.loads(os.environ.pop(VARIABLE)))
    keeping = Keeping(sys.argv[1], command, float(sys.argv[2]))
    output.set_up()
    child.tie_to_parent(lambda: keeping.is_well, keeping.stop)
    keeping.run()


main()
