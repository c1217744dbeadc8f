"""Helpers for reading replies."""

import json

from tierline.text.chat.conversation import joined
from tierline.text.chat.formats import CALL_FORMATS, REASONING_FORMATS
from tierline.text.chat.reader import ReplyFormat, ReplyReader

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "days": {"type": "integer"},
        "metric": {"type": "boolean"},
        "more": {"type": "object"},
    },
}
FUNCTIONS = {"weather": PARAMETERS, "now": {}}
# Each variant that a grammar or a prompt can have, which leaves out those that are only read.
WRITTEN = {
    f"{name}-{index}": form
    for name, forms in CALL_FORMATS.items()
    for index, form in enumerate(forms)
    if "$skip" not in form.call and name != "glm45"
}


def reply_format(calls="hermes", reasoning=None, **fields):
    forms = CALL_FORMATS[calls] if isinstance(calls, str) else calls
    thinking = REASONING_FORMATS[reasoning][0] if reasoning else None
    return ReplyFormat(thinking, calls=forms, **{"functions": FUNCTIONS, **fields})


def read(form, text, cuts=()):
    """The content, the reasoning, and each call's name and the text of its arguments."""
    reader, events, ends = ReplyReader(form), [], [*sorted(cuts), None]
    for start, end in zip([0, *ends], ends, strict=False):
        events += reader.read(text[start:end], end is None)
    content, reasoning, calls = joined(events)
    return content, reasoning, [(call.name, call.arguments) for call in calls]


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
