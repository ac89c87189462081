"""The chat and completions endpoints, for a model that generates text."""

import asyncio
import contextlib
import dataclasses
import functools
import json
from array import array
from collections.abc import Callable
from typing import Any

from aiohttp import web

from tokenweir.apis.chat import DONE
from tokenweir.engine.chat import Chat, Turn
from tokenweir.engine.clients import Client
from tokenweir.engine.drafting.draft_model import CELLS_A_SLOT, DraftModel
from tokenweir.engine.drafting.loading import model_to_draft_with
from tokenweir.engine.endpoints.choice import Part
from tokenweir.engine.endpoints.generation import Generation, Order
from tokenweir.engine.endpoints.infill import Infill
from tokenweir.engine.endpoints.native_replies import NativeShape
from tokenweir.engine.endpoints.prompts import MOST_PROMPTS, Prompt, PromptReader
from tokenweir.engine.endpoints.replies import Json, Shape, json_response
from tokenweir.engine.endpoints.request import Request, StreamOptions, read_request
from tokenweir.engine.endpoints.sampler_order import sampler_order
from tokenweir.engine.endpoints.tokenize import Tokenizer
from tokenweir.engine.foreign_fields import unsupported
from tokenweir.engine.grammar.constraints import compiled, constraint_in
from tokenweir.engine.grammar.matcher import Grammars, refuse_if_too_intricate
from tokenweir.engine.images.vision import Vision
from tokenweir.engine.llama.adapters import Adapter
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.sizing import context_for_generating, measure_memory
from tokenweir.engine.llama.vocabulary import DEFUSED, well_formed
from tokenweir.engine.scheduling.penalties import make_dry
from tokenweir.engine.scheduling.sampling import BANNED, Sampling, recommended_sampling
from tokenweir.engine.scheduling.sampling_settings import Dry
from tokenweir.engine.scheduling.scheduler import Reports, Scheduler
from tokenweir.engine.scheduling.speculation import Speculation
from tokenweir.engine.weights.download import gguf_for
from tokenweir.net.event import Event
from tokenweir.util.errors import Failure, Reject, StartupError

# A whole reply is held until it is complete. This counts its tokens and their logprobs.
_MOST_ENTRIES = 2_000_000
# Writing out more than this would hold up the other replies, so a thread does it.
_FEW_ENTRIES = 2000
_MOST_UNSENT = 128
# llama-server's defaults.
_DRY_BASE, _DRY_ALLOWED_LENGTH, _DRY_WINDOW, _DRY_BREAKERS = 1.75, 2, 64, ("\n", ":", '"', "*")


