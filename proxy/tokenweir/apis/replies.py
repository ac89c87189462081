DONE = b"data: [DONE]\n\n"
ENDS_WITH_DONE = frozenset({"chat", "completions"})
