"""The scheduler's own cost a token: all that its thread does outside the model's step."""

import argparse
import dataclasses
import random
import statistics
import tempfile
import time
from pathlib import Path

from llama_cpp import llama_cpp

from random_model import write_random_model
from tokenweir.config.engine import EngineOptions
from tokenweir.engine.llama.context import Context
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.sizing import measure_memory, plan
from tokenweir.engine.scheduling.job import Job
from tokenweir.engine.scheduling.sampling import Sampling
from tokenweir.engine.scheduling.scheduler import Scheduler
from tokenweir.engine.scheduling.speculation import Speculation

SAMPLINGS = {
    "default": Sampling(),
    "greedy": Sampling(temperature=0),
    "penalty": Sampling(presence_penalty=1),
}
TOKENS = 128


class Stopwatch:
    """Adds up the time in llama.cpp's step."""

    def __init__(self, module):
        self.seconds = 0
        for name in ("llama_decode", "llama_synchronize"):
            setattr(module, name, self._timing(getattr(module, name)))

    def _timing(self, function):
        def timed(*arguments):
            began = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                self.seconds += time.perf_counter() - began

        return timed


def one_round(scheduler, stopwatch, sampling, sequences, reports):
    """Microseconds a token, in the scheduler and in the model."""
    reports.clear()
    for _ in range(sequences):
        prompt = random.choices(range(259, 512), k=32)
        scheduler.submit(Job(prompt, sampling, TOKENS, print, ignore_eos=True))
    stopwatch.seconds, began = 0, time.perf_counter()
    while len(reports) < sequences * TOKENS:
        scheduler.turn()
    own = time.perf_counter() - began - stopwatch.seconds
    return own * 1e6 / len(reports), stopwatch.seconds * 1e6 / len(reports)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a GGUF; by default a tiny random one")
    parser.add_argument("--sequences", type=int, nargs="+", default=[32])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    options = EngineOptions("", slots=max(arguments.sequences))
    with tempfile.TemporaryDirectory() as folder:
        model = Model(
            arguments.model or write_random_model("tiny", Path(folder, "a.gguf")), options
        )
    usual = plan(options, 8192, measure_memory(model), model.free_memory, bool(model.gpus))
    stopwatch, reports = Stopwatch(llama_cpp), []
    print(f"{model.device}\n| logits | sequences | sampling | scheduler, µs a token | model |")
    for logits, shortlists in (("shortlisted", True), ("whole", False)):
        context = Context(model, dataclasses.replace(usual, shortlists=shortlists))
        scheduler = Scheduler(context, True, reports.extend, Speculation(context, True))
        for sequences in arguments.sequences:
            for name, sampling in SAMPLINGS.items():
                rounds = [
                    one_round(scheduler, stopwatch, sampling, sequences, reports)
                    for _ in range(arguments.rounds)
                ]
                own, step = map(statistics.median, zip(*rounds, strict=True))
                print(f"| {logits} | {sequences} | {name} | {own:.1f} | {step:.0f} |", flush=True)
        context.close()


if __name__ == "__main__":
    main()
