"""Give Anthropic's clients the list of models in their own shape, whatever the server's is."""

from tokenweir.apis.translate.messages import model_entry, model_list
from tokenweir.apis.translate.messages.errors import messages_error
from tokenweir.backends.dialects import models_in
from tokenweir.core.reply import Reply


def in_anthropics_shape(reply: Reply) -> Reply:
    """A reply that has that shape already stays as it is."""
    json = reply._peek()
    members = json if isinstance(json, dict) else {}
    if members.get("type") in ("model", "error") or "first_id" in members:
        return reply
    if reply.status >= 400:
        reply.status, reply.json = messages_error(reply.status, reply._json_or_text())
    elif "id" in members:
        reply.json = model_entry(members)
    elif isinstance(members.get("data", json), list):
        reply.json = model_list(models_in(reply))
    return reply
