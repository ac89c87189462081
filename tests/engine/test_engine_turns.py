"""No client shuts another out: of slots, the cache, a step, the threads or memory."""

import asyncio
import itertools
import random
import threading

import aiohttp
import pytest

from chat_kit import vocabulary
from odd_models import ARCHITECTURES, words, write_odd_model
from scheduler_bench import Bench
from tokenweir.config.engine import CLIENT_HEADER, EngineOptions
from tokenweir.engine import clients
from tokenweir.engine.endpoints import generate
from tokenweir.engine.endpoints.embed import Embedder
from tokenweir.engine.endpoints.generate import Generator
from tokenweir.engine.endpoints.prompts import PromptReader
from tokenweir.engine.grammar import matcher
from tokenweir.engine.grammar.matcher import Grammars, Guide
from tokenweir.engine.llama import vocabulary as vocabulary_module
from tokenweir.engine.llama.model import Model
from tokenweir.engine.llama.sizing import measure_memory
from tokenweir.engine.scheduling import sequence, watchdog
from tokenweir.engine.scheduling.fairness import Rests
from tokenweir.engine.scheduling.sampling import Sampling
from tokenweir.engine.server import Api
from tokenweir.util.errors import Reject


def turns_until_reply(bench, job):
    for turns in range(1, 300):
        bench.scheduler.turn()
        if bench.replies[job]:
            return turns
    raise AssertionError("shut out")


def crowd(bench, count, prompt_size, max_tokens, turns):
    for n in range(count):
        bench.submit(words(prompt_size, n), max_tokens, ignore_eos=True, client="a")
    for _ in range(turns):
        bench.scheduler.turn()


def test_a_lone_client_has_every_slot_and_a_newcomer_gets_half(model):
    bench = Bench(model)
    crowd(bench, 20, 5, 500, turns=3)
    assert sum(map(bool, bench.replies.values())) == 8
    newcomers = [bench.submit(words(5, 50 + n), 500, client="b") for n in range(20)]
    bench.scheduler.turn()
    assert sum(bool(bench.replies[job]) for job in newcomers) == 4


@pytest.mark.parametrize(
    ("layout", "count", "prompt_size", "max_tokens", "turns"),
    [
        pytest.param({"slots": 1}, 3, 5, 2000, 40, id="one slot"),
        pytest.param({"capacity": 1024, "context": 1024}, 8, 200, 800, 20, id="full cache"),
        pytest.param({"capacity": 1024, "context": 1024}, 1, 900, 120, 20, id="one big prompt"),
        pytest.param({"capacity": 8192, "slots": 16}, 12, 90, 1, 1, id="many prompts"),
        pytest.param({"capacity": 8192}, 4, 1500, 1, 1, id="long prompts"),
    ],
)
def test_a_newcomer_starts_at_once(model, layout, count, prompt_size, max_tokens, turns):
    bench = Bench(model, **layout)
    crowd(bench, count, prompt_size, max_tokens, turns)
    assert turns_until_reply(bench, bench.submit(words(150, 99), 5, client="b")) <= 3


def test_more_clients_than_slots_go_round(model):
    bench = Bench(model, slots=2)
    for n in range(6):
        bench.submit(words(5, n), 1000, ignore_eos=True, client=str(n))
    for _ in range(200):
        bench.scheduler.turn()
    assert min(map(len, bench.replies.values())) >= 60


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *itertools.product(ARCHITECTURES, [{"slots": 2, "ids": 4}, {"capacity": 256}]),
        ("attention", {"slots": 2, "ids": 8, "shortlists": True}),
    ],
)
def test_taking_turns_changes_no_answer(tmp_path, monkeypatch, kind, layout):
    path = write_odd_model(kind, tmp_path / "model.gguf")
    model = Model(path, EngineOptions("", kv_type="f32", threads=1))
    can_cut = measure_memory(model).can_cut

    def replies(client_count, **layout):
        bench, chance = Bench(model, can_cut, context=256, **layout), random.Random(0)
        for n in range(24):
            sampling = Sampling(temperature=1, seed=n, presence_penalty=n % 2)
            prompt = words(40, n % 3) + words(chance.randrange(1, 100), n)
            bench.submit(prompt, 30, sampling, ignore_eos=True, client=str(n % client_count))
            bench.scheduler.turn()
        return bench.finish()

    monkeypatch.setattr(sequence, "_TURN_STEPS", 3)
    pairs = list(zip(replies(5, **layout), replies(1), strict=True))
    # Rounding can tip a near-tie.
    assert sum(crowded == alone for crowded, alone in pairs) >= 22
    assert all(len(crowded) == 30 for crowded, _ in pairs)


