import json

import pytest
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers

from tests.checkpoints import SMOLLM
from tests.text.chat.replies import reply_format
from tests.text.grammar.following import Follower, for_answer
from tierline.text.chat.grammar import reply_grammar
from tierline.text.tokenizer import Tokenizer
from tierline.weights.repository import Repository


def spelt(follower, schema):
    """What the grammar makes of always taking the last token that it allows."""
    follower.compile(for_answer(schema))
    return json.loads(follower.write(max))


def test_a_constant_may_look_like_a_special_token():
    follower = Follower(Tokenizer(Repository(SMOLLM)), 49152, 2)
    assert spelt(follower, {"const": "<filename> é<|im_end|>"}) == "<filename> é<|im_end|>"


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
    follower = Follower(Tokenizer(Repository(str(tmp_path))), 270, end)
    assert spelt(follower, {"const": ["a a", 1]}) == ["a a", 1]

    markers = {"<tool_call>": opening, "</tool_call>": closing} if special else {}
    form = reply_format(functions={"f": {}})
    allowed = follower.compile(reply_grammar(form, ["f"], None, False, markers))
    assert end in allowed and max(allowed) < 262
    call = [*b'\n{"name": "f", "arguments": {}}\n']
    for token in think, opening, *call, closing:
        assert (end in follower.advance(token)) == (token in (think, closing))
