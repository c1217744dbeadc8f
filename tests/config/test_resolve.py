import jsonschema
import pytest

from tierline import InputError, KvCacheConfig
from tierline.config.names import ALIASES
from tierline.config.resolve import CACHE_BYTES, from_file, from_mapping, from_text, resolve
from tierline.config.settings import Settings

GIB = 1 << 30


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments, encoding="utf-8"):
        (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
        later = [one for assignment in assignments for one in from_text(assignment)]
        return resolve([*from_file(tmp_path / "a.yaml"), *later])

    return load


def test_one_nested_key_leaves_its_siblings(load):
    config = load("kv_cache_config:\n  max_tokens: 64\n", "kv_cache_config.tokens_per_block=16")
    assert config.settings.kv_cache_config == KvCacheConfig(max_tokens=64, tokens_per_block=16)
    assert config.origin("kv_cache_config.max_tokens").endswith("a.yaml:2")
    assert config.origin("kv_cache_config.tokens_per_block") == "--set"
    assert config.origin("kv_cache_config.enable_block_reuse") == "default"


def test_free_form_blocks_merge_too(load):
    config = load("model_kwargs: {a: 1, b: {c: 2}}", "model_kwargs.b.d=3")
    assert config.settings.model_kwargs == {"a": 1, "b": {"c": 2, "d": 3}}


def test_null_turns_cuda_graphs_off_and_is_otherwise_the_default(load):
    config = load("cuda_graph_config: null\nkv_cache_config:\nmax_batch_size: null\ndtype:")
    assert config.settings == Settings(cuda_graph_config=None)
    again = load("cuda_graph_config: null", "cuda_graph_config.enable_padding=true")
    assert again.settings.cuda_graph_config.enable_padding


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(load, encoding, newline):
    text = "---\n# é\n\nkv_cache_config:\n\xa0\xa0enable_block_reuse: no  \ndtype: FP16\n---\n"
    settings = load(text.replace("\n", newline), encoding=encoding).settings
    assert (settings.kv_cache_config.enable_block_reuse, settings.dtype) == (False, "float16")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1GiB", GIB),
        ("512MB", 512_000_000),
        ("1.5 gib", 3 << 29),
        ("2Gi", 2 * GIB),
        ("1e6", 10**6),
        ("1_000", 1000),
    ],
)
def test_sizes_take_units(load, text, size):
    assert load(f"kv_cache_memory_bytes: {text}").value(CACHE_BYTES) == size


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{new}: &{new} [{','.join([f'*{old}'] * 9)}]\n"
    for old, new in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "\nmax_bach_size: 1",
            r":2: unknown setting 'max_bach_size'; did you mean max_batch_size\?",
        ),
        ("kv_cache_config:\n  max_token: 1", r":2: .* did you mean kv_cache_config.max_tokens\?"),
        ("enable_block_reuse: true", "did you mean kv_cache_config.enable_block_reuse"),
        ("max_batch_size: 0", ":1: max_batch_size cannot be 0: it should be greater than 0"),
        ("max_batch_size: true", "cannot be True"),
        ("max_batch_size: 1.5", "cannot be 1.5"),
        ("block_size: 24", "tokens_per_block cannot be 24: .*power of two"),
        ("kv_cache_memory_bytes: lots", "512MB"),
        ("kv_cache_memory_bytes: -1", "cannot be -1"),
        ("kv_cache_config: 5", "must be a block of settings"),
        (
            "cuda_graph_config:\n  batch_sizes: [1, 2]\n  max_batch_size: 8",
            "should equal the largest",
        ),
        (
            "cuda_graph_config:\n  batch_sizes: [1, x]",
            ":2: cuda_graph_config.batch_sizes cannot be 'x'",
        ),
        ("max_seq_len: 8\nmax_model_len: 9", ":2: max_seq_len is set to both 8 and 9"),
        ("dtype: auto\ndtype: half", ':2: not valid YAML: found duplicate key "dtype"'),
        ("kv_cache_config:\n\tmax_tokens: 1", ":2: not valid YAML: a tab"),
        ("- 1", "must be a mapping"),
        ("a: 1\n---\nb: 2", ":3: a second document"),
        ("model: !!python/object/apply:os.getcwd []", "tag"),
        ("seed: !!int x", "not valid YAML"),
        ("seed: \0", "not valid YAML"),
        ("a: " + "[" * 5000, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        (BOMB, "limit of 20,000 values"),
        ("#" * 200_000, "limit of 131,072 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_gets_its_place_and_cause(load, text, message):
    with pytest.raises(InputError, match=f"a.yaml.*{message}"):
        load(text)


def test_a_legacy_encoding_is_named(load):
    with pytest.raises(InputError, match=r"a\.yaml:2: this line is not UTF-8"):
        load("\nmodel: café", encoding="cp1252")


@pytest.mark.parametrize(
    ("text", "size"), [("", 4 * GIB), ("0", 4 * GIB), ("2", 2 * GIB), (" 0.5 ", GIB // 2)]
)
def test_the_variable_is_the_fields_default(monkeypatch, text, size):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", text)
    assert KvCacheConfig().cpu_kvcache_space_bytes == resolve([]).value(CACHE_BYTES) == size
    assert (resolve([]).origin(CACHE_BYTES) == "default") == (size == 4 * GIB)
    assert resolve(from_text(f"{CACHE_BYTES}=1MiB")).value(CACHE_BYTES) == 1 << 20


@pytest.mark.parametrize("text", ["-1", "lots", "nan", "inf"])
def test_a_bad_variable_is_an_error(monkeypatch, text):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", text)
    with pytest.raises(InputError, match=f"VLLM_CPU_KVCACHE_SPACE cannot be '{text}'"):
        resolve([])


def test_objects_and_aliases_merge():
    given = {"kv_cache_config": KvCacheConfig(max_tokens=64), "block_size": 16, "max_model_len": 9}
    settings = resolve(from_mapping(given, "here")).settings
    assert settings == Settings(
        max_seq_len=9, kv_cache_config={"max_tokens": 64, "tokens_per_block": 16}
    )


@pytest.mark.parametrize("alias", ALIASES)
def test_every_alias_reaches_a_setting(alias):
    assert from_mapping({alias: None}, "here")[0].name == ALIASES[alias]


def test_the_schema_takes_good_files_and_refuses_bad_ones():
    schema = Settings.model_json_schema()
    jsonschema.validate({"kv_cache_config": {"cpu_kvcache_space_bytes": "1GiB"}}, schema)
    jsonschema.validate(resolve([]).as_json(), schema)
    for bad in ({"max_bach_size": 1}, {"max_batch_size": 0}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(bad, schema)


def test_environment_overrides_stay_out_of_reports(load):
    assert load("env_overrides: {HF_TOKEN: secret}").as_json()["env_overrides"] == {
        "HF_TOKEN": None
    }


def test_one_error_lists_every_key_in_order(load, tmp_path):
    text = (
        "kv_cache_config:\n  dtype: nvfp4\n  max_token: 3\nenable_attention_dp: true\n"
        "lora_config:\n  max_loras: 1\nflavour: mint\npp_partition: [a, b]\n"
        "moe_config: 3\nmax_seq_len: 8\nmax_model_len: 9\nkv_cache_memory_bytes: lots\n"
    )
    with pytest.raises(InputError) as failure:
        load(text, "max_batch_size=0")
    heading, *lines = str(failure.value).replace(f"{tmp_path}/", "").splitlines()
    assert heading == "9 settings cannot be used:"
    assert [" ".join(line.split()[:2]) for line in lines] == [
        "a.yaml:2: kv_cache_config.dtype",
        "a.yaml:3: unknown",
        "a.yaml:5: lora_config",
        "a.yaml:7: unknown",
        "a.yaml:8: pp_partition",
        "a.yaml:9: moe_config",
        "a.yaml:11: max_seq_len",
        f"a.yaml:12: {CACHE_BYTES}",
        "--set: max_batch_size",
    ]


def test_settings_that_conflict_are_listed_together_too(load):
    with pytest.raises(
        InputError, match=r"(?s)^2 settings.*:1: pp_partition.*:2: .*disk_cache_size"
    ):
        load("pp_partition: [1, 1]\ndisk_cache_size: 1GiB")


def test_a_long_list_of_errors_is_cut(load):
    with pytest.raises(InputError, match=r"(?s)^200 settings .*'key49'\n  and 150 more$"):
        load("".join(f"key{number}: 1\n" for number in range(200)))


def test_a_later_source_can_replace_a_refused_value(load):
    text = "kv_cache_config: {dtype: nvfp4}\nspeculative_config: {max_draft_len: 1}"
    config = load(text, "kv_cache_dtype=auto", "speculative_config=null")
    assert config.settings == Settings()


def test_old_spellings_mean_what_the_new_ones_do(load):
    old = """
kv_cache_free_gpu_memory_fraction: 0.7
tp_size: 2
pytorch_backend_config:
  use_cuda_graph: true
  cuda_graph_padding_enabled: false
  cuda_graph_batch_sizes: [1, 3]
  moe_max_num_tokens: 48
  kv_cache_dtype: float32
  print_iter_log: true
kv_cache_config:
  tokens_per_block: 8
"""
    config = load(old)
    assert config.settings == Settings(
        tensor_parallel_size=2,
        print_iter_log=True,
        cuda_graph_config={"enable_padding": False, "batch_sizes": [1, 3]},
        moe_config={"max_num_tokens": 48},
        kv_cache_config={
            "free_gpu_memory_fraction": 0.7,
            "dtype": "float32",
            "tokens_per_block": 8,
        },
    )
    assert config.origin("moe_config.max_num_tokens").endswith("a.yaml:8")
    assert config.not_applied() == {}


def test_an_empty_block_does_not_undo_an_alias_in_the_same_file(load):
    assert load("block_size: 8\nkv_cache_config:\n").settings.kv_cache_config.tokens_per_block == 8
