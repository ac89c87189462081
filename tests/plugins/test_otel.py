"""The otel plugin, with a real OTLP/HTTP receiver."""

import asyncio
import os
import signal
import sys
from dataclasses import dataclass

import pytest
import yaml
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from harness import (
    CHAT,
    CUT,
    DONE,
    FINISH,
    REQUEST,
    ROLE,
    USAGE,
    USAGE_CHUNK,
    chunk,
    client_for,
    completion,
    eventually,
    frame,
    text,
)
from tokenweir.config.load import config_from
from tokenweir.server.server import running
from tokenweir.util.errors import StartupError

TRACE, PARENT = "ab" * 16, "cd" * 8
CONVENTIONS = {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


def value_of(any_value):
    value = getattr(any_value, any_value.WhichOneof("value"))
    return [value_of(each) for each in value.values] if hasattr(value, "values") else value


def attributes_of(message):
    return {each.key: value_of(each.value) for each in message.attributes}


@dataclass
class Received:
    span: Span
    resource: dict

    def __post_init__(self):
        self.attributes = attributes_of(self.span)
        self.failed = self.span.status.code == Status.STATUS_CODE_ERROR

    def __getitem__(self, name):
        return self.attributes.get(name)


class Collector:
    def __init__(self, server):
        self.server = server
        self.url = f"{server.url}/v1/traces"
        server.replies(b"", headers={"Content-Type": "application/x-protobuf"})

    @property
    def spans(self):
        return [
            Received(span, attributes_of(group.resource))
            for seen in self.server.requests
            for group in ExportTraceServiceRequest.FromString(seen.body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    async def trace(self):
        """The request's span, which ends last, then the call's if there is one."""
        await eventually(lambda: any(s.span.kind == Span.SPAN_KIND_SERVER for s in self.spans))
        spans = self.spans[::-1]
        assert {n for s in spans for n in s.attributes if n.startswith("gen_ai")} <= CONVENTIONS
        return spans


@pytest.fixture
async def collector(new_upstream, monkeypatch):
    collector = Collector(await new_upstream())
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.server.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    return collector


@pytest.fixture
def traced(collector, proxy):
    return lambda *others, options=None, **keys: proxy([*others, {"otel": options}], **keys)


def config_for(upstream, **options):
    keys = {"listen": {"port": 0}, "backends": {"up": {"url": upstream.url}}, "access_log": "off"}
    return yaml.safe_dump(keys | {"plugins": [{"otel": options}]}).encode()


async def test_a_whole_reply(traced, upstream, collector):
    usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 1}}
    upstream.replies(completion(usage=usage, model="m-0613"))
    client = await traced("defaults")
    result = await client.chat(temperature=1, top_p=0.5, max_tokens=9, seed=0, n=1)
    request, call = await collector.trace()
    assert (request.span.name, call.span.name) == ("POST chat", "chat m")
    assert call.span.kind == Span.SPAN_KIND_CLIENT
    assert call.span.parent_span_id == request.span.span_id
    assert request.span.start_time_unix_nano < call.span.start_time_unix_nano
    assert call.span.start_time_unix_nano < call.span.end_time_unix_nano
    assert call.span.end_time_unix_nano <= request.span.end_time_unix_nano
    assert request.resource["service.name"] == "tokenweir"
    assert request.attributes == {
        "http.request.method": "POST",
        "http.response.status_code": 200,
        "url.path": CHAT,
        "tokenweir.request.id": result.headers["X-Request-Id"],
        "tokenweir.model": "m",
        "tokenweir.backend": "up",
        "tokenweir.attempts": 1,
        "tokenweir.outcome": "ok",
    }
    assert call.attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "m",
        "gen_ai.request.temperature": 1.0,
        "gen_ai.request.top_p": 0.5,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.seed": 0,
        "gen_ai.response.id": "c1",
        "gen_ai.response.model": "m-0613",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 1,
        "gen_ai.usage.output_tokens": 2,
        "server.address": "127.0.0.1",
        "server.port": upstream.port,
        "tokenweir.backend": "up",
    }
    assert isinstance(call["gen_ai.request.temperature"], float)
    assert not (request.failed or call.failed)
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


