import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.cluster.tools import CRD, needs_crd

SERVE = "tierline serve m --host=0.0.0.0"
AWKWARD = [
    *("a b", "it's", '"q"', "$HOME", "$(LWS_GROUP_SIZE)", "$$", "$$$(x)", "`id`", "a;b", "*", "\\"),
    *("on", "null", "1e3", "010", "", " x ", "a: b", "#c", "---", "l1\n#SBATCH --nodes=9\n", "\t"),
    *("--help", "--", "é✓😀", "\x1b[0m", "\u2028\x85", "long " * 100),
]


def as_kubernetes_expands(text):
    return re.sub(r"\$\$|\$\([^)]*\)", lambda match: "$" if match[0] == "$$" else "EXPANDED", text)


@pytest.fixture
def manifest(tierline):
    shape = "--nodes=2", "--ranks-per-node=4", "--cpus-per-rank=3", "--memory=10Gi", "--name=no"
    shared = "--volume=models:/models:ro", "--volume=results:/out dir", "--env=A=$(B) on"
    done = tierline("deploy", "lws", *shape, *shared, "--namespace=010", "--", "echo", *AWKWARD)
    assert done.status == 0, done.err
    return list(yaml.safe_load_all(done.out))


def test_a_server_is_exposed_on_its_leader(tierline, caplog):
    command = "--", "tierline", "serve", "m", "--host=0.0.0.0"
    done = tierline("deploy", "lws", "--expose=8000", *command)
    _, policy, service = yaml.safe_load_all(done.out)
    assert policy["spec"]["ingress"][1:] == [{"ports": [{"port": 8000}]}]
    assert service["spec"]["selector"]["leaderworkerset.sigs.k8s.io/worker-index"] == "0"
    assert (service["metadata"]["name"], caplog.text) == ("tierline-api", "")
    tierline("deploy", "lws", *command)
    assert "without --expose" in caplog.text


@pytest.fixture
def templates(tierline):
    """The specs of the leader's pod, if it has its own, and of a worker's."""

    def deploy(arguments):
        done = tierline("deploy", "lws", *arguments.split())
        assert done.status == 0, done.err
        both = next(yaml.safe_load_all(done.out))["spec"]["leaderWorkerTemplate"]
        return both.get("leaderTemplate", {}).get("spec"), both["workerTemplate"]["spec"]

    return deploy


def health(port, scheme):
    return {"httpGet": {"port": port, "path": "/health", "scheme": scheme}}


def seconds_of_failure(probe):
    return (probe["failureThreshold"] - 1) * probe["periodSeconds"]


@pytest.mark.parametrize(
    ("arguments", "check", "warning"),
    [
        (f"--expose=8000 -- {SERVE} --api-key a b", health(8000, "HTTP"), ""),
        (f"--expose=81 -- {SERVE} --port 81 --ssl_certfile c", health(81, "HTTPS"), ""),
        (f"--expose=8000 -- env A=b python -m {SERVE} --new-flag", health(8000, "HTTP"), ""),
        (f"--expose=81 -- {SERVE}", health(8000, "HTTP"), "the server's --port is 8000"),
        (f"-- /opt/bin/{SERVE}", health(8000, "HTTP"), "without --expose"),
        ("--expose=81 -- tierline serve --config c", {"tcpSocket": {"port": 81}}, "--probe http"),
        ("--expose=81 -- serve.sh", {"tcpSocket": {"port": 81}}, "--probe http"),
        ("--expose=81 --probe=https -- serve.sh", health(81, "HTTPS"), ""),
        (f"--expose=8000 --probe=none -- {SERVE}", None, ""),
        ("--expose=8000 -- tierline serve m", None, "cannot reach it on 127.0.0.1"),
        ("-- tierline serve --config c --port 81", None, "without --expose"),
        ("-- tierline bench throughput", None, ""),
    ],
)
def test_probes_ask_the_leader_as_its_server_answers(templates, caplog, arguments, check, warning):
    leader, worker = templates(arguments)
    assert warning in caplog.text and bool(warning) == bool(caplog.text)
    assert (leader is None) == (check is None)
    if leader:
        for kind in ("startup", "readiness", "liveness"):
            assert check.items() <= leader["containers"][0].pop(f"{kind}Probe").items()
        assert leader == worker


