"""The engine's scheduler, driven step by step."""

import numpy as np

from tokenweir.engine.drafting.draft_model import DraftModel
from tokenweir.engine.drafting.step_costs import Estimate
from tokenweir.engine.llama.context import Context, Layout
from tokenweir.engine.scheduling.job import Job
from tokenweir.engine.scheduling.sampling import Sampling
from tokenweir.engine.scheduling.scheduler import Scheduler
from tokenweir.engine.scheduling.speculation import Speculation


class FixedCosts:
    """Stands in for measured step costs, so that no test depends on the machine's speed."""

    def __init__(self, seconds, change=0):
        self._change = change
        self._seconds = np.array([seconds(max(size, 1)) for size in range(257)], float)

    def estimate(self, threads, depth):
        return Estimate(self._seconds, np.zeros(257, bool), self._change)

    def note(self, *measured):
        pass


class Bench:
    """A scheduler, with a record of what each step computed."""

    def __init__(
        self,
        model,
        can_cut=True,
        drafts=False,
        draft_model=None,
        costs=None,
        projector=None,
        **layout,
    ):
        usual = {"context": 4096, "capacity": 4096, "slots": 8, "step_tokens": 128, "ids": 32}
        self.context = context = Context(model, Layout(**usual | layout))
        costs = costs or FixedCosts(lambda size: 1 + size / 32)
        drafter = draft_model and DraftModel(context, draft_model)
        self.speculation = Speculation(context, can_cut, drafts, drafter, costs)
        self.scheduler = Scheduler(context, can_cut, self._hear, self.speculation, projector)
        self.scores = []
        self.replies, self.unfinished, self.steps = {}, set(), []
        start_step = context.start_step

        def recording(*arguments):
            self.steps.append(len(context._ids))
            return start_step(*arguments)

        context.start_step = recording

    def _hear(self, reports):
        for job, progress in reports:
            self.replies[job] += progress.tokens
            self.scores += filter(None, [progress.score])
            if progress.finish_reason:
                self.unfinished.remove(job)

    def submit(self, prompt, max_tokens, sampling=None, **more):
        job = Job(prompt, sampling or Sampling(temperature=0), max_tokens, None, **more)
        self.replies[job] = []
        self.unfinished.add(job)
        self.scheduler.submit(job)
        return job

    def finish(self):
        while self.unfinished:
            self.scheduler.turn()
        return list(self.replies.values())
