import json
import subprocess
from array import array

import pytest

from tests.checkpoints import prompt_of, random_model
from tests.model.families.table import FAMILIES
from tests.server.running import eventually
from tests.storage.folders import BLOCK_BYTES
from tests.stores import free_port
from tierline import InputError
from tierline.storage.block_file import Image, name_of
from tierline.storage.remote.store import RemoteStore
from tierline.storage.store import Entry

pytestmark = pytest.mark.usefixtures("always_load")
SECRET = "TIERLINE_REMOTE_CACHE_SECRET"


def test_a_replica_with_other_kernels_gets_the_same_bits(make_store, replica):
    store = make_store()
    expected, _ = replica(None).ask()
    assert replica(store.url).ask() == (expected, 0)
    second = replica(f"unix://{store.socket}", kernel_target="scalar")
    assert second.ask() == (expected, 160)
    remote = second.stats.remote
    assert (remote.hit_tokens, remote.bytes_read) == (160, 5 * BLOCK_BYTES)
    assert (remote.bytes_written, remote.errors, remote.blocks > 0) == (0, 0, True)
    assert second.ask(cache_salt="tenant")[1] == replica(store.url, seed=1).ask()[1] == 0
    stored = b"".join(key + store.client.get(key) for key in store.client.keys("*"))
    assert array("i", prompt_of(161, 0)[:4]).tobytes() not in stored and b"tenant" not in stored


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_windows_and_states_are_shared(make_store, replica, tmp_path, family):
    random_model(**FAMILIES[family]).save_pretrained(tmp_path)
    url, cache = make_store().url, {"tokens_per_block": 8}
    first, second = (replica(url, tmp_path, cache=cache) for _ in range(2))
    expected, _ = first.ask()
    in_memory = first.llm.generate([prompt_of(161, 0)])[0].num_cached_tokens
    assert second.ask() == (expected, in_memory)
    assert second.stats.remote.hit_tokens == in_memory > 150


def test_ranks_each_keep_their_part(make_store, replica):
    store = make_store(password="hunter2")
    first = replica(store.url, tensor_parallel_size=2)
    expected, _ = first.ask()
    assert eventually(lambda: store.client.dbsize() == 10)
    assert first.ask() == (expected, 160) and expected == replica(None).ask()[0]


def test_the_disk_tier_comes_first_and_each_fills_the_other(make_store, replica, tmp_path):
    store, disk = make_store(), {"disk_cache_path": tmp_path, "disk_cache_size": "8MiB"}
    replica(store.url).ask()
    on_disk = replica(None, cache=disk)
    on_disk.ask(length=161), on_disk.llm.shutdown()
    for path in sorted(tmp_path.rglob("*.kv"))[:2]:
        path.unlink()
    both = replica(store.url, cache=disk)
    assert both.ask() == (replica(None).ask()[0], 160)
    assert (both.stats.disk.hit_tokens, both.stats.remote.hit_tokens) == (96, 64)
    store.client.flushall()
    assert (both.ask()[1], both.stats.disk.hit_tokens, store.client.dbsize()) == (160, 256, 5)


def test_a_hit_in_memory_keeps_a_block_young_in_the_store(make_store, replica):
    store = make_store()
    (one := replica(store.url)).ask()
    for key in store.client.keys("*"):
        store.client.restore(key, 0, store.client.dump(key), replace=True, idletime=1000)
    one.llm.generate([prompt_of(161, 0)])
    assert eventually(
        lambda: all(store.client.object("idletime", k) < 99 for k in store.client.keys("*"))
    )


def test_a_cluster(make_store, replica):
    flags = "--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"
    buses = free_port(), free_port()
    nodes = [make_store(*flags, "--cluster-port", bus) for bus in buses]
    for node, slots in zip(nodes, ((0, 8191), (8192, 16383)), strict=True):
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
    nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
    assert eventually(lambda: all(n.client.cluster("info")["cluster_state"] == "ok" for n in nodes))
    expected, _ = replica(nodes[0].url).ask(length=641)
    second = replica(nodes[1].url)
    assert second.ask(length=641) == (expected, 640) and second.stats.remote.blocks
    assert all(node.client.dbsize() for node in nodes)
    nodes[1].stop()
    assert second.ask(length=641)[0] == expected
    nodes[1].start()
    assert eventually(lambda: second.ask(length=641) == (expected, 640))