async def test_a_stream_is_read_and_left_as_it_was(traced, upstream, collector):
    script = [b": hi\n\n", ROLE, text("a"), chunk({}, "length", 1), FINISH, USAGE_CHUNK, DONE]
    upstream.streams(*script)
    assert (await (await traced()).stream(n=2)).body == b"".join(script)
    request, call = await collector.trace()
    assert call["gen_ai.request.stream"] is True
    assert call["gen_ai.request.choice.count"] == 2
    assert call["gen_ai.response.finish_reasons"] == ["stop", "length"]
    assert (call["gen_ai.response.id"], call["gen_ai.usage.output_tokens"]) == ("c1", 2)
    assert call["gen_ai.response.time_to_first_chunk"] > 0
    assert request["tokenweir.time_to_first_token"] > 0


MESSAGE = {"id": "r1", "model": "m", "content": []}
RESPONSE = {"id": "r1", "model": "m", "status": "completed"}
CUT_OFF = RESPONSE | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}


@pytest.mark.parametrize(
    ("path", "answer", "expected"),
    [
        ("/v1/messages", MESSAGE | {"stop_reason": "end_turn"}, ("chat m", "r1", ["end_turn"])),
        (
            "/v1/messages",
            [
                {"type": "message_start", "message": MESSAGE},
                {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}},
                {"type": "message_stop"},
            ],
            ("chat m", "r1", ["max_tokens"]),
        ),
        ("/v1/responses", RESPONSE, ("chat m", "r1", ["stop"])),
        (
            "/v1/responses",
            [{"type": "response.created"}, {"type": "response.incomplete", "response": CUT_OFF}],
            ("chat m", "r1", ["max_output_tokens"]),
        ),
        (
            "/completion",
            [{"content": "a", "stop": False}, {"stop": True, "stop_type": "eos"}],
            ("text_completion m", None, ["eos"]),
        ),
        ("/v1/embeddings", {"data": []}, ("embeddings m", None, None)),
        ("/tokenize", {"tokens": [1]}, ("POST", None, None)),
    ],
)
async def test_other_endpoints(traced, upstream, collector, path, answer, expected):
    if streams := isinstance(answer, list):
        upstream.streams(*map(frame, answer))
    else:
        upstream.replies(answer)
    await (await traced()).post(path, {"model": "m", "stream": streams})
    _, call = await collector.trace()
    reasons = call["gen_ai.response.finish_reasons"]
    assert (call.span.name, call["gen_ai.response.id"], reasons) == expected
    assert not call.failed


async def test_the_clients_trace_goes_on_to_the_backend(traced, upstream, collector):
    sent = [("Traceparent", f"00-{TRACE}-{PARENT}-01"), ("baggage", "a=b c;d")]
    sent += [("tracestate", "x=1"), ("tracestate", "y=2")]
    await (await traced()).post(CHAT, REQUEST, headers=sent)
    request, call = await collector.trace()
    assert (request.span.trace_id.hex(), request.span.parent_span_id.hex()) == (TRACE, PARENT)
    passed = upstream.last.headers
    assert passed.getall("traceparent") == [f"00-{TRACE}-{call.span.span_id.hex()}-01"]
    assert (passed.getall("tracestate"), passed["baggage"]) == (["x=1,y=2"], "a=b c;d")


async def test_a_malformed_traceparent_starts_a_new_trace(traced, upstream, collector):
    await (await traced()).post(CHAT, REQUEST, headers={"traceparent": "nonsense"})
    request, _ = await collector.trace()
    assert request.span.parent_span_id == b""
    assert request.span.trace_id.hex() in upstream.last.headers["traceparent"]


async def test_an_unsampled_trace_is_passed_on_and_not_recorded(traced, upstream, collector):
    client = await traced()
    await client.post(CHAT, REQUEST, headers={"traceparent": f"00-{TRACE}-{PARENT}-00"})
    assert upstream.last.headers["traceparent"].split("-")[1::2] == [TRACE, "00"]
    await client.chat()
    assert TRACE not in {each.span.trace_id.hex() for each in await collector.trace()}


async def test_options(traced, upstream, collector, new_upstream, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "loses")
    other = Collector(await new_upstream())
    options = {"endpoint": other.url, "service_name": "edge", "providers": {"up": "groq"}}
    await (await traced(options=options | {"propagate": False})).chat()
    _, call = await other.trace()
    assert (call.resource["service.name"], call["gen_ai.provider.name"]) == ("edge", "groq")
    assert "traceparent" not in upstream.last.headers


