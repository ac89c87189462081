"""The engine's own verdict on whether its computing thread is stuck."""

import threading
import time

import pytest

from tokenweir.engine.scheduling.watchdog import Watchdog


class Worker(threading.Thread):
    """A computing thread that never ends its step."""

    def __init__(self, spins, on_gpu=False, has_work=True, tokens=1):
        super().__init__()
        self.spins, self.on_gpu, self.has_work, self.tokens = spins, on_gpu, has_work, tokens
        self.begun, self.released, self.turns = threading.Event(), threading.Event(), 0

    def run(self):
        self.watchdog = Watchdog(lambda: self.has_work, self.on_gpu)
        self.watchdog.note_step(self.tokens)
        self.begun.set()
        while not self.released.wait(0.0001 if self.spins else None):
            self.turns += 1

    def ticks_until_stuck(self):
        self.start()
        self.begun.wait()
        time.sleep(0.1)
        try:
            for ticks in range(500):
                turns = self.turns
                while self.spins and self.turns < turns + 2:
                    time.sleep(0.0001)
                self.watchdog.tick()
                if self.watchdog.is_stuck:
                    return ticks
        finally:
            self.released.set()


@pytest.mark.parametrize(
    ("worker", "ticks"),
    [
        ({"spins": False}, 8),
        ({"spins": False, "on_gpu": True}, 60),
        ({"spins": False, "has_work": False}, None),
        ({"spins": True}, 121),
        ({"spins": True, "tokens": 256}, 376),
    ],
)
def test_a_thread_is_stuck_soon_if_it_sleeps_on_its_work_and_late_if_it_computes(worker, ticks):
    assert Worker(**worker).ticks_until_stuck() == ticks
