"""No drafter changes a token or a log-probability."""

import random
from array import array

import pytest

from tests.checkpoints import TINY, prompt_of, random_model, write_config, write_tokenizer
from tests.model.families.table import FAMILIES
from tierline import SamplingParams
from tierline.probe import Probe, runtime_of
from tierline.runtime import GenerationRequest
from tierline.text.grammar.compiler import Compiler, Guide, masks_of
from tierline.text.grammar.matcher import Source
from tierline.text.grammar.token_table import TokenTable

pytestmark = pytest.mark.usefixtures("free_drafts")
LOOKUP = {"decoding_type": "NGram"}
DEVICES = (
    "cpu",
    pytest.param("simulated gpu", marks=pytest.mark.large),
    pytest.param("cuda", marks=pytest.mark.gpu),
)
# Full attention, windows, the delta rule, Mamba-2 with experts, and latent attention.
KINDS = "llama", "gemma3_text", "qwen3_5_text", "granitemoehybrid", "deepseek_v3"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def save(family):
        random_model(**FAMILIES[family]).save_pretrained(folder := tmp_path_factory.mktemp(family))
        return write_tokenizer(folder)

    return {family: save(family) for family in KINDS}


class Fallible:
    """Knows every output, and gets some of it wrong."""

    def __init__(self, results, seed):
        self._texts = [r.prompt_token_ids + o.token_ids for r in results for o in r.outputs]
        self._random = random.Random(seed)

    def fill(self, drafts, prices):
        for draft in drafts:
            known, slip = draft.job.request.tokens.tolist(), self._random.choice([0, 0.2, 0.9])
            text = next(text for text in self._texts if text[: len(known)] == known)
            for token in [*text[len(known) :], 1, 2, 3][: self._random.randrange(12)]:
                if not draft.add((token + (self._random.random() < slip)) % 256, 0.9):
                    break

    def release(self, job):
        pass


def random_requests(generator):
    def params():
        choose = generator.choice
        return SamplingParams(
            max_tokens=generator.randint(1, 45),
            seed=generator.randrange(99),
            n=choose([1, 1, 2]),
            temperature=choose([0, 0.6, 1.3]),
            top_k=choose([0, 5]),
            top_p=choose([1, 0.8]),
            logprobs=choose([None, 0, 3]),
            prompt_logprobs=choose([None, None, 1]),
            repetition_penalty=choose([1, 1.4]),
            frequency_penalty=choose([0, 0.7]),
            stop_token_ids=choose([[], list(range(0, 250, 9))]),
            stop=choose([[], ["a", "e", "7"]]),
        )

    stem = prompt_of(20, 0)
    prompts = [
        stem[: generator.randrange(21)] + prompt_of(generator.randint(1, 9), n) for n in range(8)
    ]
    each = [params() for _ in prompts]
    return prompts, [
        p.model_copy(update={"min_tokens": min(p.max_tokens, 2 * n)}) for n, p in enumerate(each)
    ]


def answers(results):
    return [(result.outputs, result.prompt_logprobs) for result in results]


def counters_of(llm):
    return runtime_of(llm).stats().counters


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", KINDS)
def test_random_drafters_right_and_wrong(make_llm, folders, tmp_path, family, seed):
    generator = random.Random(seed)
    prompts, params = random_requests(generator)
    common = {"load_format": "auto", "block_size": 8, "max_seq_len": 80}
    common |= [
        {},
        {"compute_precision": "half"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "int8"},
    ][seed]
    expected = make_llm(folders[family], **common).generate(prompts, params)
    tiers = {"disk_cache_path": tmp_path, "disk_cache_size": "64MiB"}
    squeezed = {"kv_cache_config.max_tokens": 96, "host_cache_size": "4MiB"} if seed % 2 else {}
    with make_llm(
        folders[family], **common, **tiers, **squeezed, speculative_config=LOOKUP, max_num_tokens=40
    ) as llm:
        Probe(llm).engine.speculator.drafter = Fallible(expected, seed)
        assert answers(llm.generate(prompts, params)) == answers(expected)
        counters = counters_of(llm)
    assert 0 < counters.accepted_tokens < counters.draft_tokens

    # What it left in the cache is what a run without drafts would have left.
    longer = [result.prompt_token_ids + result.outputs[0].token_ids for result in expected]
    once = SamplingParams(max_tokens=2, temperature=0, logprobs=2)
    from_disk = make_llm(folders[family], **common, **tiers).generate(longer, once)
    assert sum(result.num_cached_tokens for result in from_disk) > 100
    assert answers(from_disk) == answers(make_llm(folders[family], **common).generate(longer, once))


def test_preemptions_amid_drafts(make_llm):
    prompts, params = (
        [prompt_of(9, n) for n in range(6)],
        SamplingParams(max_tokens=50, seed=1, ignore_eos=True),
    )
    expected = make_llm().generate(prompts, params)
    llm = make_llm(
        speculative_config=LOOKUP, kv_cache_config={"max_tokens": 96, "tokens_per_block": 8}
    )
    Probe(llm).engine.speculator.drafter = Fallible(expected, 0)
    assert answers(llm.generate(prompts, params)) == answers(expected)
    assert counters_of(llm).preemptions and counters_of(llm).accepted_tokens


