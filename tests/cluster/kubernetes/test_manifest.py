"""What `deploy lws` writes, before a real API server. No kubelet runs, so no pod starts."""

import contextlib
import json
import secrets
import shutil
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request

import pytest
import yaml

from tests.cluster.processes import Started
from tests.cluster.tools import CRD, needs_crd
from tests.server.running import Server, eventually, serve
from tests.server.test_routers import get

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("kube-apiserver", "etcd", "openssl"))),
    reason="needs openssl, kube-apiserver and etcd (conda-forge: kubernetes-server etcd)",
)

SERVE = "--expose=8000 --volume=models:/models:ro -- tierline serve m --host=0.0.0.0"
DEPLOYMENTS = {
    "benchmark": "--nodes=2 --volume=out:/out --env=A=1 -- tierline bench throughput",
    "gpus": "--nodes=2 --ranks-per-node=4 -- tierline bench throughput --backend=pytorch",
    "server": f"--nodes=2 {SERVE}",
    "https": f"{SERVE} --ssl-certfile=/models/cert.pem",
    "script": "--expose=8000 --join-timeout=1000000 --load-timeout=1000000 -- serve.sh",
}
COLLECTIONS = {"NetworkPolicy": "networkpolicies"}


class Api:
    def __init__(self, port, token, certificate):
        self.url, self._token = f"https://127.0.0.1:{port}", token
        trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)

    def ask(self, path, body=None, method=None):
        """The status and text of the answer. Any warning fails the test."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        data = body and json.dumps(body).encode()
        try:
            answer = self._opener.open(
                urllib.request.Request(self.url + path, data, headers, method=method)
            )
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            assert "Warning" not in answer.headers, answer.headers["Warning"]
            return answer.status, answer.read().decode()

    def create(self, body, namespace=None):
        version, kind = body["apiVersion"], body["kind"]
        path = "/api/v1" if version == "v1" else f"/apis/{version}"
        path += f"/namespaces/{namespace}" if namespace else ""
        collection = COLLECTIONS.get(kind, f"{kind.lower()}s")
        return self.ask(f"{path}/{collection}?fieldValidation=Strict", body)

    def add(self, body, namespace=None):
        status, text = self.create(body, namespace)
        assert status == 201, text
        return json.loads(text)

    def wait_for(self, path, *servers):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and all(s.process.poll() is None for s in servers):
            with contextlib.suppress(OSError):
                if self.ask(path)[0] == 200:
                    return
            time.sleep(0.1)
        pytest.fail("\n".join([f"{path} never came", *(s.output[-2000:] for s in servers)]))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [own.getsockname()[1] for own in held]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    openssl = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem"
    openssl += " -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(openssl.split(), cwd=folder, check=True, capture_output=True)
    port, *of_etcd = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{own}" for own in of_etcd)
    etcd = f"""etcd --listen-client-urls={clients} --advertise-client-urls={clients}
        --listen-peer-urls={peers} --initial-advertise-peer-urls={peers}
        --initial-cluster=default={peers} --unsafe-no-fsync"""
    # With no endpoint to publish, the server may advertise a loopback address.
    apiserver = f"""kube-apiserver --etcd-servers={clients} --secure-port={port}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens.csv
        --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/24
        --service-account-issuer=https://127.0.0.1 --service-account-key-file=cert.pem
        --service-account-signing-key-file=key.pem"""
    with contextlib.ExitStack() as stack:
        servers = []
        for command in (etcd.split(), apiserver.split()):
            servers.append(Started(command, folder / f"{command[0]}.log", {}))
            stack.callback(servers[-1].clean_up)
        api = Api(port, token, folder / "cert.pem")
        api.wait_for("/readyz", *servers)
        yield api


@pytest.fixture
def namespace(api):
    """One that enforces the level `restricted`."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"generateName": "test-", "labels": labels}
    name = api.add({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})["metadata"][
        "name"
    ]
    api.add({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}, name)
    return name


@pytest.fixture
def deploy(tierline, namespace):
    def objects(arguments, kind="lws"):
        done = tierline("deploy", kind, f"--namespace={namespace}", *arguments.split())
        assert done.status == 0, done.err
        return list(yaml.safe_load_all(done.out))

    return objects


