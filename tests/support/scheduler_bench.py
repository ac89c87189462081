"""The engine's scheduler, driven step by step."""

from tokenweir.engine.llama.context import Context, Layout
from tokenweir.engine.scheduling.job import Job
from tokenweir.engine.scheduling.sampling import Sampling
from tokenweir.engine.scheduling.scheduler import Scheduler


class Bench:
    """A scheduler, with a record of what each step computed."""

    def __init__(self, model, can_cut=True, **layout):
        usual = {"context": 4096, "capacity": 4096, "slots": 8, "step_tokens": 128, "ids": 32}
        self.context = context = Context(model, Layout(**usual | layout))
        self.scheduler = Scheduler(context, can_cut, self._hear)
        self.replies, self.unfinished, self.steps = {}, set(), []
        start_step = context.start_step

        def recording(*arguments):
            self.steps.append(len(context._tokens))
            return start_step(*arguments)

        context.start_step = recording

    def _hear(self, reports):
        for job, progress in reports:
            self.replies[job] += progress.tokens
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
