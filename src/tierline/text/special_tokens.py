"""The tokens that a checkpoint declares outside tokenizer.json, read as transformers reads them."""

import logging
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken

from tierline.errors import InputError, shown
from tierline.weights.model_files import ModelFiles

logger = logging.getLogger(__name__)

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"  # and its older name
# In the order in which new ones get their ids.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
# What transformers' classes assume where the files name no token.
_END_OF_TEXT = "<|endoftext|>"
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
}


def add_declared_tokens(
    tokenizer: tokenizers.Tokenizer, repository: ModelFiles, config: Mapping[str, Any]
) -> dict[str, str]:
    """`config` is tokenizer_config.json. Returns the text of each token that has a role."""
    older = repository.read_json("special_tokens_map.json")
    # A config with this table supersedes the two older files.
    is_complete = "added_tokens_decoder" in config
    defaults = _CLASS_DEFAULTS.get(str(config.get("tokenizer_class")).removesuffix("Fast"), {})
    known = {
        role: text for role, text in defaults.items() if tokenizer.token_to_id(text) is not None
    }
    try:
        if is_complete:
            # Without an end token, outputs would not stop, so that one is taken even so.
            older = {"eos_token": older.get("eos_token")} if older.get("eos_token") else {}
            named, extra = _special_tokens({**known, **older, **config}, {})
            table = config["added_tokens_decoder"] or {}
            numbered = {int(number): _token(entry) for number, entry in table.items()}
        else:
            named, extra = _special_tokens({**known, **config}, older)
            special = {token.content for token in [*named.values(), *extra]}
            listed = repository.read_json("added_tokens.json")
            numbered = {
                int(number): AddedToken(text, special=text in special)
                for text, number in listed.items()
            } | tokenizer.get_added_tokens_decoder()
    except InputError:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
        raise InputError(
            f"{repository.name}: a token in tokenizer_config.json, special_tokens_map.json or"
            f" added_tokens.json is malformed ({error}); download them again"
        ) from None

    _add(tokenizer, numbered, named, extra)
    for number, token in sorted(numbered.items()):
        if (given := tokenizer.token_to_id(token.content)) != number:
            logger.warning(
                "%s declares %s as token %d, but beside its tokenizer.json it becomes token %s",
                *(repository.name, shown(token.content), number, given),
            )
            break
    return {role: token.content for role, token in named.items()}


def _token(entry: Any, **forced: bool) -> AddedToken:
    """A token is written as its text, or as an object with flags."""
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
    return AddedToken(entry["content"], **flags | forced)


def _special_tokens(
    config: Mapping[str, Any], older: Mapping[str, Any]
) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those with a role, and the others. `older` is special_tokens_map.json, which wins."""
    entries: dict[str, Any] = {**dict.fromkeys(_ROLES), **config, **older}
    # The extra tokens are a list, or an object that gives them roles.
    extras = [config.get(_EXTRA) or config.get(_ADDITIONAL, config.get(_EXTRA)), older.get(_EXTRA)]
    for roles in (extra for extra in extras if isinstance(extra, dict)):
        entries |= roles
    lists = [extra for extra in extras if not isinstance(extra, dict | None)]
    listed = []
    for extra in lists or [entries.get(_ADDITIONAL) or []]:
        if not isinstance(extra, list):
            raise TypeError(f"{shown(extra)} should be a list")
        listed += extra
    named = {
        role: _token(entry, special=True)
        for role, entry in entries.items()
        if role.endswith("_token") and entry and isinstance(entry, str | dict)
    }
    return named, [_token(entry, special=True) for entry in listed]


def _add(
    tokenizer: tokenizers.Tokenizer,
    numbered: Mapping[int, AddedToken],
    named: Mapping[str, AddedToken],
    extra: list[AddedToken],
) -> None:
    """New tokens take the next free ids, in order. A numbered token's flags replace the file's."""
    present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    with_role = {token.content for token in named.values()}
    new = {
        token.content: token
        for _, token in sorted(numbered.items())
        if token != present.get(token.content)
    }
    for text in with_role & new.keys():
        new[text].special = True
    settled = present.keys() | new.keys()
    new |= {
        token.content: token for token in [*named.values(), *extra] if token.content not in settled
    }
    if new:
        tokenizer.add_tokens(list(new.values()))
