"""`tierline launch --lws`, with a network namespace for each of two pods."""

import json
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from safetensors.numpy import load_file, save_file

from tests.cluster.processes import bench, endless
from tierline.cluster.kubernetes import join

TOKEN = "a token of the right length"
ADDRESSES = "10.77.0.1", "10.77.0.2"

# As a kubelet asks: with no key, and without checking the certificate.
PROBE = """
import http.client, ssl, sys
host, port, path = sys.argv[1:]
server = http.client.HTTPSConnection(host, int(port), context=ssl._create_unverified_context())
server.request("GET", path)
print("Status", server.getresponse().status)
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Pods:
    """Each also has its own host name, hosts file and /dev/shm."""

    def __init__(self, start, folder):
        self._start, self.hosts_file = start, folder / "hosts"
        self.names = [f"tierline-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
        self.publish_leader()

    def create(self):
        for name in self.names:
            ip("netns", "add", name)
        ip(
            "-n",
            self.names[0],
            "link",
            "add",
            "eth0",
            "type",
            "veth",
            "peer",
            "eth0",
            "netns",
            self.names[1],
        )
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", name, "link", "set", device, "up")

    def remove(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def publish_leader(self, known=True):
        self.hosts_file.write_text(f"127.0.0.1 localhost\n{ADDRESSES[0]} leader\n" if known else "")

    def start(self, index, *arguments, ranks=2, **options):
        launch = "tierline", "launch", "--lws", f"--ranks-per-node={ranks}"
        return self.run(index, *launch, *arguments, **options)

    def run(self, index, *command, mount=None, **variables):
        setup = [f"hostname pod-{index}", "mount -t tmpfs shm /dev/shm"]
        for source, target in [(self.hosts_file, "/etc/hosts"), *([mount] if mount else [])]:
            setup.append(shlex.join(["mount", "--bind", str(source), str(target)]))
        inside = "ip", "netns", "exec", self.names[index], "unshare", "--uts", "--ipc", "sh", "-ec"
        lws = {"LWS_LEADER_ADDRESS": "leader", "LWS_GROUP_SIZE": 2, "LWS_WORKER_INDEX": index}
        own = {**lws, "TIERLINE_JOIN_TOKEN": TOKEN, "UCX_TLS": None, **variables}
        return self._start(*inside, "; ".join([*setup, 'exec "$@"']), "sh", *command, **own)

    def both(self, *arguments, **options):
        return [self.start(index, *arguments, **options) for index in (0, 1)]

    def bytes_on_link(self):
        [link] = json.loads(ip("-n", self.names[1], "-s", "-j", "link", "show", "eth0"))
        return link["stats64"]["rx"]["bytes"]


@pytest.fixture
def pods(start, tmp_path):
    pods = Pods(start, tmp_path)
    try:
        try:
            pods.create()
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs iproute2 and the right to make network namespaces ({error})")
        yield pods
    finally:
        pods.remove()


def assert_all_fail(jobs, cause, seconds=10):
    for job in jobs:
        assert job.wait(seconds) != 0
        assert cause in job.output
        assert job.leaves_no_orphans()


@pytest.mark.parametrize("backend", ["native", pytest.param("pytorch", marks=pytest.mark.large)])
def test_two_pods_of_four_ranks_run_a_benchmark_once(pods, start, tiny, tmp_path, backend):
    # In float32, no greedy choice of this workload is near enough for the backends to differ.
    command = bench(tiny, "--warmup=0", "--dtype=float32", "--set=kv_cache_dtype=float32")
    assert start(*command, "--report_json=one.json").wait() == 0
    layout = "--tp=4", "--pp=2", f"--backend={backend}"
    arguments = "--done-file=done", *command, *layout, "--report_json=eight.json"
    pods.publish_leader(False)
    worker = pods.start(1, *arguments, ranks=4).wait_for("Joining")
    leader = pods.start(0, *arguments, ranks=4).wait_for("Waiting on port")
    time.sleep(1)
    assert not worker.family("hydra_pmi_proxy")
    pods.publish_leader()
    for job in (leader, worker):
        job.wait_for("This pod stays")
    one, eight = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("one", "eight"))
    assert eight["output_digest"] == one["output_digest"]
    assert [rank["host"] for rank in eight["ranks"]] == ["pod-0"] * 4 + ["pod-1"] * 4
    assert (eight["world_info"]["gpus_per_node"], eight["settings"]["backend"]) == (4, backend)
    # Each of four ranks sends the next stage 36 floats for every token.
    assert pods.bytes_on_link() > 4 * 36 * 4 * 16 * (128 + 63)

    # The pods stay without their ranks, and a new group does not run the benchmark again.
    written = (tmp_path / "eight.json").stat().st_mtime_ns
    for jobs in ([leader, worker], None):
        jobs = jobs or [job.wait_for("This pod stays") for job in pods.both(*arguments, ranks=4)]
        for job in jobs:
            assert len(job.family()) == 1
            job.process.terminate()
            assert job.wait(10) == 0
    assert (tmp_path / "eight.json").stat().st_mtime_ns == written


def test_a_wrong_token_starts_nothing_and_the_right_one_still_joins(pods):
    arguments = "--exit-when-done", "sh", "-c", "echo Token: ${TIERLINE_JOIN_TOKEN:-hidden}"
    leader = pods.start(0, *arguments)
    stranger = pods.start(1, *arguments, TIERLINE_JOIN_TOKEN="another token, long enough")
    assert_all_fail([stranger], "has another token", 60)
    leader.wait_for(f"Refused {ADDRESSES[1]}, which has a wrong token")
    assert len(leader.family()) == 1
    assert (pods.start(1, *arguments).wait(), leader.wait()) == (0, 0)
    assert "Token: hidden" in leader.output


def test_a_worker_does_not_trust_a_leader_without_the_token(pods, start):
    impostor = (
        "import socket; from tierline.cluster.transport.link import Link\n"
        "server = socket.create_server(('', 29600)); link = Link(server.accept()[0])\n"
        "link.send(bytes(32)); link.send(link.receive()[32:]); link.receive()"
    )
    start("ip", "netns", "exec", pods.names[0], sys.executable, "-c", impostor)
    assert_all_fail([pods.start(1, "true")], "has another token", 60)


@pytest.mark.parametrize(
    ("index", "cause"), [(0, "worker 1 did not join within 1 s"), (1, "the leader at leader:29600")]
)
def test_a_pod_that_stays_alone_names_who_is_missing(pods, index, cause):
    assert_all_fail([pods.start(index, "--join-timeout=1", "true")], cause, 60)


def test_an_interface_that_is_not_yet_marked_as_running(pods):
    device = "-n", pods.names[1], "link", "set", "eth0"
    ip(*device, "mode", "dormant", "state", "dormant")
    jobs = pods.both("--exit-when-done", "true")
    jobs[0].wait_for("has joined")
    time.sleep(1.5)
    ip(*device, "state", "up")
    assert [job.wait() for job in jobs] == [0, 0], jobs[0].output


def test_pods_that_disagree(pods):
    jobs = pods.start(0, "true"), pods.start(1, "true", ranks=3)
    assert_all_fail(jobs, "--ranks-per-node is 3 in worker 1 (pod-1), but 2 in the leader", 60)


def test_a_failed_command_ends_every_pod_with_its_status(pods):
    assert [job.wait() for job in pods.both("sh", "-c", "exit 7")] == [7, 7]


def test_a_killed_rank(pods, tiny):
    jobs = pods.both(*endless(tiny, "--tp=4"))
    jobs[0].wait_for("Loaded")
    jobs[1].rank(3).kill()
    assert_all_fail(jobs, "Error: rank 3 on pod-1 was killed by signal 9")


@pytest.mark.parametrize(
    ("index", "cause"), [(0, "leader:29600 has gone"), (1, "(pod-1) has gone")]
)
def test_a_killed_pod(pods, tiny, index, cause):
    jobs = pods.both(*endless(tiny, "--tp=4"))
    jobs[0].wait_for("Loaded")
    jobs[index].process.kill()
    assert_all_fail([jobs[1 - index]], cause)
    assert jobs[index].leaves_no_orphans()


def test_a_cut_link(pods, tiny):
    jobs = pods.both(*endless(tiny, "--tp=4"), TIERLINE_RANK_TIMEOUT=3)
    jobs[0].wait_for("Loaded")
    ip("-n", pods.names[1], "link", "set", "eth0", "down")
    assert_all_fail(jobs, "sent nothing for 3 seconds", 13)


def test_a_worker_that_is_told_to_stop_stops_the_command(pods, tiny, tmp_path):
    jobs = pods.both("--done-file=done", *endless(tiny, "--tp=4", "--report_json=report.json"))
    jobs[0].wait_for("Loaded")
    time.sleep(0.5)
    jobs[1].process.send_signal(signal.SIGTERM)
    assert [job.wait(10) for job in jobs] == [143, 143]
    assert json.loads((tmp_path / "report.json").read_text())["partial"]
    assert not (tmp_path / "done").exists()


def test_pods_that_are_deleted_one_by_one_signal_the_command_once(pods):
    script = "trap 'echo Heard' TERM; echo Ready; until [ -e drained ]; do sleep 0.1; done"
    leader, worker = pods.both("sh", "-c", script, ranks=1)
    leader.wait_for("Ready")
    worker.process.terminate()
    leader.wait_for("Heard")
    time.sleep(1.2)  # later than an echo of the first
    leader.process.terminate()
    time.sleep(0.5)
    assert pods.run(0, "touch", "drained").wait() == leader.wait(10) == worker.wait(10) == 0
    assert leader.output.count("Heard") == 1


def test_the_manifests_server_answers_its_probes(pods, start, tierline, tiny):
    openssl = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out cert"
    assert start(*openssl.split()).wait() == 0
    serve = "tierline", "serve", tiny, "--load-format=dummy", "--tp=2", "--host=0.0.0.0"
    guarded = "--port=8443", "--api-key=secret", "--ssl-certfile=cert", "--ssl-keyfile=key"
    manifest = tierline("deploy", "lws", "--nodes=2", "--expose=8443", *serve, *guarded).out
    group = next(yaml.safe_load_all(manifest))["spec"]["leaderWorkerTemplate"]
    containers = [
        group[f"{role}Template"]["spec"]["containers"][0] for role in ("leader", "worker")
    ]
    jobs = [pods.run(index, *c["command"], *c["args"]) for index, c in enumerate(containers)]
    jobs[0].wait_for("Serving")
    for kind in ("startup", "readiness", "liveness"):
        request = containers[0][f"{kind}Probe"]["httpGet"]
        assert request["scheme"] == "HTTPS"
        probe = sys.executable, "-c", PROBE, ADDRESSES[0], request["port"], request["path"]
        pods.run(1, *probe).wait_for("Status 200")
    jobs[0].process.terminate()
    assert [job.wait(20) for job in jobs] == [0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("none", None),
        ("missing", "pod-1 (rank 1): "),
        ("config", "on pod-1 (rank 1) differs from that on pod-0 (rank 0) in its config.json"),
        ("value", "on pod-1 (rank 1) differs from that on pod-0 (rank 0) in the values of model.n"),
    ],
)
def test_each_host_has_a_copy_of_the_checkpoint(pods, checkpoint, tmp_path, change, message):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    if change == "missing":
        (copy / "model.safetensors").unlink()
    elif change == "config":
        config = json.loads((copy / "config.json").read_text())
        (copy / "config.json").write_text(json.dumps({**config, "rms_norm_eps": 0.1}))
    elif change == "value":
        tensors = {
            name: values.copy() for name, values in load_file(copy / "model.safetensors").items()
        }
        tensors["model.norm.weight"][5] += 0.001
        save_file(tensors, copy / "model.safetensors")
    command = "--exit-when-done", "tierline", "bench", "-m", "checkpoint", "latency", "--tp=2"
    leader = pods.start(0, *command, ranks=1)
    worker = pods.start(1, *command, ranks=1, mount=(copy, checkpoint))
    assert (leader.wait(), worker.wait()) == ((2, 2) if message else (0, 0)), leader.output
    assert (message or "Loaded") in leader.output
    assert ("Loaded" in leader.output) == (message is None)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LWS_LEADER_ADDRESS": None}, "--lws needs LWS_LEADER_ADDRESS"),
        ({"LWS_WORKER_INDEX": 2}, "LWS_WORKER_INDEX is '2', but should be 0 to 1"),
        ({"TIERLINE_JOIN_TOKEN": "short"}, "a token of at least 16 characters"),
        ({"TIERLINE_RANK_TIMEOUT": "soon"}, "TIERLINE_RANK_TIMEOUT cannot be 'soon'"),
    ],
)
def test_a_bad_environment(start, variables, message):
    good = {"LWS_LEADER_ADDRESS": "127.0.0.1", "LWS_GROUP_SIZE": 2, "LWS_WORKER_INDEX": 1}
    job = start(
        "tierline", "launch", "--lws", "true", **good | {"TIERLINE_JOIN_TOKEN": TOKEN} | variables
    )
    assert job.wait() == 2
    assert message in job.output


def test_a_last_message_arrives_though_replies_are_unread():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        admitted = pool.submit(lambda: join.admit(server.accept()[0], TOKEN.encode()))
        worker = join.approach(socket.create_connection(server.getsockname()), TOKEN.encode())
        worker.tell(signals=[])
        admitted.result().tell(leaving=True)
        parting = pool.submit(join.part_from, [admitted.result()], end=143)
        assert [worker.hear(5), worker.hear(5)] == [{"leaving": True}, {"end": 143}]
        worker.link.close()
        parting.result()
