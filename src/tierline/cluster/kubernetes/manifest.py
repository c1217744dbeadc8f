"""The Kubernetes objects that run a command as a LeaderWorkerSet."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tierline.cluster import environment
from tierline.cluster.kubernetes.objects import (
    Object,
    as_yaml,
    from_secret,
    ingress_policy,
    literal,
    object_of,
    quoted,
    restricted_pod,
    service,
)
from tierline.cluster.launch.deployment import Deployment, Volume
from tierline.config.remote_url import PASSWORD_VARIABLE, SECRET_VARIABLE

_GPU = "nvidia.com/gpu"
LWS = "leaderworkerset.sigs.k8s.io"
_CACHE_SECRETS = {PASSWORD_VARIABLE: "cache-password", SECRET_VARIABLE: "cache-secret"}
_PROBE_SECONDS = 5
_FLUSH_SECONDS = 60  # for the disk tier and the ranks, once a server's requests have ended


@dataclass(frozen=True)
class Server:
    """What the leader's command serves."""

    port: int
    probe: str  # http, https, tcp or none
    health_path: str
    load_seconds: int
    drain_seconds: float

    @property
    def stop_seconds(self) -> int:
        return math.ceil(self.drain_seconds) + _FLUSH_SECONDS


@dataclass(frozen=True)
class PodOptions:
    image: str
    secret: str
    volumes: Sequence[Volume]
    join_seconds: int
    server: Server | None
    remote_tier: Literal["ours", "theirs"] | None = None  # theirs may need no secrets


def _launcher(job: Deployment, options: PodOptions) -> list[str]:
    launch = ["tierline", "launch", "--lws", "--ranks-per-node", str(job.ranks_per_node)]
    launch += ["--join-timeout", str(options.join_seconds)]
    if options.server:
        return [*launch, "--exit-when-done"]  # a server that has ended should start again
    if writable := next((v.path for v in options.volumes if not v.read_only), None):
        mark = hashlib.sha256(repr((job, options.image)).encode()).hexdigest()[:12]
        launch += ["--done-file", f"{writable.rstrip('/')}/.{job.name}-{mark}.done"]
    return launch


def probes(server: Server, join_seconds: int) -> dict[str, Any]:
    def failing_after(seconds: int) -> dict[str, Any]:
        request = {"port": server.port, "path": server.health_path, "scheme": server.probe.upper()}
        tcp = server.probe == "tcp"
        return {
            **({"tcpSocket": {"port": server.port}} if tcp else {"httpGet": request}),
            "periodSeconds": _PROBE_SECONDS,
            "timeoutSeconds": _PROBE_SECONDS,
            # The first failure may come at once, so it spans no time.
            "failureThreshold": math.ceil(seconds / _PROBE_SECONDS) + 1,
        }

    return {
        # The server listens only once every pod has joined and the model has loaded.
        "startupProbe": failing_after(join_seconds + server.load_seconds),
        "readinessProbe": failing_after(_PROBE_SECONDS),
        # A server that drains is unhealthy too, and must be left to finish.
        "livenessProbe": failing_after(server.stop_seconds),
    }


def _container(job: Deployment, options: PodOptions) -> dict[str, Any]:
    amounts = {
        "cpu": quoted(str(job.ranks_per_node * job.cpus_per_rank)),
        "memory": f"{job.mebibytes}Mi",
        **({_GPU: quoted(str(job.ranks_per_node))} if job.gpus else {}),
    }
    return {
        "name": "tierline",
        "image": quoted(options.image),
        "command": [*map(literal, _launcher(job, options)), quoted("--")],
        "args": list(map(literal, job.command)),
        "env": [
            from_secret(environment.TOKEN, options.secret, "token"),
            *(
                from_secret(variable, options.secret, key, optional=options.remote_tier == "theirs")
                for variable, key in (_CACHE_SECRETS.items() if options.remote_tier else ())
            ),
            *({"name": quoted(n), "value": literal(value)} for n, value in job.variables.items()),
        ],
        # Equal requests and limits earn whole cores under the static CPU manager.
        "resources": {"requests": amounts, "limits": dict(amounts)},
        "volumeMounts": [
            {"name": "shm", "mountPath": "/dev/shm"},
            *(
                {"name": f"shared-{index}", "mountPath": quoted(v.path), "readOnly": v.read_only}
                for index, v in enumerate(options.volumes)
            ),
        ],
    }


def pod_of(job: Deployment, options: PodOptions) -> dict[str, Any]:
    claims = (
        {"name": f"shared-{index}", "persistentVolumeClaim": {"claimName": quoted(volume.source)}}
        for index, volume in enumerate(options.volumes)
    )
    pod = restricted_pod(_container(job, options))
    # MPI and NCCL outgrow a container's own 64 MiB of shared memory.
    pod["volumes"] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}, *claims]
    if job.gpus:
        pod["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    if options.server:
        pod["terminationGracePeriodSeconds"] = options.server.stop_seconds
    return pod


def _templates(job: Deployment, options: PodOptions) -> dict[str, Any]:
    """Only the leader serves. A worker needs no probe, since it ends with its ranks or leader."""
    templates = {"workerTemplate": {"spec": pod_of(job, options)}}
    if options.server and options.server.probe != "none":
        leader = pod_of(job, options)
        leader["containers"][0] |= probes(options.server, options.join_seconds)
        templates["leaderTemplate"] = {"spec": leader}
    return templates


def leader_worker_set(job: Deployment, options: PodOptions, namespace: str | None) -> Object:
    template = {"size": job.nodes, "restartPolicy": "RecreateGroupOnPodRestart"}
    spec = {"replicas": 1, "startupPolicy": "LeaderCreated"}
    spec["leaderWorkerTemplate"] = template | _templates(job, options)
    version = "leaderworkerset.x-k8s.io/v1"
    group = object_of(version, "LeaderWorkerSet", job.name, namespace, spec=spec)
    # Spares a group while one of its pods is pending. The policy RecreateGroupAfterStart does the
    # same, but controllers before 0.9 refuse that.
    patience = {f"{LWS}/experimental-recreate-group-after-start": quoted("true")}
    group["metadata"]["annotations"] = patience
    return group


def lws_manifest(
    job: Deployment, options: PodOptions, namespace: str | None, exposed_port: int | None
) -> str:
    pods, services = {f"{LWS}/name": quoted(job.name)}, []
    rules: list[Object] = [{"from": [{"podSelector": {"matchLabels": pods}}]}]
    if exposed_port:
        rules.append({"ports": [{"port": exposed_port}]})
        leader = pods | {f"{LWS}/worker-index": quoted("0")}
        # The group's own name is that of its headless Service.
        services.append(service(f"{job.name}-api", namespace, leader, exposed_port, "http"))
    where = f" --namespace {namespace}" if namespace else ""
    comments = (
        "The pods join each other with a token. Make it once:",
        f"  kubectl create secret generic {options.secret}{where}"
        ' --from-literal=token="$(openssl rand -hex 32)"',
        "MPI's traffic is not authenticated. Only the NetworkPolicy keeps other pods out.",
    )
    policy = ingress_policy(job.name, namespace, pods, rules)
    return as_yaml(comments, [leader_worker_set(job, options, namespace), policy, *services])