class Generator:
    ability = "generates text"

    def __init__(self, model: Model, loop: asyncio.AbstractEventLoop) -> None:
        """To be made on the thread that will call `run`."""
        self._model = model
        self._chat = _chat(model)
        self._grammars = Grammars(model.vocabulary)
        self._defaults = recommended_sampling(model)
        # Before the KV cache is sized by the memory that is left.
        to_draft_with = model_to_draft_with(model)
        memory = measure_memory(model, to_draft_with, CELLS_A_SLOT)
        self._adapters = {
            name: Adapter(name, gguf_for(each.model, with_projector=False), each.scale, model)
            for name, each in model.options.adapters.items()
        }
        self._vision = Vision(model)
        projector = self._vision.projector
        self.takes_images = projector is not None
        context = context_for_generating(model, memory, projector.least_step if projector else 0)
        drafter = DraftModel(context, to_draft_with) if to_draft_with else None
        speculation = Speculation(context, memory.can_cut, model.options.draft != "off", drafter)
        self.layout = layout = context.layout
        self._prompts = PromptReader(model.vocabulary, layout.context, model.vocabulary.tokenize)
        self._infill = Infill(model.vocabulary, self._prompts, layout.context)
        self._fingerprint = model.fingerprint()
        tokenizer = Tokenizer(model.vocabulary, self._prompts, self._chat_prompt)
        #: Each gives an order to answer, or the whole reply. Any thread may call them.
        self.endpoints: dict[str, Callable[[Json], Order | Json]] = {
            name: functools.partial(self.prepare, endpoint=name)
            for name in ("chat", "completions", "native", "infill")
        }
        self.endpoints |= {
            "tokenize": tokenizer.tokenize,
            "detokenize": tokenizer.detokenize,
            "apply-template": self._apply_template,
            "count": self._count,
        }
        # One wake-up a step. The event loop turns tokens into replies during the next one.
        self._scheduler = Scheduler(
            context,
            memory.can_cut,
            lambda reports: loop.call_soon_threadsafe(_deliver, reports),
            speculation,
            projector,
        )
        self.figures = self._scheduler.figures
        self.run = self._scheduler.run
        self.watchdog = self._scheduler.watchdog
        self.description = (
            f"context {layout.context}, cache {layout.capacity}, {layout.slots} slots, "
            f"{self._chat.format_name} tool calls"
        )
        if projector:
            self.description += f", images through {projector.name}"
        if self._adapters:
            self.description += f", adapters {', '.join(self._adapters)}"
        if drafter:
            name = "its own head" if drafter.is_head else model.options.draft
            self.description += f", drafts from {name}"

    def prepare(self, body: Json, endpoint: str) -> Order:
        """All that can refuse a request, and all that can take long."""
        request = read_request(body, endpoint, Request)
        request.check()
        grammar = guide = turn = None
        if constraint := constraint_in(body):
            constraint, guide = compiled(constraint, self._grammars)
            grammar = json.dumps({"grammars": [constraint.grammar]})
        if endpoint == "chat":
            messages = body.get("messages")
            if isinstance(messages, list) and len(messages) > self.layout.context:
                raise self._prompts.too_long("messages", f"there are {len(messages)} messages")
            refuse_if_too_intricate(body.get("tools"), "tools")
            turn = self._chat.prepare(body, constraint and constraint.grammar)
            if turn.grammar not in (None, grammar):
                param = constraint.param if constraint and not turn.plan.calls else "tools"
                is_spelt_out = bool(
                    constraint and constraint.is_spelt_out and not turn.plan.must_call
                )
                guide = self._grammars.compile(str(turn.grammar), param, is_spelt_out)
        given, param = (turn.prompt, "messages") if turn else (body.get("prompt"), "prompt")
        demanded = (request.ignore_eos and request.limit) or request.min_tokens
        reply = demanded or int(request.limit != 0)
        if endpoint == "infill":
            prompts = [self._infill.read(body, request.limit, reply)]
        elif turn and turn.marks.images:
            prompts = [self._with_images(turn, request.cache_salt)]
            self._prompts.check_fits(len(prompts[0].tokens), param, param, reply)
        elif request.suffix:
            prompts = self._infill.with_suffix(given, request.suffix, reply)
        else:
            prompts = self._prompts.read(given, param, reply)
        for token in request.stop_token_ids or ():
            self._prompts.token_id(token, "stop_token_ids")
        if len(prompts) * (request.n or 1) > MOST_PROMPTS:
            message = f"n times the number of prompts must be at most {MOST_PROMPTS}"
            raise Reject(message, param="n")
        vocabulary, context = self._model.vocabulary, self.layout.context
        predicted = request.prediction.tokens(vocabulary, context) if request.prediction else None
        sampling = self._sampling(request, sampler_order(body))
        is_native = endpoint in ("native", "infill")
        adapter = self._adapters.get(str(body.get("model", "")))
        schema = constraint.schema if constraint else None
        return Order(request, prompts, sampling, guide, turn, predicted, is_native, adapter, schema)

    def _with_images(self, turn: Turn, salt: str | None) -> Prompt:
        self._prompts.check_size(turn.prompt, "messages")
        tokens, spans = self._vision.tokenize(turn.marks, turn.prompt, salt)
        return Prompt(array("i", tokens), turn.prompt, images=spans)

    def _turn(self, body: Json) -> Turn:
        refuse_if_too_intricate(body.get("tools"), "tools")
        constraint = constraint_in(body)
        return self._chat.prepare(body, constraint and constraint.grammar)

    def _chat_prompt(self, body: Json) -> str:
        if (turn := self._turn(body)).marks.images:
            raise unsupported(turn.marks.images[0].param, "token ids for a picture, which has none")
        return turn.prompt

    def _count(self, body: Json) -> Json:
        turn = self._turn(body)
        if turn.marks.images and self._prompts.is_countable(turn.prompt):
            count = len(self._with_images(turn, ascii(body.get("cache_salt"))).tokens)
        else:
            count = self._prompts.count(turn.prompt)
        return {"object": "response.input_tokens", "input_tokens": count}

    def _apply_template(self, body: Json) -> Json:
        """As llama-server gives it: no BOS that tokenizing adds, and a marker for each image."""
        vocabulary = self._model.vocabulary
        turn = self._turn(body)
        self._vision.check(turn.marks)
        texts, _ = turn.marks.split(turn.prompt)
        prompt = well_formed("<__media__>".join(texts).replace(DEFUSED, ""))
        return {"prompt": prompt.removeprefix("".join(map(vocabulary.text_of, vocabulary.opening)))}

    def _dry(self, request: Request) -> Dry | None:
        base = _DRY_BASE if request.dry_base is None else request.dry_base
        window = _DRY_WINDOW if request.dry_penalty_last_n is None else request.dry_penalty_last_n
        if not request.dry_multiplier or base < 1 or not window:
            return None
        allowed, breakers = request.dry_allowed_length, request.dry_sequence_breakers
        return make_dry(
            self._model.vocabulary,
            request.dry_multiplier,
            base,
            _DRY_ALLOWED_LENGTH if allowed is None else allowed,
            window if 0 < window < self.layout.context else self.layout.context,
            _DRY_BREAKERS if breakers is None else tuple(breakers),
        )

    def _sampling(self, request: Request, order: tuple[str, ...]) -> Sampling:
        given = {
            each.name: getattr(request, each.name, None) for each in dataclasses.fields(Sampling)
        }
        given["order"], given["dry"] = order, self._dry(request)
        given["logit_bias"] = {
            self._prompts.token_id(token, "logit_bias"): BANNED if bias is False else bias
            for token, bias in dict(request.logit_bias or ()).items()
        }
        settings = {name: value for name, value in given.items() if value is not None}
        return dataclasses.replace(self._defaults, **settings)

    async def answer(
        self, http: web.BaseRequest, order: Order, client: Client
    ) -> web.StreamResponse:
        request, vocabulary = order.request, self._model.vocabulary
        adapter = order.adapter
        model_id = adapter.name if adapter else self._model.options.model_id
        shape: Shape | NativeShape
        if order.is_native:
            shape = NativeShape(vocabulary, model_id, order)
        else:
            shape = Shape(
                vocabulary,
                model_id,
                self._fingerprint + (adapter.fingerprint if adapter else ""),
                chat=order.turn is not None,
                streamed=bool(request.stream),
                logprobs=request.alternatives is not None,
            )
        generation = Generation(order, client, vocabulary, self.layout, self._scheduler.submit)
        try:
            if request.stream:
                options = None if order.is_native else request.stream_options
                return await _stream(http, generation, shape, options or StreamOptions(), client)
            whole = await _whole(generation, shape, request, client)
            return json_response(whole if order.is_native else whole | {"usage": generation.usage})
        finally:
            generation.abandon()


