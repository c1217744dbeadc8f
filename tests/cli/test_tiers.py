"""The tiers in the benchmark's reports, their settings, and `tierline cache`."""

import json
import shlex
from pathlib import Path

import pytest

from tests.checkpoints import TOKEN_BYTES
from tests.storage.folders import BLOCK_BYTES, block_files, bytes_on_disk, room_for
from tierline.probe import Probe
from tierline.storage.folder import Folder
from tierline.storage.tiers import DiskTier

FOLDER = Path("cache")
DISK = {"disk_cache_path": "cache", "disk_cache_size": "8MiB"}
HOST = {"host_cache_size": "1MiB"}
SMALL = {"cpu_kvcache_space_bytes": 160 * TOKEN_BYTES}


@pytest.fixture
def prepare(tierline, tiny):
    def make(prefixes=3, prefix=128, suffix=5, requests=9):
        shape = f"--num-prefixes={prefixes} --prefix-len={prefix} --suffix-len={suffix}"
        command = f"prepare-dataset --output=data.jsonl shared-prefix {shape} --output-len=3"
        done = tierline("bench", "-m", tiny, *shlex.split(command), f"--num-requests={requests}")
        assert done.status == 0, done.err
        return [json.loads(line) for line in Path("data.jsonl").read_text().splitlines()]

    return make


@pytest.fixture
def rotate(bench, prepare):
    """Three prefixes of four blocks, each used three times."""
    prepare()

    def run(cache, *flags):
        Path("cache.yaml").write_text(json.dumps({"kv_cache_config": cache}))
        done = bench("--dataset=data.jsonl", "--concurrency=1", "--config=cache.yaml", *flags)
        done.tiers = done.report and done.report["kv_cache"]["tiers"]
        return done

    return run


def contents(folder):
    return {f: (f.read_bytes(), f.stat().st_mtime_ns) for f in folder.rglob("*") if f.is_file()}


def test_shared_prefixes_rotate_and_do_not_depend_on_the_rest(prepare):
    rows = prepare()
    prompts = [tuple(row["input_ids"]) for row in rows]
    assert {(len(row["input_ids"]), row["output_tokens"]) for row in rows} == {(133, 3)}
    assert [prompt[:128] for prompt in prompts] == [prompt[:128] for prompt in prompts[:3]] * 3
    assert len({prompt[:128] for prompt in prompts}) == 3
    assert len({prompt[128:] for prompt in prompts}) == 9
    assert prepare(prefixes=1, suffix=0, requests=1)[0]["input_ids"] == list(prompts[0][:128])


def test_each_tier_saves_the_repeats_and_changes_no_output(rotate):
    neither, host = rotate(SMALL), rotate(SMALL | HOST)
    empty, warm = rotate(SMALL | DISK), rotate(SMALL | DISK)
    runs = neither, host, empty, warm
    assert len({run.report["output_digest"] for run in runs}) == 1
    hits = [[tier["hit_tokens"] for tier in run.tiers.values()] for run in runs]
    assert hits == [[0, 0, 0, 0], [0, 768, 0, 0], [0, 0, 768, 0], [0, 0, 1152, 0]]
    computed = [run.report["kv_cache"]["computed_prompt_tokens"] for run in runs]
    assert computed == [9 * 133 - sum(row) for row in hits]

    assert host.tiers["host"]["bytes_read"] == 24 * BLOCK_BYTES
    assert host.tiers["host"]["bytes_written"] == host.tiers["primary"]["evictions"] * BLOCK_BYTES
    assert empty.tiers["disk"]["bytes_written"] == 12 * BLOCK_BYTES
    assert (warm.tiers["disk"]["bytes_read"], warm.tiers["disk"]["bytes_written"]) == (
        36 * BLOCK_BYTES,
        0,
    )
    assert [run.tiers["disk"]["started"] for run in runs] == [None, None, "empty", "warm"]
    assert neither.tiers["host"]["blocks"] == neither.tiers["disk"]["blocks"] == 0
    text = " ".join(warm.out.split())
    for row in ("Host Tier: off", "Disk Tier Hit Tokens: 1152", "Started: warm (12 blocks)"):
        assert row in text


