"""An MCP server on standard input and output, with one tool."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]}
FIND = {"name": "find", "description": "Find a note.", "inputSchema": SCHEMA}


def result_of(method, given):
    if method == "initialize":
        version, about = given["protocolVersion"], {"name": "notes", "version": "1"}
        return {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        return {"tools": [FIND | {"annotations": {"readOnlyHint": True}}]}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": f"A note on {given['arguments']['topic']}."}]}
    return None


for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = result_of(request["method"], request.get("params"))
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
