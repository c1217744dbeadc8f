"""The rows that bring their own prompts: trtllm-bench's, ShareGPT's, and those with turns."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from tierline.bench.sample import Sample
from tierline.bench.traces.numbers import whole
from tierline.errors import InputError, shown
from tierline.runtime.lexicon import Lexicon

_USERS, _ASSISTANTS = ("human", "user"), ("gpt", "assistant", "chatgpt", "bing", "bard")
_ANSWER = "tierline0answer0here"

Row = Mapping[str, Any]


def _output_tokens(row: Row, default: int | None = None) -> int:
    if default and row.get("output_tokens") is None:
        return default
    if "output_tokens" not in row:
        raise InputError("output_tokens is missing; give the number of tokens to generate")
    count = whole(row["output_tokens"])
    if type(count) is not int or count < 1:
        raise InputError(f"output_tokens is {shown(count)}; give a whole number above 0")
    return count


def plain_sample(row: Row, place: str, lexicon: Lexicon) -> Sample:
    outputs = _output_tokens(row)
    for key in ("input_ids", "logits"):
        if (ids := row.get(key)) not in (None, []):
            if not isinstance(ids, list):
                raise InputError(f"{key} is {shown(ids)}; give a list of token ids")
            return Sample(lexicon.checked_tokens(map(whole, ids), key), outputs, place)
    if not isinstance(prompt := row.get("prompt"), str):
        raise InputError("there is no prompt; give input_ids as token ids, or prompt as text")
    return Sample(lexicon.prompt_tokens(prompt), outputs, place, text=prompt)


def _said(entry: Any) -> tuple[str, str]:
    text = entry.get("value", entry.get("content", "")) if isinstance(entry, dict) else entry
    if not (isinstance(entry, dict) and isinstance(text, str | None)):
        raise InputError(f"conversations holds {shown(entry)}; give `from` and a `value` in text")
    # Scraped text has halves of emoji.
    mended = (text or "").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return str(entry.get("from", entry.get("role", ""))).lower(), mended


def sharegpt_sample(row: Row, place: str, lexicon: Lexicon) -> Sample | None:
    """The first question that has an answer, whose length is the output's."""
    if not isinstance(entries := row["conversations"] or [], list):
        raise InputError(f"conversations is {shown(entries)}; give a list")
    for (asker, question), (answerer, answer) in pairwise(map(_said, entries)):
        if asker in (*_USERS, "") and answerer in (*_ASSISTANTS, "") and question:
            tokenizer = lexicon.require_tokenizer("a ShareGPT row")
            if outputs := len(tokenizer.encode(answer, add_special_tokens=False)):
                return Sample(lexicon.prompt_tokens(question), outputs, place, text=question)
    return None


def turn_samples(row: Row, place: str, lexicon: Lexicon, default_output: int) -> list[Sample]:
    """A later turn is the earlier prompt, the answer's own tokens, and the template's next part."""
    turns, outputs = row["turns"], _output_tokens(row, default_output)
    if not (isinstance(turns, list) and all(isinstance(turn, str) for turn in turns)):
        raise InputError(f"turns is {shown(turns)}; give a list of texts")
    template = lexicon.require_tokenizer("a row with turns").chat_template
    samples: list[Sample] = []
    for index, turn in enumerate(turns):
        earlier = [("user", turns[index - 1]), ("assistant", _ANSWER)] if index else []
        messages = [{"role": role, "content": text} for role, text in (*earlier, ("user", turn))]
        text = template.render(messages, None, {"add_generation_prompt": True})
        if index and _ANSWER not in text:
            raise InputError("the model's chat template drops earlier answers")
        tokens = lexicon.prompt_tokens(text.partition(_ANSWER)[2] if index else text, False)
        history = samples[-1].length if index else 0
        samples.append(Sample(tokens, outputs, place, history_tokens=history, text=turn))
    return samples