def test_the_iteration_log_ends_with_the_reports_figures(rotate):
    done = rotate(SMALL | HOST | DISK, "--iteration_log=log.jsonl")
    last = json.loads(Path("log.jsonl").read_text().splitlines()[-1])["kv_cache"]["tiers"]
    assert last["host"].items() <= done.tiers["host"].items()
    assert last["disk"].keys() >= {"blocks", "tokens", "bytes", "hit_tokens", "errors", "evictions"}


def test_warm_up_leaves_nothing_in_any_tier(rotate, prepare):
    prepare(requests=3)
    done = rotate(SMALL | HOST | DISK, "--warmup=10", "--num_requests=1")
    assert [tier["hit_tokens"] for tier in done.tiers.values()] == [0, 0, 0, 0]
    assert done.tiers["host"]["used_blocks"] == 0
    assert done.tiers["disk"]["bytes_written"] == 4 * BLOCK_BYTES


def test_a_cold_run_leaves_the_users_folder_alone(rotate):
    assert rotate(SMALL | DISK, "--cache_state=cold").tiers["disk"]["hit_tokens"] == 768
    assert not FOLDER.exists()
    rotate(SMALL | DISK)
    before = contents(FOLDER)
    disk = rotate(SMALL | DISK, "--cache_state=cold").tiers["disk"]
    assert (disk["started"], disk["scratch"], disk["hit_tokens"]) == ("empty", True, 768)
    assert contents(FOLDER) == before
    assert not list(Path().rglob("tierline-scratch-*"))


@pytest.mark.parametrize(
    ("cache", "tier", "reason"),
    [
        (HOST, "host", "the first tier never had to evict"),
        (DISK, "disk", "it started empty, and the other tiers served every repeated prefix"),
        (SMALL, "primary", "needed again; raise kv_cache_config.cpu_kvcache_space_bytes"),
        (SMALL | {"host_cache_size": BLOCK_BYTES}, "host", "raise kv_cache_config.host_cache_size"),
        (
            SMALL | DISK | {"disk_cache_size": room_for(1)},
            "disk",
            "kv_cache_config.disk_cache_size",
        ),
        (SMALL | HOST | {"enable_block_reuse": False}, "host", "enable_block_reuse is off"),
        (SMALL | DISK | {"secondary_offload_min_priority": 36}, "disk", "priority is under"),
    ],
)
def test_a_tier_without_hits_says_why(rotate, monkeypatch, cache, tier, reason):
    has = DiskTier.has  # made to wait for the writer, so that its pace plays no part
    monkeypatch.setattr(DiskTier, "has", lambda disk, key: disk.flush() or has(disk, key))
    done = rotate(cache)
    assert reason in done.tiers[tier]["no_hit_reason"]
    assert reason in done.out


def test_a_folder_of_another_model_and_prompts_that_share_nothing(rotate, prepare):
    rotate(DISK)
    prepare(requests=3)
    reason = rotate(DISK, "--set=seed=1").tiers["disk"]["no_hit_reason"]
    assert "other weights or settings only, and no two prompts start with the same" in reason


@pytest.mark.parametrize(
    ("host_blocks", "blocks", "winner"), [(100, 8, "max_tokens"), (3, 3, "host_cache_size")]
)
def test_max_tokens_caps_the_host_tier_too(rotate, caplog, host_blocks, blocks, winner):
    done = rotate({"max_tokens": 256, "host_cache_size": host_blocks * BLOCK_BYTES})
    assert (done.tiers["primary"]["blocks"], done.tiers["host"]["blocks"]) == (8, blocks)
    assert winner in done.tiers["host"]["limited_by"]
    assert f"so {winner} wins; to size the first tier alone, use" in caplog.text


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ({"host_cache_size": 100}, "less than one block, which is 32 tokens and 6,144 bytes"),
        ({"host_cache_size": "900TiB"}, "lower kv_cache_config.host_cache_size"),
        (DISK | {"disk_cache_size": 9000}, "less than one block, which is 6,144 bytes"),
        ({"disk_cache_path": "a"}, "needs kv_cache_config.disk_cache_size too"),
        ({"disk_cache_size": "1GiB"}, "needs kv_cache_config.disk_cache_path too"),
        (DISK | {"disk_cache_path": "data.jsonl/a"}, "Not a directory"),
        (DISK | {"disk_cache_path": "a\0b"}, "disk_cache_path cannot be"),
        (DISK | {"disk_cache_path": ""}, "disk_cache_path cannot be"),
    ],
)
def test_bad_sizes_and_paths(rotate, cache, message):
    done = rotate(cache)
    assert done.status == 2
    assert message in done.err
    assert "cache.yaml" in done.err


