import json

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

from tests.checkpoints import SMOLLM
from tierline.server import grammars
from tierline.server.schemas import Function
from tierline.text.grammar import Vocabulary
from tierline.text.tokenizer import Tokenizer
from tierline.weights.repository import Repository


def allowed(guide):
    return [
        token for token in range(8 * len(guide.mask)) if guide.mask[token // 8] >> token % 8 & 1
    ]


def spelt(vocabulary, schema, end):
    """What the grammar makes of always taking the last token that it allows."""
    guide, text = vocabulary.guide(grammars.for_answer(schema)), b""
    twin = guide.fork()
    while (token := allowed(guide)[-1]) != end:
        assert guide.advance(token) is twin.advance(token, release_gil=True) is None
        assert guide.mask == twin.mask
        text += vocabulary.bytes_of(token)
    return json.loads(text)


def test_a_constant_may_look_like_a_special_token():
    vocabulary = Vocabulary(Tokenizer(Repository(SMOLLM)), 49152, {2})
    assert spelt(vocabulary, {"const": "<filename> é<|im_end|>"}, 2) == "<filename> é<|im_end|>"


@pytest.mark.parametrize("special", [False, True])
def test_tags_and_thoughts_in_a_sentencepiece_vocabulary(tmp_path, special):
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a"]
    made = tokenizers.Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True)
    )
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    names = {"</s>": True, "<think>": False, "<tool_call>": special, "</tool_call>": special}
    made.add_tokens(
        [AddedToken(name, special=own, normalized=False) for name, own in names.items()]
    )
    made.save(str(tmp_path / "tokenizer.json"))
    end, think, opening, closing = map(made.token_to_id, names)
    vocabulary = Vocabulary(Tokenizer(Repository(str(tmp_path))), 270, {end})
    assert spelt(vocabulary, {"const": ["a a", 1]}, end) == ["a a", 1]

    guide = vocabulary.guide(
        grammars.for_optional_calls([Function("f", strict=True)], None, vocabulary)
    )
    assert end in allowed(guide) and max(allowed(guide)) < 262
    call = [*b'\n{"name": "f", "arguments": {}}\n']
    for token in think, opening, *call, closing:
        assert guide.advance(token) is None
        assert (end in allowed(guide)) == (token in (think, closing))