@pytest.mark.parametrize("family", KINDS)
def test_a_draft_model_that_is_the_target_is_always_right(make_llm, folders, family):
    """So it must use the target's random numbers and penalties, and keep its own cache straight."""
    common = {
        "load_format": "auto",
        "block_size": 8,
        "quantization": "int8",
        "compute_precision": "half",
    }
    prompts, params = random_requests(random.Random(9))
    expected = make_llm(folders[family], **common).generate(prompts, params)
    drafter = {"model": str(folders[family]), "num_speculative_tokens": 4}
    llm = make_llm(folders[family], **common, speculative_config=drafter)
    assert answers(llm.generate(prompts, params)) == answers(expected)
    counters = counters_of(llm)
    assert counters.accepted_tokens == counters.draft_tokens > 50


@pytest.mark.parametrize("kind", ["NGram", "SA", "Self", "Draft_Target"])
def test_each_real_drafter(make_llm, folders, kind):
    prompts, params = random_requests(random.Random(5))
    expected = make_llm(folders["llama"], load_format="auto").generate(prompts, params)
    model = {"speculative_model": str(folders["qwen3_5_text"])} if kind == "Draft_Target" else {}
    llm = make_llm(
        folders["llama"], load_format="auto", speculative_config={"decoding_type": kind, **model}
    )
    for _ in range(2):
        assert answers(llm.generate(prompts, params)) == answers(expected)
    assert counters_of(llm).draft_tokens > 20
    assert counters_of(llm).accepted_tokens or model


def test_a_draft_model_with_fewer_tokens_a_short_context_and_a_tiny_cache(make_llm, tmp_path):
    (small := tmp_path / "small").mkdir(), (large := tmp_path / "large").mkdir()
    write_tokenizer(write_config(small, max_position_embeddings=48))
    write_tokenizer(write_config(large, vocab_size=TINY["vocab_size"] + 200))
    prompts = [[400, *prompt_of(20, n)] for n in range(6)]
    params = SamplingParams(max_tokens=60, seed=1, repetition_penalty=1.2, ignore_eos=True)
    size = {"kv_cache_memory_bytes": "100kB", "block_size": 8}
    llm = make_llm(large, **size, speculative_config={"model": str(small)})
    assert answers(llm.generate(prompts, params)) == answers(
        make_llm(large).generate(prompts, params)
    )
    assert counters_of(llm).draft_tokens


@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.xdist_group("ranks")
def test_ranks(make_llm, folders, layout):
    folder, (prompts, params) = folders["qwen3_5_text"], random_requests(random.Random(1))
    expected = make_llm(folder, load_format="auto").generate(prompts, params)
    llm = make_llm(
        folder, load_format="auto", speculative_config={"decoding_type": "Self"}, **{layout: 2}
    )
    assert answers(llm.generate(prompts, params)) == answers(expected)
    assert 0 < counters_of(llm).accepted_tokens < counters_of(llm).draft_tokens


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("make_torch_llm", DEVICES, indirect=True)
def test_pytorch(make_torch_llm, folders, family):
    """Its bits vary with the batch anyway, so only the tokens are compared."""
    prompts = [prompt_of(9 + n, n) for n in range(3)]
    params = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True, frequency_penalty=0.5)
    common = {"load_format": "auto", "dtype": "float32"}
    expected = make_torch_llm(folders[family], **common).generate(prompts, params)
    llm = make_torch_llm(folders[family], **common, speculative_config=LOOKUP)
    Probe(llm).engine.speculator.drafter = Fallible(expected, 0)
    assert answers(llm.generate(prompts, params)) == answers(expected)
    assert 0 < counters_of(llm).accepted_tokens < counters_of(llm).draft_tokens


def test_grammars(make_llm):
    item = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 99, "minimum": 0}}}
    item |= {"required": ["n"], "additionalProperties": False}
    source = Source(
        ["start: list"], {"list": {"type": "array", "items": item, "minItems": 6, "maxItems": 6}}
    )

    def guided(llm):
        runtime, model = runtime_of(llm), runtime_of(llm).model
        grammar = compiler.open(
            source, TokenTable.of(model.tokenizer, model.vocab_size, model.end_tokens)
        )
        first = masks_of(grammar.compile())
        params = model.complete(SamplingParams(max_tokens=99, n=3, seed=0, logprobs=1))
        guides = [Guide(grammar, choice, first) for choice in range(3)]
        generation = runtime.prepare(GenerationRequest(array("i", [7]), params, guides=guides))
        runtime.submit([generation])
        return generation.result(60)

    compiler = Compiler()
    try:
        expected = guided(make_llm())
        for is_fallible in False, True:
            llm = make_llm(speculative_config=LOOKUP)
            if is_fallible:
                Probe(llm).engine.speculator.drafter = Fallible([expected], 0)
            assert guided(llm).outputs == expected.outputs
            assert counters_of(llm).accepted_tokens > 20
    finally:
        compiler.close()
