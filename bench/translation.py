"""The CPU that it takes to translate Messages and Responses for a chat server, beside the peers."""

import argparse
import functools
import json

import uvloop

from caller import AGENT, Case, chat
from contest import Contest, cpu_for_a_unit, medians, print_row
from mock_upstream import CHUNKS

#: Each peer, and the APIs that it translates.
PEERS = {"claude-code-router": ("Messages",), "litellm": ("Messages", "Responses")}


def as_messages(request):
    def convert(message):
        if message["role"] == "tool":
            result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
            return {"role": "user", "content": [{"type": "tool_result", **result}]}
        if message["role"] == "user":
            return message
        (call,) = message["tool_calls"]
        use = {"name": call["function"]["name"], "input": json.loads(call["function"]["arguments"])}
        return {"role": "assistant", "content": [{"type": "tool_use", "id": call["id"], **use}]}

    body = request | {"max_tokens": 1024, "messages": list(map(convert, request["messages"]))}
    if functions := [tool["function"] for tool in request.get("tools", ())]:
        body["tools"] = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ]
    return body


def as_responses(request):
    def convert(message):
        if message["role"] == "tool":
            output = {"call_id": message["tool_call_id"], "output": message["content"]}
            return {"type": "function_call_output", **output}
        if message["role"] == "user":
            return message
        (call,) = message["tool_calls"]
        return {"type": "function_call", "call_id": call["id"], **call["function"]}

    # Codex asks for nothing to be stored, and the peer stores nothing without a database.
    body = request | {"store": False}
    body["input"] = list(map(convert, body.pop("messages")))
    if "tools" in body:
        body["tools"] = [{"type": "function", **tool["function"]} for tool in body["tools"]]
    return body


def cases(api):
    """No mark is in chat's own replies, so a reply that was not translated is an error."""
    convert, delta = {
        "Messages": (as_messages, b'"text_delta"'),
        "Responses": (as_responses, b'"response.output_text.delta"'),
    }[api]
    case = functools.partial(Case, path=f"/v1/{api.lower()}", mark=b'"text":" word"')
    yield case(f"{api}, small request", convert(chat("Hello")))
    yield case(f"{api}, 124 kB agent request", convert(AGENT.body))
    for name, word, units, clients in (
        ("128 at once", "burst", CHUNKS, 16),
        ("200 streams paced at 20 ms", "paced50", 50, 200),
    ):
        body = convert(chat(f"mock:{word}", stream=True))
        yield case(f"{api}, a chunk, {name}", body, clients, units, mark=delta)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="just the rows with this in their names")
    arguments = parser.parse_args()
    with Contest() as contest:
        ours = contest.enter_context(contest.tokenweir({"apis": ["chat"]}))
        peers = {name: contest.enter_context(contest.start(name)) for name in arguments.peers}
        print_row("µs of CPU", ["tokenweir", *peers, "over the better peer"])
        for api in ("Messages", "Responses"):
            servers = {"tokenweir": ours} | {n: s for n, s in peers.items() if api in PEERS[n]}
            for case in (each for each in cases(api) if arguments.only in each.name):
                if api == "Messages" and "claude-code-router" in peers:
                    # Node takes a few seconds to compile the code that it runs most.
                    uvloop.run(cpu_for_a_unit(peers["claude-code-router"], case, 4))
                row = medians(
                    {n: functools.partial(cpu_for_a_unit, s, case, 1) for n, s in servers.items()},
                    arguments.rounds,
                )
                best = min((row[name] for name in peers if name in row), default=None)
                ratio = f"{row['tokenweir'] / best:.2f}" if best else ""
                print_row(case.name, [row["tokenweir"], *(row.get(n, "") for n in peers), ratio])


if __name__ == "__main__":
    main()