def test_abandoned_jobs_do_not_pile_up_behind_a_long_one(model):
    bench = Bench(model, slots=1)
    crowd(bench, 50, 5, 1000, turns=1)
    for job in list(bench.replies)[1:]:
        job.abandoned = True
    crowd(bench, 0, 0, 0, turns=40)
    assert not bench.scheduler._waiting


@pytest.mark.parametrize("alternatives", [None, 0])
def test_a_grammar_gives_the_same_answer_on_its_own_thread(model, monkeypatch, alternatives):
    def replies(slow_seconds):
        monkeypatch.setattr(matcher, "_SLOW_SECONDS", slow_seconds)
        grammar = 'start: (/[a-z]{3}/ " and so " /[0-9]/)~2 ("." | " or " /[ab]+/)'
        bench, compiled = Bench(model, slots=2), Grammars(model.vocabulary).compile(grammar, "")
        for n in range(6):
            fields = {"guide": compiled, "alternatives": alternatives, "client": str(n % 3)}
            bench.submit(words(5, n), 40, Sampling(seed=n), **fields)
        return bench.finish()

    monkeypatch.setattr(sequence, "_TURN_STEPS", 2)
    assert replies(-1) == replies(1000)


def test_a_slow_grammar_holds_up_only_its_own_request(model, monkeypatch):
    released, advance = threading.Event(), Guide.advance
    monkeypatch.setattr(matcher, "_SLOW_SECONDS", -1)
    monkeypatch.setattr(
        Guide,
        "advance",
        lambda self, token, room: (token and released.wait(20), advance(self, token, room))[1],
    )
    bench = Bench(model)
    compiled = Grammars(model.vocabulary).compile("start: /[ab]{5}/", "grammar")
    slow, other = bench.submit([300], 9, guide=compiled), bench.submit([301], 50, ignore_eos=True)
    while other in bench.unfinished:
        bench.scheduler.turn()
    assert bench.replies[slow] == []
    released.set()
    assert [len(reply) for reply in bench.finish()] == [5, 50]


def test_a_client_that_takes_the_hosts_time_sits_out_as_long(model):
    bench, rests = Bench(model), Rests()
    both = [sequence.Sequence(bench.submit([1], 1, client=c), bench.context) for c in "ab"]
    awake = []
    for _ in range(100):
        awake += (names := [each.client for each in rests.awake(both)])
        rests.note_step(1, {name: {"a": 10, "b": 0.5}[name] for name in names})
    assert (awake.count("a"), awake.count("b")) == (10, 100)


async def test_slow_preparation_blocks_no_other_client_and_stops_on_a_hang_up():
    everyone, begun, ended = clients.Clients(), [], []

    def endless():
        try:
            begun.append(1)
            while True:
                pass
        finally:
            ended.append(1)

    with everyone.admit("a", 1) as a, everyone.admit("b", 1) as b:
        slow = [asyncio.create_task(a.run(endless)) for _ in range(40)]
        async with asyncio.timeout(20):
            while len(begun) < 4:
                await asyncio.sleep(0.01)
            assert await b.run(sum, [1, 2]) == 3
            for task in slow:
                task.cancel()
            assert await a.run(sum, [3, 4]) == 7
            while len(ended) < 4:
                await asyncio.sleep(0.01)
    assert len(begun) == 4


