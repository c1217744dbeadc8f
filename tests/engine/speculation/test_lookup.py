from array import array

from tierline import SamplingParams
from tierline.core.request import Request
from tierline.engine.job import Job
from tierline.engine.speculation import lookup
from tierline.engine.speculation.drafter import Draft
from tierline.engine.speculation.estimates import Acceptance, Prices
from tierline.engine.speculation.lookup import Lookup
from tierline.probe import runtime_of


def job_with(text, scope=b""):
    request = Request(id(text), array("i", map(ord, text)), 999, frozenset({ord("$")}), root=scope)
    request.prompt_length = 1
    return Job(request, SamplingParams(), 0, None)


def guess(text, drafter=None, scope=b"", row=0, **options):
    defaults = {"shortest": 1, "longest": None, "prefers_oldest": False, "has_pool": True}
    draft = Draft(job_with(text, scope), 5, Acceptance())
    (drafter or Lookup(**defaults | options)).fill([draft], Prices(1, 1, row, 1))
    return "".join(map(chr, draft.tokens))


def test_the_longest_match_wins_and_then_the_latest():
    assert guess("abc12345 bc678 c9 abc") == "12345"
    assert guess("ab12345 ab67890 -ab") == "67890"
    assert guess("ab12345 ab67890 -ab", prefers_oldest=True) == "12345"
    assert guess("abc12345 bc67890 abc", longest=2) == "67890"


def test_a_repeat_goes_on_and_a_stop_token_ends_a_draft():
    assert guess("-abab") == "ababa"
    assert guess("ab1$234ab") == "1"


def test_a_match_may_be_too_short_or_too_unlikely():
    assert guess("xyz") == guess("ab12345 -ab", shortest=3) == ""
    assert guess("a12345 -a", row=0.5) == "1"  # which is only watched, and not run


def test_earlier_requests_serve_only_their_own_salt_until_they_are_dropped(monkeypatch):
    monkeypatch.setattr(lookup, "_POOL_TOKENS", 20)
    drafter = Lookup(1, None, False, True)
    drafter.release(job_with("the code is 47110", b"mine"))
    assert [guess("e is ", drafter, scope)[:4] for scope in (b"mine", b"yours", None)] == [
        "4711",
        "is i",
        "is i",
    ]
    for text in "a" * 20, "b" * 20:
        drafter.release(job_with(text, b"mine"))
    assert guess("e is ", drafter, b"mine") == "is is"


def test_salts_and_a_reset_reach_the_pool(make_llm, free_drafts):
    llm = make_llm(speculative_config={"method": "ngram", "prompt_lookup_min": 3})

    def accepted(salt):
        runtime_of(llm).reset_counters()
        llm.generate(
            [5, 6, 7], SamplingParams(max_tokens=40, seed=1, ignore_eos=True), cache_salt=salt
        )
        return runtime_of(llm).stats().counters.accepted_tokens

    assert [accepted("a"), accepted("b"), accepted("a")] == [0, 0, 36]
    llm.reset_prefix_cache()
    assert accepted("a") == 0
