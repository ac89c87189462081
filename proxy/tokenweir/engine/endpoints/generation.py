"""One request's generation: a job for each choice of each prompt, and what comes of them."""

import asyncio
import dataclasses
import functools
import itertools
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tokenweir.engine.chat import Turn
from tokenweir.engine.chat.reply_check import ReplyCheck
from tokenweir.engine.clients import Client
from tokenweir.engine.endpoints.choice import Choice, Part, echo_scores
from tokenweir.engine.endpoints.detokenizer import TextStream
from tokenweir.engine.endpoints.line_limits import LineLimits
from tokenweir.engine.endpoints.prediction import count_accepted
from tokenweir.engine.endpoints.prompts import Prompt
from tokenweir.engine.endpoints.request import Request
from tokenweir.engine.grammar.json_schemas import JsonSchema
from tokenweir.engine.grammar.matcher import Guide
from tokenweir.engine.llama.adapters import Adapter
from tokenweir.engine.llama.context import Layout
from tokenweir.engine.llama.vocabulary import Vocabulary
from tokenweir.engine.scheduling.job import Job, Progress
from tokenweir.engine.scheduling.sampling import Sampling
from tokenweir.util.errors import Failure


@dataclass(frozen=True)
class Order:
    """A request that has been checked and can no longer be refused."""

    request: Request
    prompts: list[Prompt]
    sampling: Sampling
    guide: Guide | None
    #: On chat.
    turn: Turn | None
    prediction: "array[int] | None" = None
    #: Whether it is answered in llama.cpp's own shape.
    is_native: bool = False
    adapter: Adapter | None = None
    #: What a finished answer must fit.
    schema: JsonSchema | None = None


