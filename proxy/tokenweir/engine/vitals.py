"""Whether the engine's process is well, as the thread that beats for the proxy sees it."""

import logging
import os
import socket
import time

from tokenweir.process import output

log = logging.getLogger("tokenweir")
# A load may rightly wait long: on the network, or for another process's conversion of the model.
_MOST_IDLE_LOOKS = 1200
_SOME_WORK = 0.05


class Vitals:
    def __init__(self, socket_path: str) -> None:
        self.is_serving = False
        self._socket_path = socket_path
        self._worked = 0.0
        self._idle_looks = 0

    def is_well(self) -> bool:
        return self._answers() if self.is_serving else self._is_loading()

    def _is_loading(self) -> bool:
        worked = time.process_time() - time.thread_time()
        self._idle_looks += 1
        if worked > self._worked + _SOME_WORK:
            self._worked, self._idle_looks = worked, 0
        return self._idle_looks < _MOST_IDLE_LOOKS

    def _answers(self) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(self._socket_path)
            connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            with connection.makefile("rb") as answer:
                status = answer.read().split()[1:2]
        if status == [b"503"]:
            # It has waited long enough to be sure, so the proxy need not wait again.
            log.error("The engine's computing thread is stuck")
            output.flush()
            os._exit(1)
        return status == [b"200"]