def pods_of(group):
    """As the controller would make them."""
    templates = group["spec"]["leaderWorkerTemplate"]
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name.lower()}, **template}
        for name, template in templates.items()
        if name.endswith("Template")
    ]


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_a_restricted_namespace_admits_the_pods_and_other_objects(api, namespace, deploy, name):
    group, *others = deploy(DEPLOYMENTS[name])
    made = [api.add(body, namespace) for body in [*pods_of(group), *others]]
    served = ["Pod", "Pod", "NetworkPolicy", "Service"]
    expected = served if "--expose" in DEPLOYMENTS[name] else served[1:3]
    assert [body["kind"] for body in made] == expected


@pytest.mark.parametrize("field", ["runAsNonRoot", "seccompProfile"])
def test_a_pod_without_one_of_the_restrictions_is_refused(api, namespace, deploy, field):
    for pod in pods_of(deploy(DEPLOYMENTS["server"])[0]):
        del pod["spec"]["securityContext"][field]
        status, text = api.create(pod, namespace)
        assert status == 403
        assert "violates PodSecurity" in text and field in text


@needs_crd
def test_the_groups_are_admitted_under_their_crd(api, namespace, deploy):
    api.add(yaml.load(CRD.read_text(), yaml.CSafeLoader))
    api.wait_for("/apis/leaderworkerset.x-k8s.io/v1/leaderworkersets")
    for name, arguments in DEPLOYMENTS.items():
        group = deploy(f"--name={name} {arguments}")[0]
        api.add(group, namespace)
    api.add(deploy(f"--nodes=2 {STACK}", "stack")[0], namespace)
    group["spec"]["leaderWorkerTemplate"]["leaderTemplate"]["spec"]["containers"][0]["probe"] = {}
    status, text = api.create(group, namespace)
    assert status == 400
    assert "unknown field" in text


STACK = "--cache-size=8GiB --max-replicas=9 -- tierline serve m"


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_restricted_namespace_admits_a_whole_stack(api, namespace, deploy, nodes):
    objects, pods = deploy(f"--nodes={nodes} {STACK}", "stack"), []
    for body in objects:
        if body["kind"] == "LeaderWorkerSet":
            pods += pods_of(body)
            continue
        api.add(body, namespace)
        if body["kind"] == "Deployment":
            pods.append({"apiVersion": "v1", "kind": "Pod", **body["spec"]["template"]})
    for pod in pods:
        pod["metadata"]["generateName"] = "pod-"
        api.add(pod, namespace)
    assert len(pods) == 2 + nodes
    labels = [pod["metadata"]["labels"].items() for pod in pods]
    for body in (body for body in objects if body["kind"] == "Service"):
        assert sum(body["spec"]["selector"].items() <= own for own in labels) == 1


def test_a_stacks_router_finds_a_replica_with_the_rights_that_it_is_given(
    api, namespace, deploy, start, tiny, tmp_path
):
    server, (port, metrics_port) = Server(start(*serve(tiny))), free_ports(2)
    objects = deploy(f"-- tierline serve m --port={server.address[1]}", "stack")
    replica, router = (body["spec"]["template"] for body in objects if body["kind"] == "Deployment")
    for body in objects:
        api.add(body, namespace)
    replica["metadata"]["name"] = "replica"
    pod = api.add({"apiVersion": "v1", "kind": "Pod", **replica}, namespace)
    pod["status"] |= {"phase": "Running", "podIP": "127.0.0.1"}
    pod["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
    path = f"/api/v1/namespaces/{namespace}"
    assert api.ask(f"{path}/pods/replica/status", pod, "PUT")[0] == 200
    account = f"{path}/serviceaccounts/{router['spec']['serviceAccountName']}/token"
    token = json.loads(api.ask(account, {"spec": {}})[1])["status"]["token"]
    config = {
        "clusters": [
            {"name": "a", "cluster": {"server": api.url, "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "a", "user": {"token": token}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    (tmp_path / "config").write_text(json.dumps(config))
    [container] = router["spec"]["containers"]
    words = [word.replace("$(NAMESPACE)", namespace) for word in container["args"]]
    words += "--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1"
    start(*container["command"], *words, f"--prometheus-port={metrics_port}", KUBECONFIG="config")
    assert eventually(lambda: b'"tiny"' in get(f"http://127.0.0.1:{port}/v1/models"))