def test_lower_tiers_do_not_lengthen_a_context(rotate):
    cache = {"cpu_kvcache_space_bytes": 2 * BLOCK_BYTES, "host_cache_size": "1GiB"}
    for flags in ((), ("--max_seq_len=200",)):
        assert "tiers do not lengthen a context" in rotate(cache, *flags).err


@pytest.mark.parametrize(
    ("cache", "name"),
    [
        ({"secondary_offload_min_priority": 50}, "secondary_offload_min_priority"),
        (DISK | {"disk_cache_size": 0}, "disk_cache_path"),
        (DISK | {"enable_block_reuse": False}, "disk_cache_path"),
    ],
)
def test_a_setting_that_another_makes_idle_is_noticed(rotate, cache, name):
    assert list(rotate(cache).report["not_applied"]) == [f"kv_cache_config.{name}"]


def test_stats_verify_and_clear(tierline, rotate):
    rotate(DISK)
    rotate(DISK, "--set=seed=1", "--num_requests=1")
    stats = json.loads(tierline("cache", "stats", FOLDER, "--json").out)
    assert [group["blocks"] for group in stats["namespaces"]] == [4, 12]
    assert stats["bytes"] == room_for(16) >= bytes_on_disk(FOLDER)
    assert "16 blocks" in tierline("cache", "stats", Folder(FOLDER).root).out
    assert tierline("cache", "verify", FOLDER).status == 0

    (damaged := block_files(FOLDER)[0]).write_bytes(damaged.read_bytes()[:-1] + b"?")
    done = tierline("cache", "verify", FOLDER)
    assert done.status == 1
    assert f"{damaged.name}: its checksum does not match" in done.out
    assert tierline("cache", "verify", "--repair", FOLDER).status == 0
    assert "15 blocks checked, 0 damaged" in tierline("cache", "verify", FOLDER).out
    assert rotate(DISK).tiers["disk"]["errors"] == 0

    Folder(FOLDER / "tierline-scratch-killed").create()
    assert "Removed 15 blocks" in tierline("cache", "clear", FOLDER).out
    assert list(FOLDER.iterdir()) == []
    assert "0 blocks" in tierline("cache", "stats", FOLDER).out
    assert "Removed 0 blocks" in tierline("cache", "clear", FOLDER).out
    assert list(FOLDER.iterdir()) == []


def test_nothing_touches_files_that_are_not_ours(tierline, rotate):
    rotate(DISK)
    own = Folder(FOLDER)
    theirs = [place / "notes.kv" for place in (FOLDER, own.root, own.blocks)]
    for file in theirs:
        file.write_text("mine")
    (own.blocks / f"{'0' * 16}-{'0' * 64}.kv").symlink_to(theirs[0].absolute())
    rotate(DISK | {"disk_cache_size": room_for(1)})
    for command in (["verify", "--repair"], ["clear"]):
        assert tierline("cache", *command, FOLDER).status == 0
    assert [file.read_text() for file in theirs] == ["mine"] * 3


def test_clearing_a_folder_in_use_is_no_error(tierline, make_llm):
    llm = make_llm(kv_cache_config=DISK)
    for _ in range(2):
        assert llm.generate([1] * 40)[0].num_cached_tokens == 0
        Probe(llm).disk.flush()
        assert "Removed 1 blocks" in tierline("cache", "clear", FOLDER).out
        llm.reset_prefix_cache()
    assert Probe(llm).disk.store.counters.errors == 0


@pytest.mark.parametrize("command", ["stats", "verify", "clear"])
def test_a_missing_folder(tierline, command):
    done = tierline("cache", command, "nowhere")
    assert (done.status, Path("nowhere").exists()) == (2, False)
    assert "cannot use nowhere: No such file" in done.err
