"""Real clients, through the default chain with comments on every stream, to a real llama-server."""

import json
import shutil
import subprocess
from pathlib import Path

import openai
import pytest

from servers import TOKENWEIR, started

pytestmark = pytest.mark.model
HERE = Path(__file__).parent
QUESTION = "What is the capital of France?"
ASKING = {"model": "m", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "answer", "parameters": PARAMETERS}}


@pytest.fixture(scope="module")
def url(llama_server, tmp_path_factory):
    config = tmp_path_factory.mktemp("clients") / "config.yaml"
    config.write_text("""
        plugins: [validate, merge_nvext, metric_comments: {when: always}, trim_empty,
                  filter_fields, translate_dialect]
    """)
    with started(*TOKENWEIR, "serve", config, "--upstream", llama_server.url) as server:
        yield f"{server.url}/v1"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


def check_report(printed, texts, calls):
    report = json.loads(printed)
    assert ["Paris" in text for text in report["texts"]] == [True] * texts
    assert report["calls"] == [{"city": "Paris"}] * calls


def test_openai_python(url):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as sdk:
        chat = sdk.chat.completions
        chunks = chat.create(**ASKING, max_tokens=40, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        # Not the stream helper: it needs choice 0 first, which llama-server does not send first.
        texts = ["", ""]
        for chunk in chat.create(**ASKING, max_tokens=40, n=2, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        assert all("Paris" in text for text in texts)
        with chat.stream(**ASKING, max_tokens=200, tools=[TOOL], tool_choice="required") as events:
            called = events.get_final_completion().choices[0].message
        assert json.loads(called.tool_calls[0].function.arguments) == {"city": "Paris"}
        result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "Right."}
        next_turn = ASKING | {"messages": [*ASKING["messages"], called, result]}
        assert chat.create(**next_turn, max_tokens=4).usage.completion_tokens > 0
        events = sdk.responses.create(
            model="m", input=QUESTION, temperature=0, max_output_tokens=40, stream=True
        )
        assert "Paris" in list(events)[-1].response.output_text


def test_openai_node_and_langchain_js(tool, url):
    # Node looks for packages beside the script.
    script = shutil.copy(HERE / "node_clients.mjs", tool("node"))
    given = json.dumps({"url": url, "question": QUESTION, "tool": TOOL})
    check_report(run("node", script, given), texts=4, calls=2)


def test_langchain_and_the_anthropic_sdk(tool, url):
    given = json.dumps({"url": url, "question": QUESTION, "tool": TOOL})
    check_report(
        run(tool("clients/bin/python"), HERE / "python_clients.py", given), texts=4, calls=1
    )


def test_a_load_run_by_aiperf(tool, url, model_folder, tmp_path):
    options = "--model m --endpoint-type chat --streaming --concurrency 4 --request-count 16"
    options += " --isl 30 --osl 24 --extra-inputs ignore_eos:true --extra-inputs min_tokens:24"
    options += " --use-server-token-count --ui-type none --no-gpu-telemetry --no-server-metrics"
    places = ("--url", url.removesuffix("/v1"), "--tokenizer", model_folder)
    run(tool("aiperf/bin/aiperf"), "profile", *options.split(), *places, cwd=tmp_path, timeout=280)
    (export,) = tmp_path.rglob("profile_export_aiperf.json")
    report = json.loads(export.read_text())
    lengths = report["output_sequence_length"]
    assert (report["request_count"]["avg"], lengths["min"], lengths["max"]) == (16, 24, 24)