def test_tls(make_store, replica, tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out cert"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    flags = "--tls-cert-file", tmp_path / "cert", "--tls-key-file", tmp_path / "key"
    make_store(*flags, "--tls-port", port := free_port(), "--tls-auth-clients", "no")
    url = f"rediss://127.0.0.1:{port}"
    trusting = replica(f"{url}?ssl_ca_certs={tmp_path / 'cert'}")
    assert (trusting.ask()[1], trusting.ask()[1], replica(url).ask()[1]) == (0, 160, 0)
    other_name = f"rediss://localhost:{port}?ssl_ca_certs={tmp_path / 'cert'}"
    assert replica(other_name).ask()[1] == 0


def test_with_a_secret_a_writer_of_the_store_cannot_change_an_answer(
    make_store, replica, monkeypatch
):
    def forged(store):
        """Each value gets another's payload, under a checksum that is right but for the secret."""
        keys, image = sorted(store.client.keys("*")), Image(BLOCK_BYTES)
        payloads = [store.client.get(key)[-BLOCK_BYTES:] for key in keys]
        for key, payload in zip(keys, [*payloads[1:], payloads[0]], strict=True):
            image.payload[:] = bytearray(payload)
            image.seal(key.decode().rpartition(":")[2])
            store.client.set(key, image.content.tobytes())
        return set(keys)

    plain, guarded = make_store(), make_store()
    expected, _ = (one := replica(plain.url)).ask()
    plain_keys = forged(plain)
    assert one.ask()[0] != expected
    monkeypatch.setenv(SECRET, "a secret that is long enough")
    (one := replica(guarded.url)).ask()
    assert forged(guarded).isdisjoint(plain_keys)
    assert (one.ask(), one.stats.remote.errors, one.ask()) == ((expected, 0), 5, (expected, 160))
    monkeypatch.setenv(SECRET, " ")
    with pytest.raises(InputError, match="at least 16 characters"):
        replica(guarded.url)


@pytest.mark.parametrize("secret", [None, "sixteen letters!"])
def test_version_1_of_the_format_keeps_its_bytes(make_store, secret):
    store, image = make_store(), Image(4)
    image.payload[:] = 1, 2, 3, 4
    own = RemoteStore(store.url, None, secret)
    own.save_all([Entry(name_of(bytes(range(8)), bytes(range(32))), None)], [image])
    own.close()
    [key] = store.client.keys("*")
    value = store.client.get(key)
    assert value[:24] == b"TIERLINE\1\0\0\0\0\0\0\0\4\0\0\0\0\0\0\0" and value[96:] == b"\1\2\3\4"
    assert (key.decode()[:44], value[64:72].hex()) == {
        None: ("tierline:1:0001020304050607-0001020304050607", "2c7c96b0d17b4c37"),
        "sixteen letters!": ("tierline:1:0001020304050607-90a8139c4b61914a", "852042b17d9c2d1c"),
    }[secret]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("127.0.0.1:{port}?password=hunter2", "should be redis://"),
        ("http://:hunter2@127.0.0.1:{port}", "should be redis://"),
        ("redis://:hunter2/x@127.0.0.1:{port}", "%-escapes"),
        ("redis://:hunter2@127.0.0.1:{port}/#a", "white space"),
        ("unix://hunter2", "should be redis://"),
        ("redis://:hunter2@127.0.0.1:{port}?hunter2=1", "an option that the client does not know"),
        ("redis://:hunter2x@127.0.0.1:{port}", "refuses the user or the password"),
        ("redis://127.0.0.1:{port}", "refuses the user or the password"),
    ],
)
def test_a_bad_url_or_password_is_an_error_that_keeps_the_secret(make_store, replica, url, cause):
    with pytest.raises(InputError, match=cause) as failure:
        replica(url.format(port=make_store(password="hunter2").port))
    assert "hunter2" not in str(failure.value)


def test_no_error_or_sweep_repeats_a_password(make_store, tiny, tierline, tmp_path):
    url = make_store(password="hunter2").url
    wrong = tierline("config", f"--set=remote_cache_url=['{url}']")
    flags = "--load_format=dummy", "--num_requests=1", "--repeats=1"
    swept = tierline("bench", "-m", tiny, "sweep", *flags, f"--vary=remote_cache_url={url}")
    assert (wrong.status, swept.status) == (2, 0)
    files = (path.read_text() for path in tmp_path.rglob("*.*"))
    assert "hunter2" not in "".join([wrong.err, swept.out, swept.err, *files])


def test_reports_show_the_tier_and_no_secret(
    make_store, bench, tierline, monkeypatch, caplog, tmp_path
):
    store = make_store(password="hunter2")
    flags = "--remote_cache_url", store.url, "--num_requests=2", "--report_html=page.html"
    runs = [bench(*flags), bench(*flags), bench(*flags, "--cache_state=cold")]
    monkeypatch.setenv("TIERLINE_REMOTE_CACHE_PASSWORD", "hunter2")
    runs.append(bench(*flags, f"--remote_cache_url=redis://127.0.0.1:{store.port}"))
    tiers = [run.report["kv_cache"]["tiers"]["remote"] for run in runs]
    assert [bool(tier["hit_tokens"]) for tier in tiers] == [False, True, False, True]
    assert tiers[0]["url"] == f"redis://127.0.0.1:{store.port}" and tiers[0]["no_hit_reason"]
    assert len({run.report["output_digest"] for run in runs}) == 1
    page = (tmp_path / "page.html").read_text()
    assert "Remote Tier Hit Tokens" in runs[1].out and "&#34;Remote&#34;" in page
    shown = [json.dumps(runs[0].report), runs[0].out, runs[0].err, page, caplog.text]
    assert "hunter2" not in "".join([*shown, tierline("config", *flags[:2]).out])
