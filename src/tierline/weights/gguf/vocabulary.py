"""A GGUF file's vocabulary, as the tokenizer's files of the original checkpoint would have it."""

from enum import IntEnum
from functools import cached_property
from itertools import chain
from typing import Any

from tierline.errors import InputError, shown
from tierline.weights.gguf.keys import Keys
from tierline.weights.gguf.pre_tokenizers import PRE_TOKENIZERS

Json = dict[str, Any]

_SPACE = "\u2581"
_LONGEST_MERGED = 256  # characters
_MOST_CHARACTERS = 1 << 22  # Gemma's 262,144 tokens have under half as many
_CURE = "name the original model in the tokenizer setting"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A checkpoint may have several end tokens, and the converter keeps only some. These end a turn.
_ENDS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
_ENDS |= {"<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>"}
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class Vocabulary:
    def __init__(self, keys: Keys) -> None:
        self._all, self._keys = keys, keys.under("tokenizer.ggml")
        self._tokens = self._keys.listed("tokens", str) or []

    def __len__(self) -> int:
        return len(self._tokens)

    def generation_config(self) -> Json:
        ends = {self._number(role) for role in ("eos", "eot", "eom")}
        added = {self._tokens[number]: number for number in self._added}
        if "<|return|>" in added:
            added.pop("<|end|>", None)  # it ends only one message of gpt-oss's turn
        ends |= {number for token, number in added.items() if token in _ENDS}
        keys = self._all.under("general.sampling")
        config: Json = {name: keys.find(key, float) for name, key in _SAMPLING.items()}
        config = {name: round(value, 6) for name, value in config.items() if value is not None}
        ordered = sorted(end for end in ends if end is not None)
        return config | {"top_k": keys.find("top_k", int), "eos_token_id": ordered}

    def tokenizer_config(self) -> Json:
        keys, numbers = (
            self._all.under("tokenizer"),
            {n: self._number(r) for n, r in _ROLES.items()},
        )
        templates = {
            name: keys.find(f"chat_template.{name}", str)
            for name in keys.listed("chat_templates", str) or ()
        }
        named = {
            name: self._tokens[number] for name, number in numbers.items() if number in self._added
        }
        return named | {"chat_template": templates | {"default": keys.find("chat_template", str)}}

    def tokenizer(self) -> Json:
        """tokenizer.json"""
        kind = self._keys.require("model", str)
        if kind not in ("gpt2", "llama", "gemma4"):
            raise self._keys.error("model", f"names the unknown tokenizer {shown(kind)}; {_CURE}")
        parts, model, adds_bos = self._byte_level() if kind == "gpt2" else self._sentencepiece(kind)
        # Gemma 4's template writes it, though the converter asks for it to be added.
        if kind != "gemma4" and (stated := self._keys.find("add_bos_token", bool)) is not None:
            adds_bos = stated
        return parts | {
            "version": "1.0",
            "added_tokens": [
                self._added_token(number, model["vocab"], kind)
                for number in self._added
                if self._tokens[number] in model["vocab"]
            ],
            "post_processor": self._surrounding(adds_bos),
            "model": {"type": "BPE", **model},
        }

    @cached_property
    def _types(self) -> list[int]:
        """Some converters left marks as ordinary tokens."""
        types = list(self._keys.listed("token_type", int, len(self)) or [_Type.NORMAL] * len(self))
        marks = {self._number(role) for role in ("bos", "eos", "eot", "eom")}
        marks.update(number for number, token in enumerate(self._tokens) if token in _ENDS)
        for number in marks:
            if (
                number is not None
                and types[number] == _Type.NORMAL
                and self._tokens[number][:1] == "<"
            ):
                types[number] = _Type.CONTROL
        return types

    @cached_property
    def _added(self) -> dict[int, bool]:
        """The tokens that are matched whole, each with whether it is special."""
        kinds = _Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED
        each = enumerate(self._types)
        return {
            n: kind != _Type.USER_DEFINED for n, kind in each if kind in kinds and self._tokens[n]
        }

    def _number(self, role: str) -> int | None:
        """Some files mark a token as absent with a number that is too large."""
        number = self._keys.find(f"{role}_token_id", int)
        return number if number is not None and 0 <= number < len(self) else None

    def _numbered(self, tokens: list[str]) -> dict[str, int]:
        """Without the padding that the converter adds up to the embedding's size."""
        end = len(tokens)
        while end and self._types[end - 1] == _Type.UNUSED and tokens[end - 1].startswith("[PAD"):
            end -= 1
        return dict(zip(tokens[:end], range(end), strict=True))

    def _merges(self) -> list[str]:
        if (merges := self._keys.listed("merges", str)) is None:
            raise self._keys.error("merges", "is missing")
        return merges

    def _byte_level(self) -> tuple[Json, Json, bool]:
        name = self._keys.find("pre", str) or "default"
        if (way := PRE_TOKENIZERS.get(name)) is None:
            raise InputError(
                f"{self._keys.path} names the pre-tokenizer {shown(name)}, which Tierline does not"
                f" know; {_CURE}"
            )
        splits = [
            {
                "type": "Split",
                "pattern": {"Regex": pattern},
                "behavior": "Isolated",
                "invert": False,
            }
            for pattern in way.patterns
        ]
        spelling = {
            "type": "ByteLevel",
            "add_prefix_space": False,
            "trim_offsets": False,
            "use_regex": False,
        }
        parts = {
            "normalizer": {"type": "NFC"} if way.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, spelling]},
            "decoder": spelling,
        }
        model = {"vocab": self._numbered(self._tokens), "merges": self._merges()}
        return parts, model | {"ignore_merges": way.ignores_merges}, way.adds_bos

    def _sentencepiece(self, kind: str) -> tuple[Json, Json, bool]:
        # The converter respells runs of spaces that are tokens. Merging makes them all the same.
        vocab = self._numbered(
            [t if t.strip(" ") else t.replace(" ", _SPACE) for t in self._tokens]
        )
        merges = self._merges() if kind == "gemma4" else self._implied_merges(vocab)
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        spacing = None
        if self._keys.find("add_space_prefix", bool) is not False:
            if "[INST]" in vocab:  # Mistral's later tokenizers add no space after a special token
                spacing = {
                    "type": "Metaspace",
                    "replacement": _SPACE,
                    "prepend_scheme": "first",
                    "split": False,
                }
            else:
                normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        parts = {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": spacing,
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
        unknown = None if (number := self._number("unknown")) is None else self._tokens[number]
        model = {"vocab": vocab, "merges": merges, "unk_token": unknown}
        return parts, model | {"fuse_unk": True, "byte_fallback": True}, kind == "llama"

    def _implied_merges(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins any two neighbours that make a token, best score first."""
        if sum(map(len, vocab)) > _MOST_CHARACTERS:
            raise self._keys.error("tokens", f"has over {_MOST_CHARACTERS:,} characters")
        scores, types = (
            self._keys.listed("scores", float, len(self)) or [0.0] * len(self),
            self._types,
        )
        merged = [
            token
            for token, number in vocab.items()
            if len(token) <= _LONGEST_MERGED
            and (types[number] == _Type.NORMAL or not token.strip(_SPACE))
        ]
        # Gemma's runs of spaces are user-defined, and those come before all others, longest first.
        runs = sorted((t for t in merged if types[vocab[t]] != _Type.NORMAL), key=len, reverse=True)
        merged = sorted(
            (t for t in merged if types[vocab[t]] == _Type.NORMAL), key=lambda t: -scores[vocab[t]]
        )
        cuts = chain(
            ((run[:-at], run[-at:]) for run in runs for at in range(1, len(run))),
            ((token[:at], token[at:]) for token in merged for at in range(1, len(token))),
        )
        return [cut for cut in cuts if cut[0] in vocab and cut[1] in vocab]

    def _added_token(self, number: int, vocab: dict[str, int], kind: str) -> Json:
        token = self._tokens[number]
        # Phi-3's tokens for roles swallow the space after them, which the file does not say.
        is_phi = kind == "llama" and self._all.find("general.architecture", str) == "phi3"
        swallows = is_phi and token not in ("<unk>", "<s>", "<|endoftext|>")
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        return flags | {
            "id": vocab[token],
            "content": token,
            "rstrip": swallows,
            "special": self._added[number],
        }

    def _surrounding(self, adds_bos: bool) -> Json:
        def marks(role: str, is_added: bool | None) -> dict[str, int]:
            number = self._number(role)
            return {self._tokens[number]: number} if is_added and number is not None else {}

        before, after = marks("bos", adds_bos), marks("eos", self._keys.find("add_eos_token", bool))
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        starts, ends = (
            [{"SpecialToken": {"id": t, "type_id": 0}} for t in side] for side in (before, after)
        )
        return {
            "type": "TemplateProcessing",
            "single": [*starts, first, *ends],
            "pair": [first, second],
            "special_tokens": {
                t: {"id": t, "ids": [n], "tokens": [t]} for t, n in (before | after).items()
            },
        }
