"""One session of a coding agent, as each API spells it."""

import base64
import json
import struct
import zlib

from harness import CHAT, DONE, ENVELOPE, ROLE, chunk, frame, text
from translated_traffic import MESSAGES, RESPONSES

PATHS = (CHAT, RESPONSES, MESSAGES)
SYSTEM = (
    "You are a coding agent working in /home/dev/shop.\n\n# Rules\n"
    "- Read a file before you edit it.\n- Run the tests after every change.\n"
    "- Keep your answers short.\n- Never commit unless you are asked to.\n\n# Style\n"
    "- Follow the code around you.\n- Prefer small functions.\n- Comments give reasons.\n"
    "- Do not add a dependency without asking the quartermaster."
)
TASK = "The checkout total is off by a cent for some carts.\nFind out why, and fix it."
SOURCE = (
    "from decimal import Decimal\n\n\ndef total(items, tax_rate):\n"
    '    """The price of a cart, with tax."""\n    net = 0.0\n    for item in items:\n'
    "        net += round(item.price * item.count * (1 + tax_rate), 2)\n    return net\n\n\n"
    "def shipping(items):\n    weight = sum(item.weight for item in items)\n"
    "    return Decimal(5) if weight < 2000 else Decimal(9)\n\n\ndef discount(code):\n"
    "    return CODES.get(code.upper(), Decimal(0))\n"
)
EDIT = {
    "path": "shop/cart.py",
    "old": "net += round(item.price * item.count * (1 + tax_rate), 2)\nreturn net",
    "new": "net += item.price * item.count\nreturn round(net * (1 + tax_rate), 2)",
}
#: A step's reasoning, its tool with the arguments, and the result.
STEPS = [
    ("A failing test will show which carts.", "bash", {"command": "pytest -q tests/test_cart.py"},
     "..F.\nFAILED test_three_items - assert 32.09 == 32.10\n1 failed, 3 passed in 0.21s"),
    ("The total comes from cart.py.", "read_file", {"path": "shop/cart.py"}, SOURCE),
    ("Each line is rounded by itself, so the errors add up. Round once, at the end.", "edit_file",
     EDIT, "Edited shop/cart.py"),
]  # fmt: skip
TOOLS = {"bash": "Run a command.", "read_file": "Read a file.", "edit_file": "Replace some text."}


def picture(width=160, height=48):
    def block(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    row = b"\0" + b"".join(bytes([20, 90 + x * 120 // width, 160]) for x in range(width))
    head = block(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    rest = block(b"IDAT", zlib.compress(row * height)) + block(b"IEND", b"")
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + head + rest).decode()


def agent_request(path, steps, system=SYSTEM, task=TASK, tools=TOOLS, has_image=False):
    """The request that follows so many calls of tools."""
    done = [(f"call_{n}", *STEPS[n % len(STEPS)]) for n in range(steps)]
    tools = [{"name": name, "description": said} for name, said in tools.items()]
    spell = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[path]
    return {"model": "qwen3-coder", "stream": True, **spell(system, task, done, tools, has_image)}


def _chat(system, task, done, tools, has_image):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture()}"}}
    asked = [{"type": "text", "text": task}, image] if has_image else task
    messages = [{"role": "system", "content": system}, {"role": "user", "content": asked}]
    for id, thought, name, arguments, result in done:
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls = [{"id": id, "type": "function", "function": function}]
        messages.append({"role": "assistant", "reasoning_content": thought, "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": id, "content": result})
    return {"messages": messages, "tools": [{"type": "function", "function": t} for t in tools]}


def _responses(system, task, done, tools, has_image):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{picture()}"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": task}, *[image] * has_image]}
    ]
    for id, thought, name, arguments, result in done:
        items += [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": thought}]},
            {
                "type": "function_call",
                "call_id": id,
                "name": name,
                "arguments": json.dumps(arguments),
            },
            {"type": "function_call_output", "call_id": id, "output": result},
        ]
    tools = [{"type": "function", "parameters": {"type": "object"}, **tool} for tool in tools]
    return {"instructions": system, "input": items, "tools": tools, "store": False}


def _messages(system, task, done, tools, has_image):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": picture()},
    }
    messages = [{"role": "user", "content": [{"type": "text", "text": task}, *[image] * has_image]}]
    for id, thought, name, arguments, result in done:
        thinking = {"type": "thinking", "thinking": thought, "signature": "c2ln"}
        call = {"type": "tool_use", "id": id, "name": name, "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": id, "content": result}
        messages.append({"role": "assistant", "content": [thinking, call]})
        messages.append({"role": "user", "content": [answer]})
    tools = [{"input_schema": {"type": "object"}, **tool} for tool in tools]
    return {"max_tokens": 4096, "system": system, "messages": messages, "tools": tools}


def chat_stream(*said, read=1000, cached=0):
    """A script for `Upstream.streams`."""
    usage = {
        "prompt_tokens": read,
        "completion_tokens": len(said),
        "total_tokens": read + len(said),
    }
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    pieces = [text(each) if isinstance(each, str) else each for each in said]
    counts = frame({**ENVELOPE, "choices": [], "usage": usage})
    return ROLE, *pieces, chunk({}, "stop"), counts, DONE
