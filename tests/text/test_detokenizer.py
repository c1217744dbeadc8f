import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models

from tierline.text.detokenizer import Detokenizer, StopText
from tierline.text.tokenizer import Tokenizer
from tierline.weights.repository import Repository


@pytest.fixture(scope="module")
def byte_level(tiny):
    return Tokenizer(Repository(str(tiny)))


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    """As Llama 2 and Mistral have it: marked spaces, and a token for each byte of the rest."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁a", "b", "▁"]
    tokenizer = tokenizers.Tokenizer(
        models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True)
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    tokenizer.add_special_tokens(["<s>"])
    folder = tmp_path_factory.mktemp("pieces")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(Repository(str(folder)))


def pieces(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special=True)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@given(prompt=st.lists(st.integers(0, 258)), tokens=st.lists(st.integers(0, 258)))
def test_any_bytes_join_to_the_plain_decoding(byte_level, prompt, tokens):
    assert "".join(pieces(byte_level, prompt, tokens)) == byte_level.decode(tokens)


def test_a_character_is_never_split(byte_level):
    assert pieces(byte_level, [], byte_level.encode("a🍂")) == ["a", "", "", "", "🍂", ""]


@given(
    st.lists(st.sampled_from([[256], [257], [258], [259], [*"🍂".encode()], [*"é".encode()], [10]]))
)
def test_spaces_and_byte_runs_survive(sentence_piece, groups):
    tokens = [token for group in groups for token in group]
    assert "b" + "".join(pieces(sentence_piece, [257], tokens)) == sentence_piece.decode(
        [257, *tokens]
    )


@given(
    st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=2)
)
def test_settled_text_is_never_taken_back(parts, stops):
    text, shown = StopText(stops, keep_stop=False), ""
    for part in parts:
        if text.append(part):
            break
        assert text.settled().startswith(shown)
        shown = text.settled()
    whole = "".join(parts)
    ends = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
    assert text.text == whole[: min(ends)[1] if ends else None]
    assert text.text.startswith(shown)


@given(
    st.lists(
        st.tuples(st.sampled_from(["\ufffd", "é", "🍂"]), st.integers(0, 3), st.integers(1, 50))
    )
)
def test_long_runs_of_broken_characters_are_let_go(byte_level, runs):
    tokens = [t for text, lost, count in runs for t in byte_level.encode(text)[lost:] * count]
    assert "".join(pieces(byte_level, [], tokens)) == byte_level.decode(tokens)
    assert len(pieces(byte_level, [], byte_level.encode("é")[1:] * 500)[-1]) <= 32
