"""A checkpoint's tokenizer."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from tierline.errors import InputError, shown
from tierline.text.chat.template import Message, read_chat_template
from tierline.text.special_tokens import add_declared_tokens
from tierline.weights.model_files import ModelFiles

logger = logging.getLogger(__name__)

# From this length on, other threads run while a text is encoded.
_LONG_TEXT = 1 << 13
# transformers takes these, and a template would ignore them.
_TENSOR_ARGUMENTS = "return_tensors", "return_dict", "padding", "truncation", "max_length"


class Tokenizer:
    def __init__(self, repository: ModelFiles) -> None:
        text, source = repository.read_tokenizer()
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{source} is not a tokenizer ({error}); download it again") from None
        # Some files keep the settings of their last training run.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        self._spellings: dict[int, str] = {}

        config = repository.read_json("tokenizer_config.json")
        special_tokens = add_declared_tokens(self._tokenizer, repository, config)
        self._tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
        if config.get("sanitize_control_tokens"):
            logger.warning(
                "sanitize_control_tokens in tokenizer_config.json is not applied: the text of a"
                " special token in a message is read as that token"
            )
        end = special_tokens.get("eos_token")
        self.eos_token_id: int | None = self._tokenizer.token_to_id(end) if end else None
        self.vocab_size: int = self._tokenizer.get_vocab_size()
        self.chat_template = read_chat_template(repository, config, special_tokens)
        self.response_template = config.get("response_template")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
        try:
            if len(text) < _LONG_TEXT:
                return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
            batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return list(batch[0].ids)
        except Exception as error:
            raise InputError(f"the tokenizer cannot encode the text: {error}") from None

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **values: Any,
    ) -> Any:
        """The prompt's tokens or its text. A list of conversations gives a list of those."""
        if asked := [name for name in _TENSOR_ARGUMENTS if values.get(name)]:
            raise InputError(f"{asked[0]} is not supported; the result is a list or a string")
        if add_generation_prompt and continue_final_message:
            raise InputError("add_generation_prompt and continue_final_message exclude each other")
        values |= {"tools": tools, "documents": documents}
        values["add_generation_prompt"] = add_generation_prompt

        def prompt_of(messages: Any) -> str | list[int]:
            if not isinstance(messages, list | tuple):
                raise InputError(f"a conversation is a list of messages, not {shown(messages)}")
            text = self.chat_template.render(
                messages, chat_template, values, continue_final_message
            )
            return self.encode(text, add_special_tokens=False) if tokenize else text

        several = conversation and all(isinstance(item, list | tuple) for item in conversation)
        return list(map(prompt_of, conversation)) if several else prompt_of(conversation)

    def offsets(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The character at which each token of `encode` starts, its leading space included."""
        [encoding] = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        starts, reached = [], 0
        for start, end in encoding.offsets:  # an added token has no text, and the span (0, 0)
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens))

    def spelling(self, token: int) -> str:
        if token not in self._spellings:
            self._spellings[token] = self.decode([token], False)
        return self._spellings[token]

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._tokenizer.get_vocab()), default=1)

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return frozenset(token for token, details in added.items() if details.special)

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """Special or not, by their text."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {details.content: token for token, details in added.items()}

    def as_json(self) -> str:
        return str(self._tokenizer.to_str())