class Generation:
    def __init__(
        self,
        order: Order,
        client: Client,
        vocabulary: Vocabulary,
        layout: Layout,
        submit: Callable[[Job], None],
    ) -> None:
        self._client = client
        self._order = order
        self._vocabulary = vocabulary
        self._context = layout.context
        self._submit = submit
        request = order.request
        self._n = request.n or 1
        self._stops = request.stops
        self._stop_tokens = frozenset(request.stop_token_ids or ())
        # A stop string or token must not leave an answer that breaks its constraint.
        self._is_judged = bool(order.guide and (self._stops or self._stop_tokens))
        salt = (request.cache_salt, order.adapter) if order.adapter else request.cache_salt
        self._salt = object() if request.cache_prompt is False else salt
        self._inbox: asyncio.Queue[tuple[int, Progress]] = asyncio.Queue()
        self._under_way: dict[int, tuple[Choice, Job]] = {}
        self._checks: dict[int, ReplyCheck] = {}
        self._unheard: set[int] = set()
        self._prompt_tokens = sum(len(prompt.tokens) for prompt in order.prompts)
        self._completion_tokens = self._cached_tokens = 0
        #: The first choice's tokens, if there is a prediction to compare them with.
        self._first_reply: list[int] = []
        self._prediction_usage: dict[str, Any] = {}
        self._unstarted: Iterator[int] = iter(range(len(order.prompts) * self._n))
        # The others join the queue as these end, so that a huge request shuts no one out.
        self._start(layout.slots)

    @property
    def is_finished(self) -> bool:
        return not self._under_way

    @property
    def has_more_ready(self) -> bool:
        return not self._inbox.empty()

    @property
    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            **self._prediction_usage,
        }

    async def next_part(self) -> Part:
        index, progress = await self._inbox.get()
        while index not in self._under_way:  # It ran on past a stop string.
            index, progress = await self._inbox.get()
        if progress.error:
            raise Failure(progress.error, 422, code=progress.error_code)
        choice, job = self._under_way[index]
        counted = choice.generated
        if self._is_judged and job.guide and job.guide.is_slow:
            part = await self._client.run(choice.take, job, progress)
        else:
            part = choice.take(job, progress)
        self._completion_tokens += choice.generated - counted
        if check := self._checks.get(index):
            check.note(part.deltas)
            if part.finish_reason:
                job.abandoned = True
                del self._checks[index]
            if part.finish_reason in ("stop", "tool_calls"):
                await self._client.run(check.check)
        if job.prediction is not None and not index:
            self._first_reply += progress.tokens
            if part.finish_reason:
                self._judge_prediction(job.prediction)
        if index in self._unheard:
            self._unheard.remove(index)
            part = self._open(part, job)
            if self._order.request.echo or not job.max_tokens:
                await asyncio.sleep(0)  # Thousands of these can be ready at once.
        if part.finish_reason:
            job.abandoned = True
            del self._under_way[index]
            self._start(1)
        return part

    def _judge_prediction(self, predicted: "array[int]") -> None:
        accepted = count_accepted(predicted, self._first_reply)
        self._prediction_usage["completion_tokens_details"] = {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": len(predicted) - accepted,
        }

    def abandon(self) -> None:
        for _, job in self._under_way.values():
            job.abandoned = True

    def _open(self, part: Part, job: Job) -> Part:
        """What comes with a choice's first part."""
        number, among_n = divmod(part.choice, self._n)
        if not among_n:
            self._cached_tokens += job.cached_tokens or 0
        if not self._order.request.echo:
            return part
        text = self._text_of(self._order.prompts[number])
        deltas = [{"content": text}, *part.deltas]
        scored = echo_scores(self._vocabulary, job, text) if job.scores_prompt else []
        return part._replace(deltas=deltas, scored=[*scored, *part.scored])

    def _text_of(self, prompt: Prompt) -> str:
        if prompt.text is not None:
            return prompt.text
        tokens = prompt.tokens[prompt.tokens[0] == self._vocabulary.bos :]
        return b"".join(map(self._vocabulary.spelling, tokens)).decode(errors="replace")

    def _start(self, count: int) -> None:
        order, request = self._order, self._order.request
        for index in itertools.islice(self._unstarted, count):
            prompt = order.prompts[index // self._n]
            job = self._job(index, prompt)
            judge = _judge(order.guide) if order.guide and self._is_judged else None
            offset = 0 if job.alternatives is None else len(self._text_of(prompt))
            text = TextStream(self._stops, judge, bool(request.include_stop_str_in_output))
            indent, seconds = request.n_indent or 0, (request.t_max_predict_ms or 0) / 1000
            lines = LineLimits(indent, seconds) if indent or seconds > 0 else None
            choice = Choice(
                index, self._vocabulary, text, order.turn, offset, self._stop_tokens, lines
            )
            self._under_way[index] = choice, job
            if check := ReplyCheck.of(order.schema, order.turn.plan if order.turn else None):
                self._checks[index] = check
            self._unheard.add(index)
            # Editors ask /infill for no tokens, to have the prompt in the cache when they type.
            if job.max_tokens or job.scores_prompt or order.is_native:
                self._submit(job)
            else:
                job.report(Progress((), finish_reason="length"))

    def _job(self, index: int, prompt: Prompt) -> Job:
        order, request, sampling = self._order, self._order.request, self._order.sampling
        room = self._context - len(prompt.tokens)
        limit = room if request.limit is None else min(request.limit, room)
        if sampling.seed != -1:
            sampling = dataclasses.replace(sampling, seed=sampling.seed % 2**64 + index % self._n)
        return Job(
            prompt.tokens,
            sampling,
            limit,
            functools.partial(self._hear, index),
            min_tokens=request.min_tokens or 0,
            ignore_eos=bool(request.ignore_eos),
            guide=order.guide,
            alternatives=request.alternatives,
            scores_prompt=bool(request.echo) and request.alternatives is not None,
            images=prompt.images,
            adapter=order.adapter,
            salt=self._salt,
            client=self._client.name,
            prediction=order.prediction,
        )

    def _hear(self, index: int, progress: Progress) -> None:
        self._inbox.put_nowait((index, progress))


def _judge(guide: Guide) -> Callable[[str], bool]:
    """Most replies meet no stop string, and need no second copy of their grammar."""
    copy = functools.cache(guide.copy)
    return lambda text: copy().could_end_after(text)