@pytest.fixture
def local_engine(attention_gguf, stack, tmp_path_factory):
    """An engine in this process, whose computing thread starts when the test says so."""

    async def start(**options):
        model = Model(attention_gguf, EngineOptions("", threads=1, **options))
        service = (Embedder if model.embeds else Generator)(model, asyncio.get_running_loop())
        path = str(tmp_path_factory.mktemp("s") / "s")
        stack.callback(threading.stack_size, 0)
        stack.callback((await Api(service).listen(path)).close)
        connector = aiohttp.UnixConnector(path, limit=0)
        session = aiohttp.ClientSession("http://engine", connector=connector)
        await stack.enter_async_context(session)

        async def post(client, path="/v1/completions", **body):
            async with session.post(path, json=body, headers={CLIENT_HEADER: client}) as response:
                return response.status, await response.json()

        post.session, post.service = session, service
        post.compute = threading.Thread(target=service.run, daemon=True).start
        return post

    return start


async def test_health_says_when_work_is_not_being_done(local_engine, monkeypatch):
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.005)
    monkeypatch.setattr(watchdog, "_STEP_TICKS", 3)
    post = await local_engine()

    async def health():
        await asyncio.sleep(0.2)
        async with post.session.get("/health") as response:
            return response.status

    assert await health() == 200
    request = asyncio.create_task(post("a", prompt="a", max_tokens=1))
    await health()
    assert await health() == 503
    post.compute()
    await request
    assert await health() == 200


async def test_waiting_requests_hold_bounded_memory_and_leave_room_for_others(
    local_engine, monkeypatch
):
    monkeypatch.setattr(clients, "_MOST_BYTES", 2**20)
    post = await local_engine()
    flood = [asyncio.create_task(post("a", prompt="a", max_tokens=1)) for _ in range(20)]
    refused = asyncio.as_completed(flood)
    assert {(await next(refused))[0] for _ in range(13)} == {429}
    post.compute()
    assert (await post("b", prompt="a", max_tokens=1))[0] == 200
    assert [status for status, _ in await asyncio.gather(*flood)].count(200) == 7
    assert (await post("a", prompt="a", max_tokens=1))[0] == 200


async def test_a_whole_reply_is_bounded(local_engine, monkeypatch):
    monkeypatch.setattr(generate, "_MOST_ENTRIES", 5000)
    post = await local_engine()
    post.compute()
    fields = {"echo": True, "logprobs": 20, "max_tokens": 0}
    status, reply = await post("a", prompt=words(200, 0), **fields)
    assert (status, len(reply["choices"][0]["logprobs"]["tokens"])) == (200, 200)
    status, reply = await post("a", prompt=words(300, 0), **fields)
    assert (status, reply["error"]["code"]) == (400, "reply_too_large")


async def test_embeddings_go_by_client_however_many_requests_one_has(local_engine):
    post = await local_engine(pooling="last", context=512)

    def embed(client, inputs):
        return asyncio.create_task(post(client, "/v1/embeddings", input=inputs, cache_salt=client))

    flood = [embed("a", [words(250, n)]) for n in range(40)]
    await asyncio.sleep(0.2)
    other = embed("b", [words(10, 0)] * 20)
    while post.service._arrivals.qsize() < 41:
        await asyncio.sleep(0.01)
    steps, add = [], post.service._context.add
    post.service._context.add = lambda *given, outputs: (
        steps.append(outputs),
        add(*given, outputs),
    )
    post.compute()
    assert {status for status, _ in await asyncio.gather(other, *flood)} == {200}
    assert steps[:22].count(10) == 20


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "qwen2", "gpt-neox"])
def test_a_text_has_the_same_tokens_in_sections(name, monkeypatch):
    known, chance = vocabulary(name), random.Random(0)
    parts = [*known.specials, " ", "  ", "\n", "a", "word", "<", ">", "é"] + [" ", "\n", "a"] * 9
    texts = ["".join(chance.choices(parts, k=30)) for _ in range(300)]
    whole = list(map(known.tokenize, texts))
    monkeypatch.setattr(vocabulary_module, "_SECTION", 1)
    assert sum(len(list(known._sections(text))) for text in texts) > 1.5 * len(texts)
    assert list(map(known.tokenize, texts)) == whole


def test_a_far_too_long_text_is_refused_before_most_of_it_is_read():
    known, read = vocabulary("qwen2"), []
    reader = PromptReader(known, 8192, lambda text: (read.append(text), known.tokenize(text))[1])
    with pytest.raises(Reject, match=r"messages has about \d{6} tokens"):
        reader.read("<|im_start|>a<|im_end|>" * 40_000, "messages")
    assert sum(map(len, read)) < 150_000