def _chat(model: Model) -> Chat:
    source = model.metadata("tokenizer.chat_template")
    for_tools = model.metadata("tokenizer.chat_template.tool_use")
    if override := model.options.chat_template:
        source, for_tools = override.read_text(encoding="utf-8-sig", errors="replace"), None
    chat = Chat(source, model.vocabulary, model.options.chat_template_kwargs, for_tools)
    if override and chat.problem:
        raise StartupError(f"{override}: {chat.problem}")
    return chat


def _deliver(reports: Reports) -> None:
    for job, progress in reports:
        job.report(progress)


def _entries(part: Part) -> int:
    return sum([1 + len(each.score.top) for each in part.scored if each.score])


async def _whole(
    generation: Generation, shape: Shape | NativeShape, request: Request, client: Client
) -> Any:
    parts, entries = [], 0
    while not generation.is_finished:
        parts.append(part := await generation.next_part())
        entries += 1 + (_entries(part) if part.scored else 0)
        if request.echo and part.deltas:
            entries += len(part.deltas[0]["content"]) // 64  # About an entry's memory.
        if entries > _MOST_ENTRIES:
            message = f"The reply has over {_MOST_ENTRIES} tokens and logprobs; stream it instead."
            raise Reject(message, param="stream", code="reply_too_large")
    return await client.run(shape.whole, parts) if entries > _FEW_ENTRIES else shape.whole(parts)


async def _stream(
    http: web.BaseRequest,
    generation: Generation,
    shape: Shape | NativeShape,
    options: StreamOptions,
    client: Client,
) -> web.StreamResponse:
    def frame(chunk: Json, with_usage: bool | None = options.continuous_usage_stats) -> bytes:
        if with_usage:
            chunk["usage"] = generation.usage
        return Event(json=chunk)._encode()

    response = web.StreamResponse(
        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    )
    ready: list[bytes] = []
    with contextlib.suppress(ConnectionError):
        await response.prepare(http)
        try:
            while not generation.is_finished:
                if ready and (len(ready) > _MOST_UNSENT or not generation.has_more_ready):
                    await response.write(b"".join(ready))
                    ready.clear()
                part = await generation.next_part()
                is_long = part.scored and _entries(part) > _FEW_ENTRIES
                chunks = await client.run(shape.chunks, part) if is_long else shape.chunks(part)
                ready += map(frame, chunks)
            if isinstance(shape, Shape):
                if options.include_usage:
                    ready.append(frame({**shape.envelope, "choices": []}, with_usage=True))
                ready.append(DONE)
        except Failure as failure:
            ready.append(frame(failure.json, with_usage=False))
        await response.write_eof(b"".join(ready))
    return response
