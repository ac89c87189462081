"""Codex and Claude Code, started by the docs' recipes, each with a new home and no telemetry."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import offline
from servers import TOOLS

PAGE = (TOOLS.parent / "docs" / "agents.md").read_text()
PROGRAMS = TOOLS / "agents" / "node_modules" / ".bin"
NOTES = {"command": sys.executable, "args": [str(Path(__file__).with_name("notes_server.py"))]}


def recipe(heading):
    return re.search(rf"\n### {heading}\n\n```\w+\n(.*?)```", PAGE, re.DOTALL)[1]


class Agent:
    """`read`, `edit` and `search` give calls as a chat server would make them."""

    def __init__(self, root, model="qwen3"):
        assert PROGRAMS.exists(), f"{PROGRAMS} is missing; `make test-interop` installs it"
        self.model = model
        self.home, self.folder = root / "home", root / "project"
        self.home.mkdir()
        self.folder.mkdir()
        path = f"{PROGRAMS}:{Path(shutil.which('node')).parent}:/usr/bin:/bin"
        self.environment = {"PATH": path, "HOME": self.home}

    def run(self, prompts, script=(), **options):
        """Each prompt after the first resumes the conversation."""
        start = shlex.split(recipe(self.name).replace("\\\n", "").replace("qwen3", self.model))
        commands = [["env", *start, *self.options(n > 0), text] for n, text in enumerate(prompts)]
        return offline.run(commands, self.environment, self.folder, script, **options)


class Codex(Agent):
    name = "Codex"

    def __init__(self, root, model="qwen3"):
        super().__init__(root, model)
        (self.home / ".codex").mkdir()
        (self.home / ".codex" / "config.toml").write_text(f"""
            analytics.enabled = false
            feedback.enabled = false
            check_for_update_on_startup = false
            sandbox_mode = "workspace-write"
            [mcp_servers.notes]
            command = {json.dumps(NOTES["command"])}
            args = {json.dumps(NOTES["args"])}
            required = true
        """)
        # It gives a model that it knows a freeform tool for patches, and hides MCP tools from it.
        self._knows_model = model.startswith("gpt-")

    def options(self, resumes):
        return ["exec", "--skip-git-repo-check", *["resume", "--last"] * resumes]

    def read(self, name):
        return "exec_command", {"cmd": f"cat {name}", "login": False}

    def edit(self, name, old, new):
        patch = f"*** Begin Patch\n*** Update File: {name}\n@@\n-{old}\n+{new}\n*** End Patch"
        if self._knows_model:
            return "apply_patch", {"input": patch}
        return "exec_command", {"cmd": f"apply_patch <<'END'\n{patch}\nEND", "login": False}

    def search(self):
        return ("tool_search", {"query": "find a note"}) if self._knows_model else None


class ClaudeCode(Agent):
    name = "Claude Code"

    def __init__(self, root, model="qwen3"):
        super().__init__(root, model)
        switches = ("TELEMETRY", "ERROR_REPORTING", "AUTOUPDATER")
        self.environment |= {f"DISABLE_{each}": "1" for each in switches}
        self.environment["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"

    def options(self, resumes):
        options = ["--mcp-config", json.dumps({"mcpServers": {"notes": NOTES}})]
        options += ["--allowedTools", "mcp__notes__find", "--permission-mode", "acceptEdits"]
        return [*options, *["--continue"] * resumes, "--print"]

    def read(self, name):
        return "Read", {"file_path": str(self.folder / name)}

    def edit(self, name, old, new):
        return "Edit", {"file_path": str(self.folder / name), "old_string": old, "new_string": new}

    def search(self):
        return "ToolSearch", {"query": "select:mcp__notes__find", "max_results": 1}