async def test_standard_variables(traced, collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "zone=b")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=7")
    await (await traced()).chat()
    request, _ = await collector.trace()
    assert (request.resource["service.name"], request.resource["zone"]) == ("edge", "b")
    seen = collector.server.last
    assert (seen.path, seen.headers["x-tenant"]) == ("/v1/traces", "7")


@pytest.mark.parametrize(
    ("variable", "value", "count"),
    [
        ("OTEL_TRACES_SAMPLER", "always_on", 2),
        ("OTEL_TRACES_SAMPLER", "always_off", 0),
        ("OTEL_SDK_DISABLED", "true", 0),
        ("OTEL_TRACES_EXPORTER", "none", 0),
    ],
)
async def test_shutdown_sends_what_was_recorded(
    upstream, collector, monkeypatch, variable, value, count
):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    monkeypatch.setenv(variable, value)
    async with running(config_from(config_for(upstream))) as server:
        async with client_for(server.url) as client:
            assert (await client.chat()).status == 200
        assert not collector.spans
    assert len(collector.spans) == count


async def test_settings_that_cannot_work_stop_start_up(upstream, collector, monkeypatch):
    with pytest.raises(StartupError, match="must be a URL such as"):
        config_from(config_for(upstream, endpoint=collector.server.url))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(StartupError, match="http/protobuf only"):
        config_from(config_for(upstream))


async def test_a_refusal_before_any_hook(traced, collector):
    client = await traced(keys={"team": "secret"})
    await client.post(CHAT, REQUEST, headers={"traceparent": f"00-{TRACE}-{PARENT}-01"})
    (request,) = await collector.trace()
    assert (request["http.response.status_code"], request["tokenweir.outcome"]) == (401, "rejected")
    assert request.span.trace_id.hex() == TRACE
    assert not request.failed


@pytest.mark.parametrize("hook", ["on_request", "on_forward"])
@pytest.mark.parametrize(
    ("action", "outcome", "error"),
    [
        ("raise Reject('no')", "rejected", None),
        ("return Reply.text(exchange, 'hi')", "answered", None),
        ("raise KeyError", "failed", "500"),
    ],
)
async def test_what_reaches_no_backend_has_one_span(
    traced, plugin, collector, hook, action, outcome, error
):
    await (await traced(str(plugin(f"@hookimpl\ndef {hook}(exchange): {action}")))).chat()
    (request,) = await collector.trace()
    assert (request["tokenweir.outcome"], request["error.type"]) == (outcome, error)


@pytest.mark.parametrize(
    ("status", "errors"), [(400, [None, "400"]), (500, ["500"] * 2), (200, ["_OTHER"] * 2)]
)
async def test_a_backends_error(traced, upstream, collector, status, errors):
    upstream.replies({"error": {"message": "no"}}, status)
    await (await traced()).chat()
    spans = await collector.trace()
    assert [each["error.type"] for each in spans] == errors
    assert [each.failed for each in spans] == [bool(error) for error in errors]


async def test_a_plugins_failure_is_not_the_backends(traced, plugin, collector):
    await (await traced(str(plugin("@hookimpl\ndef on_response(): raise KeyError")))).chat()
    assert [each.failed for each in await collector.trace()] == [True, False]


async def test_a_cut_stream(traced, upstream, collector):
    upstream.streams(ROLE, text("a"), CUT)
    assert "error" in (await (await traced()).stream()).events[-1]
    request, call = await collector.trace()
    assert (request["error.type"], call["error.type"]) == ("502", "502")
    assert (call["gen_ai.usage.output_tokens"], call["tokenweir.usage.estimated"]) == (1, True)


async def test_a_hang_up(traced, upstream, collector):
    upstream.streams(text("a"), asyncio.Event())
    async with (await traced()).open_stream() as response:
        await response.content.readline()
        response.close()
    request, call = await collector.trace()
    assert (request["tokenweir.outcome"], call["gen_ai.usage.output_tokens"]) == ("cancelled", 1)
    assert not (request.failed or call.failed)