def test_probes_allow_for_a_slow_start_and_a_long_drain(templates):
    flags = "--expose=8000 --join-timeout=700 --load-timeout=9000 --volume=out:/out"
    leader, worker = templates(f"{flags} -- {SERVE} --shutdown-timeout=299.5")
    [container] = leader["containers"]
    assert seconds_of_failure(container["startupProbe"]) == 9700
    assert seconds_of_failure(container["readinessProbe"]) == 5
    assert seconds_of_failure(container["livenessProbe"]) == 360
    assert leader["terminationGracePeriodSeconds"] == worker["terminationGracePeriodSeconds"] == 360
    # A done file would keep a server that once ended from ever starting again.
    assert container["command"][5:] == ["--join-timeout", "700", "--exit-when-done", "--"]


def test_a_finished_benchmark_keeps_its_done_file(templates):
    _, pod = templates("--volume=out:/out --join-timeout=5 -- tierline bench throughput")
    assert pod["containers"][0]["command"][-2] == "/out/.tierline-5763c502dab5.done"


def test_pods_run_as_the_user_whose_home_the_image_has(templates):
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    [user] = set(re.findall(r"^USER (\d+)", dockerfile, re.MULTILINE))
    context = templates("true")[1]["securityContext"]
    assert context["runAsUser"] == context["fsGroup"] == int(user)


def test_the_script_passes_the_join_timeout_on(tierline):
    script = tierline("deploy", "slurm", "--join-timeout=90", "true").out
    assert script.endswith("tierline launch --join-timeout 90 -- true\n")


def test_the_manifest(manifest):
    group, policy = manifest
    template = group["spec"]["leaderWorkerTemplate"]
    [container] = template["workerTemplate"]["spec"]["containers"]
    assert group["metadata"].pop("annotations") == {
        "leaderworkerset.sigs.k8s.io/experimental-recreate-group-after-start": "true"
    }
    assert group["metadata"] == policy["metadata"] == {"name": "no", "namespace": "010"}
    assert template["size"] == 2
    assert container["command"][:5] == ["tierline", "launch", "--lws", "--ranks-per-node", "4"]
    assert container["command"][-2].startswith("/out dir/.no-")
    assert list(map(as_kubernetes_expands, container["args"])) == ["echo", *AWKWARD]
    assert container["env"][0]["valueFrom"] == {
        "secretKeyRef": {"name": "no-token", "key": "token"}
    }
    assert as_kubernetes_expands(container["env"][1]["value"]) == "$(B) on"
    assert container["resources"]["limits"] == {"cpu": "12", "memory": "10240Mi"}
    own = {"matchLabels": {"leaderworkerset.sigs.k8s.io/name": "no"}}
    assert policy["spec"]["podSelector"] == own
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own}]}]


