"""Whatever happens to the store costs hits, and nothing else."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import uuid

import pytest

from tests.checkpoints import prompt_of
from tests.server.running import eventually
from tierline import SamplingParams
from tierline.engine import remote_tier
from tierline.engine.remote_tier import RemoteTier
from tierline.storage.remote.store import RemoteStore


def recovers(one, expected):
    def hits():
        outputs, cached = one.ask()
        assert outputs == expected
        return cached == 160

    return eventually(hits)


def each_value(change):
    def damage(store):
        for key in store.client.keys("*"):
            change(store.client, key)

    return damage


FAULTS = {
    "flushed": lambda store: store.client.flushall(),
    "flipped": each_value(lambda client, key: client.setrange(key, 999, b"x")),
    "cut short": each_value(lambda client, key: client.set(key, client.get(key)[:50])),
    "another type": each_value(lambda client, key: (client.delete(key), client.lpush(key, "a"))),
    "another's": each_value(lambda client, key: client.set(key, client.get(min(client.keys())))),
    "restarted": lambda store: (store.stop(), store.start()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_store_that_loses_blocks_is_filled_again(make_store, replica, always_load, fault):
    one = replica((store := make_store()).url)
    expected, _ = one.ask()
    FAULTS[fault](store)
    outputs, cached = one.ask()
    assert outputs == expected and cached < 160 and recovers(one, expected)


def test_a_store_that_is_absent_at_start_up(make_store, replica, always_load, caplog):
    (store := make_store()).stop()
    one = replica(store.url)
    expected, _ = one.ask()
    assert "cannot reach" in caplog.text and one.stats.remote.dropped_writes == 5
    store.start()
    assert recovers(one, expected)


def test_a_full_store_still_gives_what_it_has(make_store, replica, always_load, caplog):
    one = replica((store := make_store()).url)
    expected, _ = one.ask()
    store.client.config_set("maxmemory", 1)
    assert (one.ask(1)[1], one.stats.remote.dropped_writes, one.ask()) == (0, 5, (expected, 160))
    assert caplog.text.count("cannot write a block") == 1


def test_a_frozen_store_is_not_waited_for(make_store, replica, always_load):
    one = replica((store := make_store()).url)
    expected, _ = one.ask()
    store.process.send_signal(signal.SIGSTOP)
    assert one.ask() == (expected, 0)
    store.process.send_signal(signal.SIGCONT)
    assert recovers(one, expected)


@pytest.fixture
def held_loads(monkeypatch):
    """They do not end until this is set."""
    released, load_all = threading.Event(), RemoteStore.load_all
    monkeypatch.setattr(
        RemoteStore, "load_all", lambda *given: released.wait() and load_all(*given)
    )
    yield released
    released.set()


def test_steps_go_on_during_a_load(make_store, replica, always_load, held_loads, monkeypatch):
    monkeypatch.setattr(remote_tier, "_LEAST_SECONDS", 30)
    one = replica(make_store().url)
    one.ask(), one.llm.reset_prefix_cache()
    loading = one.llm.generate_async(prompt_of(161, 0))
    assert eventually(lambda: one.stats.running)
    assert one.llm.generate([[1, 2]], SamplingParams(min_tokens=16))[0].finished
    assert not loading.finished
    held_loads.set()
    assert loading.result().num_cached_tokens == 160


def test_a_slow_load_is_given_up_and_then_not_tried(make_store, replica, held_loads, monkeypatch):
    monkeypatch.setattr(remote_tier, "_SECONDS_BETWEEN_TRIES", 1e9)
    one = replica(make_store().url)
    expected, _ = one.ask()
    assert one.ask() == (expected, 0) and not one.stats.counters.recomputed_remote_tokens
    held_loads.set()  # what comes late must not reach blocks that are in use again
    assert one.ask() == (expected, 0) and one.stats.counters.recomputed_remote_tokens == 160


def test_a_slow_store_is_tried_again_after_a_while(monkeypatch):
    class Quick:
        seconds, is_stuck = 0.0, False

    clock = [100.0]
    monkeypatch.setattr(remote_tier.time, "monotonic", lambda: clock[0])
    tier = RemoteTier(Quick(), lambda: True, 32)
    tier.computed(320, 10**9)
    assert tier.timed(remote_tier.Load(0, (), (), tuple(range(10)))).seconds == 2
    clock[0] += 1.5
    tier.loaded(0, 10)
    assert (tier.is_quicker(10, 320), tier.is_quicker(10, 640)) == (False, True)
    clock[0] += 31
    assert tier.is_quicker(10, 320)
    Quick.seconds = 0.2
    assert [tier.is_worth_asking(tokens) for tokens in (32, 32, 320)] == [True, False, True]


OVER_A_LINK = """
import subprocess, sys, time
from tierline import LLM, SamplingParams
from tierline.engine.remote_tier import RemoteTier

RemoteTier.is_quicker = lambda *_: True
llm = LLM(sys.argv[1], load_format="dummy", num_threads=1, remote_cache_url=sys.argv[2])

def ask():
    llm.reset_prefix_cache()
    [result] = llm.generate([list(range(200))], SamplingParams(seed=0, logprobs=2))
    return result.outputs, result.num_cached_tokens

expected, _ = ask()
STORE = "10.78.0.2 dev eth0"
for fault, cure in (
    ("ip link set eth0 down", "ip link set eth0 up"),
    (f"ip neigh replace {STORE} lladdr 02:00:00:00:00:09", f"ip neigh del {STORE}"),
    ("true", "true"),
):
    while ask() != (expected, 192):
        time.sleep(0.05)
    subprocess.run(fault.split(), check=True)
    assert ask() == (expected, 192 if fault == "true" else 0)
    subprocess.run(cure.split(), check=True)
"""


@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
def test_a_link_that_is_cut_or_loses_every_packet(tiny, make_store):
    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    names = [f"tierline-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"-n {names[0]} link add eth0 type veth peer eth0 netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.78.0.{number}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
        near, far = (("ip", "netns", "exec", name) for name in names)
        url = make_store(host="10.78.0.2", launcher=far).url
        subprocess.run(
            [*near, sys.executable, "-c", OVER_A_LINK, tiny, url], check=True, timeout=120
        )
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
