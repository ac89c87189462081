"""Conversations to prompts, and replies to content, reasoning and tool calls."""

from tokenweir.engine.chat.parser import Reader
from tokenweir.engine.chat.turn import Chat, Turn

__all__ = ["Chat", "Reader", "Turn"]