async def test_one_span_covers_all_attempts(traced, upstream, new_upstream, collector):
    busy = await new_upstream()
    busy.replies({"error": {"message": "busy"}}, 503)
    route = {"model": "m", "backend": "a", "fallback": [{"backend": "b", "upstream_model": "n"}]}
    backends = {"a": {"url": busy.url}, "b": {"url": upstream.url}}
    await (await traced(backends=backends, routes=[route])).chat()
    request, call = await collector.trace()
    ports = [attributes_of(event)["server.port"] for event in call.span.events]
    assert ports == [busy.port, upstream.port]
    assert (request["tokenweir.attempts"], request["tokenweir.model"]) == (2, "m")
    assert (call.span.name, call["server.port"], call.failed) == ("chat n", upstream.port, False)
    for server in (busy, upstream):
        assert call.span.span_id.hex() in server.last.headers["traceparent"]


@pytest.mark.parametrize("answer", ["whole", "stream", "error"])
async def test_no_text_or_credential_is_recorded(traced, upstream, collector, answer):
    if answer == "stream":
        upstream.streams(text("SECRET", finish="stop"), DONE)
    elif answer == "whole":
        upstream.replies(completion("SECRET"))
    else:
        upstream.replies({"error": {"message": "SECRET", "code": "SECRET"}}, 500)
    url = upstream.url.replace("//", "//SECRET:SECRET@") + "/v1?key=SECRET"
    client = await traced(backend={"url": url}, keys={"team": "SECRET"})
    body = {"model": "m", "messages": [{"role": "user", "content": "SECRET"}], "user": "SECRET"}
    body |= {"stop": ["SECRET"], "stream": answer == "stream"}
    await client.post(f"{CHAT}?key=SECRET", body, headers={"Authorization": "Bearer SECRET"})
    request, _ = await collector.trace()
    assert request["tokenweir.key"] == "team"
    assert not any(b"SECRET" in seen.body for seen in collector.server.requests)


async def test_odd_values_cost_neither_the_request_nor_the_spans(traced, upstream, collector):
    upstream.replies(completion(id=7, model=["x"], choices=[{"finish_reason": {}}, None]))
    odd = {"seed": 2**70, "temperature": 10**400, "top_p": "high", "n": True, "max_tokens": 2**70}
    assert (await (await traced()).chat(model="\ud800" * 999, **odd)).status == 200
    _, call = await collector.trace()
    recorded = {name for name in call.attributes if name.startswith("gen_ai.re")}
    assert recorded == {"gen_ai.request.model"}
    assert call["gen_ai.request.model"] == "?" * 256


async def tokenweir(*arguments, prelude=""):
    code = f"import sys; {prelude}\nfrom tokenweir.cli import main; sys.exit(main())"
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    return await asyncio.create_subprocess_exec(sys.executable, "-c", code, *arguments, **pipes)


async def test_a_silent_collector_holds_up_no_request_reload_or_exit(
    upstream, collector, tmp_path, monkeypatch
):
    async def never_answer(request):
        await asyncio.Event().wait()

    collector.server.handler = never_answer
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
    (path := tmp_path / "config.yaml").write_bytes(config_for(upstream))
    process = await tokenweir("serve", path)

    async def line_with(words):
        while words not in (line := await process.stdout.readline()):
            assert line
        return line.decode()

    try:
        url = (await line_with(b"is serving on")).split()[-1].removesuffix("/v1")
        async with client_for(url) as client:
            await client.chat()
            await collector.trace()
            process.send_signal(signal.SIGHUP)
            await line_with(b"Reloaded")
            assert (await client.chat(model="new")).status == 200
        await eventually(lambda: any(each.span.name == "chat new" for each in collector.spans))
        process.terminate()
        async with asyncio.timeout(20):  # The SDK by itself would wait 30 seconds.
            assert b"has not taken the last spans" in (await process.communicate())[0]
        assert process.returncode == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()


@pytest.mark.parametrize("missing", ["opentelemetry", "opentelemetry.exporter"])
async def test_without_the_extra(upstream, tmp_path, missing):
    (path := tmp_path / "config.yaml").write_bytes(config_for(upstream))
    prelude = f"sys.modules[{missing!r}] = None"
    checking = await tokenweir("check", path, prelude=prelude)
    (message,) = (await checking.communicate())[0].decode().splitlines()
    assert checking.returncode and "pip install '.[otel]'" in message
    listing = (await (await tokenweir("plugins", prelude=prelude)).communicate())[0].decode()
    assert "Send OpenTelemetry spans" in listing
