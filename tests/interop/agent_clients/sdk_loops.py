"""Run a tool loop with each SDK, whole and streamed, and print the calls and the answers."""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic_ai
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

URL, MODEL = "http://localhost:8000", "qwen3"
QUESTION = "What is the weather in Paris?"
OPENAI = openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="none", max_retries=0)
ANTHROPIC = anthropic.AsyncAnthropic(base_url=URL, api_key="none", max_retries=0)
asked = []


async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked.append(city)
    return "It is 17 degrees and sunny."


async def with_anthropic(streams):
    runner = ANTHROPIC.beta.messages.tool_runner(
        model=MODEL,
        max_tokens=200,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_async_tool(get_weather)],
        stream=streams,
        max_iterations=3,
        extra_body={"temperature": 0},
    )
    message = await runner.until_done()
    assert message.stop_reason == "end_turn" and message.usage.output_tokens
    return message.content[-1].text


async def with_openai(streams):
    """The second request holds only the tool's output, and names the stored response."""
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    tool = {"type": "function", "name": "get_weather", "description": get_weather.__doc__}
    settings = {"model": MODEL, "tools": [tool | {"parameters": parameters}], "temperature": 0}

    async def respond(**fields):
        if not streams:
            return await OPENAI.responses.create(**settings, **fields)
        async with OPENAI.responses.stream(**settings, **fields) as stream:
            return await stream.get_final_response()

    first = await respond(input=QUESTION)
    call = first.output[-1]
    output = {"call_id": call.call_id, "output": await get_weather(**json.loads(call.arguments))}
    output["type"] = "function_call_output"
    second = await respond(input=[output], previous_response_id=first.id)
    assert (await OPENAI.responses.retrieve(second.id)).output_text == second.output_text
    return second.output_text


async def with_openai_agents(streams):
    agent = agents.Agent(
        "helper",
        model=agents.OpenAIResponsesModel(MODEL, OPENAI),
        tools=[agents.function_tool(get_weather)],
        model_settings=agents.ModelSettings(temperature=0),
    )
    if not streams:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    run = agents.Runner.run_streamed(agent, QUESTION)
    events = [each.data async for each in run.stream_events() if each.type == "raw_response_event"]
    return "".join(each.delta for each in events if each.type == "response.output_text.delta")


def with_pydantic_ai(model):
    async def loop(streams):
        # It leaves out its own `temperature` setting for Anthropic's newest API version.
        settings = {"extra_body": {"temperature": 0}}
        agent = pydantic_ai.Agent(model, tools=[get_weather], model_settings=settings)
        if not streams:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as run:
            return await run.get_output()

    return loop


LOOPS = {
    "anthropic": with_anthropic,
    "openai": with_openai,
    "openai-agents": with_openai_agents,
    "pydantic-ai on Responses": with_pydantic_ai(
        OpenAIResponsesModel(MODEL, provider=OpenAIProvider(openai_client=OPENAI))
    ),
    "pydantic-ai on Messages": with_pydantic_ai(
        AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=ANTHROPIC))
    ),
}


async def main():
    agents.set_tracing_disabled(True)
    report = {}
    for name, loop in LOOPS.items():
        for streams in (False, True):
            asked.clear()
            answer = await loop(streams)
            report[f"{name}, {'streamed' if streams else 'whole'}"] = [list(asked), answer]
    print(json.dumps(report))


asyncio.run(main())