@pytest.mark.parametrize(
    ("arguments", "gpus"),
    [
        ("-- tierline bench throughput --backend pytorch", True),
        ("-- tierline bench throughput --backend=PyTorch", True),
        ("-- tierline generate --set backend=pytorch", True),
        ("--gpus -- python script.py", True),
        ("--no-gpus -- tierline bench throughput --backend pytorch", False),
        ("-- tierline bench throughput --backend native", False),
    ],
)
def test_gpus(tierline, arguments, gpus):
    lws, slurm = (
        tierline("deploy", kind, "--ranks-per-node=4", *arguments.split()).out
        for kind in ("lws", "slurm")
    )
    pod = next(yaml.safe_load_all(lws))["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]
    [container] = pod["containers"]
    assert container["resources"]["limits"].get("nvidia.com/gpu") == ("4" if gpus else None)
    assert container["image"] == ("tierline:cuda" if gpus else "tierline:latest")
    assert {"name": "shm", "emptyDir": {"medium": "Memory"}} in pod["volumes"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert ("tolerations" in pod, "#SBATCH --gpus-per-node=4\n" in slurm) == (gpus, gpus)


def strict(schema):
    """As `kubectl --validate=strict` reads it: an unknown field is an error."""
    if not isinstance(schema, dict):
        return schema
    own = {key: strict(value) for key, value in schema.items()}
    closed = own.get("type") == "object" and "properties" in own
    return {"additionalProperties": False, **own} if closed else own


@needs_crd
def test_the_manifest_is_valid_under_the_crd(manifest, tierline):
    [version] = yaml.load(CRD.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    validator = jsonschema.Draft7Validator(strict(version["schema"]["openAPIV3Schema"]))
    validator.validate(manifest[0])
    validator.validate(next(yaml.safe_load_all(tierline("deploy", "lws", "--gpus", "true").out)))
    manifest[0]["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]["volume"] = []
    assert not validator.is_valid(manifest[0])


def test_the_script_passes_arguments_on_as_they_are(tierline, tmp_path):
    flags = "--nodes=2", "--ranks-per-node=4", "--time=1:00:00", "--workdir=/a b", "--env=A=$(id) '"
    script = tierline("deploy", "slurm", *flags, "--", "echo", *AWKWARD).out
    directives = script.partition("set -euo")[0]
    assert "#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=4\n" in directives
    assert "--nodes=9" not in directives
    show = "import json, os, sys; print(json.dumps([os.environ['A'], *sys.argv[1:]]))"
    (srun := tmp_path / "srun").write_text(f"#!{sys.executable}\n{show}")
    srun.chmod(0o755)
    seen = json.loads(subprocess.check_output(["/bin/bash", "-c", script], env={"PATH": tmp_path}))
    assert seen[0] == "$(id) '"
    assert seen[seen.index("--chdir=/a b") + 1 :] == ["tierline", "launch", "--", "echo", *AWKWARD]


@pytest.mark.parametrize(
    "arguments",
    [
        ("lws", "--name=Upper"),
        ("lws", "--secret=a\nb"),
        ("lws", "--volume=claim"),
        ("lws", "--volume=a:/x", "--volume=b:/x/"),
        ("lws", "--memory=32"),
        ("lws", "--env=TIERLINE_JOIN_TOKEN=x"),
        ("lws", "--join-timeout=0"),
        ("lws", "--load-timeout=60"),
        ("lws", "--probe=http"),
        ("slurm", "--partition=a\nreboot"),
        ("slurm", "--env=A;B=c"),
        ("slurm", "--volume=/a:/b"),
        ("slurm", "--nodes=0"),
    ],
)
def test_bad_flags(tierline, arguments):
    done = tierline("deploy", *arguments, "--", "true")
    assert (done.status, done.out) == (2, "")
    assert arguments[-1].partition("=")[0] in done.err


def test_a_command_that_needs_other_ranks_earns_a_warning(tierline, caplog):
    tierline("deploy", "slurm", "--nodes=2", "--", "tierline", "bench", "--tp", "8", "--pp=2")
    assert "needs tp x pp x cp = 16 ranks, but gets 2" in caplog.text


def test_a_stack_wires_its_replicas_to_its_cache(tierline):
    flags = "--replicas=3", "--cache-size=4GiB", "--name=on"
    done = tierline("deploy", "stack", *flags, "--", "tierline", "serve", "m")
    replicas, _, cache = (b for b in yaml.safe_load_all(done.out) if b["kind"] == "Deployment")
    [server], [store] = (b["spec"]["template"]["spec"]["containers"] for b in (replicas, cache))
    added = ["--host=0.0.0.0", "--port=8000", "--remote-cache-url=redis://on-cache:6379"]
    assert (replicas["spec"]["replicas"], server["command"][3:]) == (3, added)
    assert server["env"][0]["valueFrom"] == store["env"][0]["valueFrom"]
    assert store["args"][:4] == ["--maxmemory", str(4 << 30), "--maxmemory-policy", "allkeys-lru"]
    assert store["resources"]["limits"]["memory"] == "5632Mi" and "Autoscaler" not in done.out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-- tierline bench", "runs `tierline serve`"),
        ("--max-replicas=1 -- tierline serve m", "under --replicas"),
        ("--queue-target=1 -- tierline serve m", "needs --max-replicas"),
        ("--cache-image=a -- tierline serve m", "needs --cache-size"),
        ("--env=VLLM_API_KEY=hunter2 -- tierline serve m", "written into the manifest"),
        ("-- tierline serve m --host=127.0.0.1", "has to reach the server"),
        ("-- tierline serve m --api-key=hunter2", "written into the manifest"),
        ("-- tierline serve m --remote-cache-url=redis://:hunter2@a", "has a password"),
        ("--env=TIERLINE_REMOTE_CACHE_SECRET=hunter2 -- tierline serve m", "from the Secret"),
    ],
)
def test_a_stack_that_could_not_work_or_would_hold_a_secret_is_refused(tierline, arguments, cause):
    done = tierline("deploy", "stack", *arguments.split())
    assert done.status == 2 and cause in done.err and "hunter2" not in done.err + done.out
