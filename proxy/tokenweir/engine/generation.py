"""One request's generation: its prompt, its limits, and its text as the tokens come."""

import dataclasses
from typing import Any

from tokenweir.engine.model import Model
from tokenweir.engine.request import Request
from tokenweir.engine.sampling import Sampling
from tokenweir.engine.scheduler import Job
from tokenweir.engine.text import TextStream
from tokenweir.errors import Reject


class Generation:
    def __init__(self, model: Model, request: Request, prompt: str, defaults: Sampling) -> None:
        self._vocabulary = model.vocabulary
        self._min_tokens = request.min_tokens or 0
        self._text = TextStream(request.stops)
        tokens = _tokenize(model, request, prompt)
        room = model.context_length - len(tokens)
        limit = room if request.limit is None else min(request.limit, room)
        least = limit if request.ignore_eos else self._min_tokens
        self.job = Job(tokens, _sampling(request, defaults), limit, least)
        self.generated = 0
        self.finish_reason: str | None = None if limit else "length"

    async def next_text(self) -> str:
        """The text that the next token adds, which may be none."""
        token = await self.job.tokens.get()
        self.generated += 1
        if token in self._vocabulary.end_tokens:
            self.finish_reason = "stop"
            return self._text.finish()
        may_stop = self.generated > self._min_tokens
        text = self._text.push(self._vocabulary.piece(token), may_stop)
        if self._text.stopped:
            self.finish_reason = "stop"
            self.job.abandoned = True
        elif self.generated >= self.job.max_tokens:
            self.finish_reason = "length"
            text += self._text.finish()
        return text

    @property
    def usage(self) -> dict[str, Any]:
        prompt = len(self.job.prompt)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self.generated,
            "total_tokens": prompt + self.generated,
        }


def _tokenize(model: Model, request: Request, prompt: str) -> list[int]:
    """The prompt's tokens, if they leave room for the least that the request demands."""
    param = "messages" if request.messages else "prompt"
    demanded = max(1, request.min_tokens or 0, (request.ignore_eos and request.limit) or 0)
    context = model.context_length
    if request.limit is not None and (request.min_tokens or 0) > request.limit:
        raise Reject("min_tokens must not be above max_tokens", param="min_tokens")
    if len(prompt) > context * model.vocabulary.longest_token:
        problem = f"the prompt has {len(prompt)} characters"
    else:
        tokens = model.vocabulary.tokenize(prompt)
        if not tokens:
            raise Reject(f"{param} must not be empty", param=param)
        if len(tokens) + demanded <= context:
            return tokens
        problem = f"the prompt has {len(tokens)} and the reply needs at least {demanded}"
    message = f"This model's maximum context length is {context} tokens, but {problem}."
    raise Reject(message, param=param, code="context_length_exceeded")


def _sampling(request: Request, defaults: Sampling) -> Sampling:
    given = {field.name: getattr(request, field.name) for field in dataclasses.fields(Sampling)}
    given["repetition_penalty"] = request.repetition_penalty or request.repeat_penalty
    return dataclasses.replace(defaults, **{k: v for k, v in given.items() if v is not None})
