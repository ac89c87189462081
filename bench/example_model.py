"""Ask small models easy questions, to choose the one in config.example.yaml.

An answer counts as right if it holds the expected word. Each question is asked with the engine's
default sampling, which is what a newcomer gets, once for each seed.
"""

import argparse
import asyncio
import re

import aiohttp

from servers import TOKENWEIR, started

MODELS = ["hf:HuggingFaceTB/SmolLM2-360M-Instruct", "hf:ibm-granite/granite-4.0-350m"]
QUESTIONS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "What is 2 + 2?": "4|four",
    "What is 12 times 3?": "36",
    "How many days are in a week?": "7|seven",
    "How many legs does a spider have?": "8|eight",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "Who painted the Mona Lisa?": "Vinci",
    "What is the largest planet?": "Jupiter",
    "Which ocean is the largest?": "Pacific",
    "What colour is a ripe banana?": "yellow",
    "What is the chemical symbol of gold?": "Au",
    "What is the opposite of hot?": "cold",
    "Which month comes after March?": "April",
    "Translate 'thank you' into Spanish.": "gracias",
    "Say hello in German.": "Hallo|Guten Tag",
    "In which year did the Second World War end?": "1945",
    "What does HTTP stand for?": "Hyper ?text Transfer",
    "Which Python function gives the length of a list?": "len",
    "My name is Ada. What is my name?": "Ada",
}
TOOL_QUESTIONS = {f"What is the weather in {city}?": city for city in ("Oslo", "Lima", "Cairo")}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}
DECLINES = re.compile(r"I'm sorry|I (can't|cannot|don't have)|as an AI", re.IGNORECASE)


async def examine(url, seeds):
    async with aiohttp.ClientSession() as session:

        async def ask_all(questions, **fields):
            async def ask(question, seed):
                messages = [{"role": "user", "content": question}]
                body = {"messages": messages, "seed": seed, "max_tokens": 40, **fields}
                async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                    return (await response.json())["choices"][0]["message"], questions[question]

            return await asyncio.gather(*(ask(q, seed) for q in questions for seed in range(seeds)))

        answers = await ask_all(QUESTIONS)
        calls = await ask_all(TOOL_QUESTIONS, tools=[{"type": "function", "function": WEATHER}])
    right = sum(bool(re.search(rf"\b({word})\b", m["content"], re.I)) for m, word in answers)
    declined = sum(bool(DECLINES.search(message["content"])) for message, _ in answers)
    called = sum(city in str(message.get("tool_calls")) for message, city in calls)
    return (
        f"{right} right and {declined} declined of {len(answers)}; {called} of {len(calls)} calls"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    for model in arguments.models:
        with started(*TOKENWEIR, "serve", "--model", model) as server:
            print(model, asyncio.run(examine(server.url, arguments.seeds)), flush=True)


if __name__ == "__main__":
    main()
