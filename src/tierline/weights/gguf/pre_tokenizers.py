"""How text is split before byte-level BPE. A GGUF file only names its way."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces of the one before
    ignores_merges: bool = False  # whether a piece that is a token is taken whole
    composes: bool = False  # whether the text is first brought to NFC
    adds_bos: bool = False  # if the file does not say


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _by_words(numbers: str, letters: str = r"\p{L}") -> tuple[str]:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"(?i:{_CONTRACTIONS})|{_LEAD}[{letters}]+|{numbers}|{others}|\s*[\r\n]+|{_SPACES}",)


def _by_case(numbers: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}",)


_DEEPSEEK = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    rf"|\s*[\r\n]+|{_SPACES}",
)
_BY_NAMES = {
    "gpt-2 phi-2 granite-docling mellum": PreTokenizer((_GPT2,)),
    "olmo": PreTokenizer((_GPT2,), composes=True),
    "smollm starcoder refact": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2": PreTokenizer(_by_words(_DIGITS), True, adds_bos=True),
    "glm4 glm5 smaug-bpe": PreTokenizer(_by_words(_DIGITS), True),
    "dbrx chatglm-bpe": PreTokenizer(_by_words(_DIGITS)),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_by_words(_DIGIT), composes=True),
    "qwen35": PreTokenizer(_by_words(_DIGIT, r"\p{L}\p{M}"), composes=True),
    "tekken pixtral": PreTokenizer(_by_case(_DIGIT), True, adds_bos=True),
    "gpt-4o": PreTokenizer(_by_case(_DIGITS, f"(?i:{_CONTRACTIONS})?"), True),
    "deepseek-v3": PreTokenizer(_DEEPSEEK),
}
PRE_TOKENIZERS = {name: way for names, way in _BY_NAMES.items() for name in names.split()}
