"""The rows that bring their own prompts: as text or token ids, as messages, or as turns."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

from tierline.bench.workloads.prompts import Prompts
from tierline.bench.workloads.sample import Sample
from tierline.bench.workloads.sessions import delay_of
from tierline.bench.workloads.table_rows import TableRow
from tierline.bench.workloads.traces.numbers import token_count, whole
from tierline.bench.workloads.traces.rows import bare_name
from tierline.errors import InputError, shown
from tierline.text.chat.template import with_plain_content

_USERS, _ASSISTANTS = ("human", "user"), ("gpt", "assistant", "chatgpt", "bing", "bard")
_ANSWER = "tierline0answer0here"
_MOST_MESSAGES = 10_000

# In each, the first key that a row has counts.
_TEXT_KEYS = "prompt", "text_input", "input_text", "text"
_PROMPT_KEYS = "input_ids", "logits", *_TEXT_KEYS, "prompt_token_ids"
_MESSAGE_KEYS = "messages", "conversation", "prompt"
_OUTPUT_KEYS = (
    "output_tokens",
    "output_length",
    "output_len",
    "max_completion_tokens",
    "max_tokens",
    "max_new_tokens",
)
_COLUMNS = {bare_name(key): key for key in (*_TEXT_KEYS, *_OUTPUT_KEYS)}

Row = Mapping[str, Any]


def from_table(cells: TableRow) -> Row:
    """With the keys' usual names, and the output's length as a number."""
    row = {_COLUMNS.get(bare_name(name), name): cell for name, cell in cells.items()} | cells
    for key in _OUTPUT_KEYS:
        if row.get(key):
            return row | {key: token_count(row[key], key, cells.decimal_comma)}
    return row


def request_in(row: Row) -> Row:
    """The body of a row of OpenAI's batch files, with chat's keys. Any other row is its own."""
    if not ("custom_id" in row and isinstance(body := row.get("body"), dict)):
        return row
    if row.get("url") != "/v1/responses" or not (said := body.get("input")):
        return body
    system = [{"role": "system", "content": text}] if (text := body.get("instructions")) else []
    messages = said if isinstance(said, list) else [{"role": "user", "content": said}]
    return body | {"messages": [*system, *messages], "max_tokens": body.get("max_output_tokens")}


def stated_output(row: Row, keys: Sequence[str] = _OUTPUT_KEYS) -> int | None:
    if (key := next((key for key in keys if row.get(key) not in (None, "")), None)) is None:
        return None
    if type(count := whole(row[key])) is not int or not 1 <= count < 1 << 63:
        raise InputError(f"{key} is {shown(count)}; give a whole number above 0")
    return count


def plain_prompt(row: Row, prompts: Prompts) -> tuple["array[int]", str | None]:
    """Its tokens, and its text if it is given so."""
    for key in _PROMPT_KEYS:
        if (prompt := row.get(key)) in (None, []):
            continue
        if isinstance(prompt, str) and key in _TEXT_KEYS:
            return prompts.of_text(prompt), prompt
        if not isinstance(prompt, list):
            wanted = "text" if key in _TEXT_KEYS else "a list of token ids"
            raise InputError(f"{key} is {shown(prompt)}; give {wanted}")
        return prompts.of_ids(prompt, key), None
    raise InputError(
        "there is no prompt; give input_ids as token ids, prompt as text, or messages. The row has"
        f" {shown(list(islice(row, 20)), 200)}, and `prepare-dataset real-dataset` makes a"
        " dataset from any key"
    )


def messages_of(row: Row) -> list[Any] | None:
    for key in _MESSAGE_KEYS:
        if (
            isinstance(messages := row.get(key), list)
            and messages
            and isinstance(messages[0], dict)
        ):
            return messages
    return None


def chat_prompt(messages: list[Any], tools: Any, prompts: Prompts) -> tuple["array[int]", str, str]:
    """The tokens and the last text of all that comes before a closing answer, and that answer."""
    if len(messages) > _MOST_MESSAGES:
        raise InputError(f"this row is over the limit of {_MOST_MESSAGES:,} messages")
    plain = list(map(with_plain_content, messages))
    answer = plain.pop()["content"] if plain[-1]["role"] == "assistant" else ""
    template = prompts.model_info.require_tokenizer("a row with messages").chat_template
    if tools and "tools" not in (template.source(with_tools=True) or "tools"):
        raise InputError("the model's chat template takes no tools; remove them from the row")
    text = template.render(plain, None, {"add_generation_prompt": True, "tools": tools or None})
    return prompts.of_text(text, add_special=False), plain[-1]["content"], answer


def _said(entry: Any) -> tuple[str, str]:
    text = entry.get("value", entry.get("content", "")) if isinstance(entry, dict) else entry
    if not (isinstance(entry, dict) and isinstance(text, str | None)):
        raise InputError(f"conversations holds {shown(entry)}; give `from` and a `value` in text")
    # Scraped text has halves of emoji.
    mended = (text or "").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return str(entry.get("from", entry.get("role", ""))).lower(), mended


def sharegpt_sample(row: Row, place: str, prompts: Prompts) -> Sample | None:
    """The first question that has an answer, whose length is the output's."""
    if not isinstance(entries := row["conversations"] or [], list):
        raise InputError(f"conversations is {shown(entries)}; give a list")
    for (asker, question), (answerer, answer) in pairwise(map(_said, entries)):
        answered = asker in (*_USERS, "") and answerer in (*_ASSISTANTS, "") and question
        if answered and (outputs := prompts.answer_length(answer)):
            return Sample(prompts.of_text(question), outputs, place, text=question)
    return None


def _text_of(turn: Any) -> Any:
    return turn.get("text") if isinstance(turn, dict) else turn


def turn_samples(row: Row, place: str, prompts: Prompts, outputs: int) -> list[Sample]:
    """A later turn is the earlier prompt, the answer's own tokens, and the template's next part."""
    turns = row["turns"]
    if not (isinstance(turns, list) and all(isinstance(_text_of(turn), str) for turn in turns)):
        raise InputError(
            f"turns is {shown(turns)}; give a list of texts, or of objects with a text"
        )
    template = prompts.model_info.require_tokenizer("a row with turns").chat_template
    samples: list[Sample] = []
    for index, given in enumerate(turns):
        turn, details = _text_of(given), given if isinstance(given, dict) else {}
        earlier = [("user", _text_of(turns[index - 1])), ("assistant", _ANSWER)] if index else []
        messages = [{"role": role, "content": text} for role, text in (*earlier, ("user", turn))]
        text = template.render(messages, None, {"add_generation_prompt": True})
        if index and _ANSWER not in text:
            raise InputError("the model's chat template drops earlier answers")
        tokens = prompts.of_text(text.partition(_ANSWER)[2] if index else text, False)
        history, delay = (samples[-1].length, delay_of(details)) if index else (0, 0)
        length = stated_output(details) or outputs
        samples.append(Sample(tokens, length, place, None, history, turn, delay=delay))
        if prompts.longest and samples[-1].length > prompts.longest:
            break  # the whole row will be skipped
    return samples
