"""The engine computes on the cores that are free."""

import sys

import pytest

from scheduler_bench import Bench
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama import hardware, thread_count
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.thread_count import ThreadCount
from tokenweir.engine.scheduling.sampling import Sampling


class Machine:
    """Its kernel shares the CPUs out evenly among the threads that want one."""

    def __init__(self, cpus, cores=None):
        self.cpus, self.now, self.to_be_had = cpus, 0.0, 0.0
        self.threads = ThreadCount(cores or cpus, lambda: self.to_be_had, lambda: self.now)

    def run(self, seconds, ours, others):
        self.now += seconds
        self.to_be_had += seconds * (self.cpus - others * min(1, self.cpus / (ours + others)))

    def steps(self, count, others):
        chosen = []
        for _ in range(count):
            chosen.append(self.threads.for_next_step())
            self.run(0.03, chosen[-1], others)
            self.threads.note_step()
        return chosen


@pytest.mark.parametrize(
    ("cpus", "cores", "others", "expected"),
    [(2, 2, 1, 1), (2, 2, 5, 1), (8, 8, 1, 7), (8, 8, 3, 5), (16, 8, 6, 8), (2, 2, 0.2, 2)],
)
def test_threads_follow_the_free_cores_down_and_up(cpus, cores, others, expected):
    machine = Machine(cpus, cores)
    assert set(machine.steps(10, 0)) == {cores}
    assert set(machine.steps(20, others)[6:]) == {expected}
    assert set(machine.steps(10, 0)[4:]) == {cores}


def test_what_ran_between_two_requests_does_not_slow_the_second():
    machine = Machine(4)
    machine.steps(10, 3)
    machine.run(0.5, 0, 4)
    assert set(machine.steps(5, 0)) == {4}


def test_a_system_that_does_not_tell_gets_all_threads():
    machine = Machine(4)
    machine.threads = ThreadCount(4, lambda: None, lambda: machine.now)
    assert set(machine.steps(10, 3)) == {4}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_only_the_cpus_that_we_may_use_count(monkeypatch):
    rows = "cpu  9 9 9 900 90 9\ncpu0 1 1 1 100 10 1\ncpu1 1 1 1 300 30 1\ncpu10 1 1 1 500 50 1"
    monkeypatch.setattr(hardware, "_read", lambda path: rows)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda pid: {1, 10})
    assert hardware.idle_seconds() == 8.8


def test_a_change_of_threads_changes_no_reply_and_a_seed_keeps_them_all(
    model, attention_gguf, monkeypatch
):
    monkeypatch.setattr(hardware, "cpu_cores", lambda: 2)
    turns = iter([1, 2] * 100)
    monkeypatch.setattr(thread_count.ThreadCount, "for_next_step", lambda self: next(turns))
    changing = Model(attention_gguf, EngineOptions("", kv_type="f32"))

    def run(on, sampling):
        bench, used = Bench(on), set()
        bench.submit([5, 6, 7], 12, sampling, ignore_eos=True)
        while bench.unfinished:
            bench.scheduler.turn()
            used.add(bench.context.threads)
        return bench.finish(), used

    assert run(changing, None) == (run(model, None)[0], {1, 2})
    assert run(changing, Sampling(seed=1))[1] == {2}
