"""Loads on which drafts matter: edits, a story, and two coding agents. All are greedy.

The texts come from Python's own library: its functions and its docstrings. No two rounds have the
same, since the engine would draft the second reply from the first.
"""

import ast
import asyncio
import functools
import json
import re
import sysconfig
import time
from pathlib import Path

from engine_loads import WORDS

LIBRARY = Path(sysconfig.get_path("stdlib"))
MODULES = (
    "argparse",
    "configparser",
    "gzip",
    "imaplib",
    "inspect",
    "smtplib",
    "subprocess",
    "wave",
)
TEXT = {"type": "string"}
TOOLS = {
    "read_file": ("Read a file of the project.", {"path": TEXT}),
    "write_file": ("Replace the whole text of a file.", {"path": TEXT, "text": TEXT}),
    "search": ("List the lines that match a regular expression.", {"pattern": TEXT}),
    "run": ("Run a shell command in the project's folder.", {"command": TEXT}),
}
SENT = set()


@functools.cache
def functions():
    """Short functions, each with a local variable to rename."""
    found = []
    for module in MODULES:
        source = (LIBRARY / f"{module}.py").read_text()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef) and 450 < len(code := ast.unparse(node)) < 700:
                names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
                stored = (each.id for each in names if isinstance(each.ctx, ast.Store))
                if name := next((each for each in stored if len(each) > 2), None):
                    found.append((code, name))
    return found


@functools.cache
def paragraphs():
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef)
    trees = [ast.parse(path.read_bytes()) for path in sorted(LIBRARY.glob("*.py"))]
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, documented))
    manual = "\n\n".join(filter(None, map(ast.get_docstring, nodes)))
    flowed = dict.fromkeys(" ".join(each.split()) for each in manual.split("\n\n"))
    return [each for each in flowed if 450 < len(each) < 700 and not re.search("[*>|=]|--", each)]


def unseen(chance, texts, url, count):
    """Texts that this server has not been sent. Every server is dealt them in the same order."""
    dealt = chance.sample([each for each in texts if (url, each) not in SENT], count)
    SENT.update((url, each) for each in dealt)
    return dealt


async def generate(session, url, messages, tokens, **more):
    """The reply's tokens after the first, and when the first and the last came."""
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True, **more}
    body["stream_options"] = {"include_usage": True}
    first = None
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                if any(each["delta"].get("content") for each in chunk["choices"]):
                    first = first or time.perf_counter()
    return chunk["usage"]["completion_tokens"] - 1, first, time.perf_counter()


async def rate(session, url, prompts, tokens=256, **more):
    """Tokens a second, once the prompt is read, over requests made one after another."""
    count = seconds = 0
    for prompt in prompts:
        messages = [{"role": "user", "content": prompt}]
        written, first, last = await generate(session, url, messages, tokens, **more)
        count, seconds = count + written, seconds + last - first
    return count / seconds


async def rename(session, url, chance):
    ask = "Repeat this function exactly, but rename `{1}` to `new_{1}`.\n\n```python\n{0}\n```"
    prompts = [ask.format(*each) for each in unseen(chance, functions(), url, 2)]
    return await rate(session, url, prompts)


async def copy(session, url, chance):
    prompts = []
    for text in unseen(chance, paragraphs(), url, 2):
        word = chance.choice(re.findall("[a-z]{6,}", text))
        ask = f'Repeat the text above word for word, changing only "{word}" to "thing".'
        prompts.append(f"{text}\n\n{ask}")
    return await rate(session, url, prompts)


def story_prompt(chance):
    kinds = ("story", "fable", "letter", "diary entry", "news report", "speech", "legend")
    kind, things = chance.choice(kinds), chance.sample(WORDS, 3)
    return "Write a long {} about a {}, a {} and a {}.".format(kind, *things)


async def story(session, url, chance):
    return await rate(session, url, [story_prompt(chance)], 160, ignore_eos=True)


async def two_stories(session, url, chance):
    chats = [[{"role": "user", "content": story_prompt(chance)}] for _ in range(2)]
    replies = (generate(session, url, messages, 96, ignore_eos=True) for messages in chats)
    counts, firsts, lasts = zip(*await asyncio.gather(*replies), strict=True)
    return sum(counts) / (max(lasts) - min(firsts))


async def two_agents(session, url, chance):
    """Seconds for ten turns of each, after one long system prompt."""
    system = "You are a coding agent. Use the tools. Notes on the language:\n\n"
    system += "\n\n".join(chance.sample(paragraphs(), 6))
    files, began = chance.sample(functions(), 10), time.perf_counter()
    await asyncio.gather(*(agent(session, url, system, own) for own in (files[:5], files[5:])))
    return time.perf_counter() - began


async def agent(session, url, system, files):
    """Goes on from a script, as a recording would, so that every server gets the same prompts."""
    tools = []
    for name, (description, members) in TOOLS.items():
        parameters = {"type": "object", "properties": members, "required": list(members)}
        function = {"name": name, "description": description, "parameters": parameters}
        tools.append({"type": "function", "function": function})
    messages = [{"role": "system", "content": system}]
    for number, (code, name) in enumerate(files):
        path, edited = f"part{number}.py", re.sub(rf"\b{name}\b", f"new_{name}", code)
        turns = [
            (f"Read {path}.", "read_file", {"path": path}, code),
            (
                f"Write {path} again with write_file, with `{name}` renamed to `new_{name}`.",
                *("write_file", {"path": path, "text": edited}, "Written."),
            ),
        ]
        for ask, tool, arguments, result in turns:
            messages.append({"role": "user", "content": ask})
            await generate(session, url, messages, 256, tools=tools)
            call = {"id": f"call_{len(messages)}", "type": "function"}
            call["function"] = {"name": tool, "arguments": json.dumps(arguments)}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
