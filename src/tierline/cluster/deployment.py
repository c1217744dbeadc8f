"""Manifests and batch scripts for a command on several nodes."""

import hashlib
import io
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from tierline.cluster import environment

_MIB = 1 << 20
_GPU = "nvidia.com/gpu"
_WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"


@dataclass(frozen=True)
class Deployment:
    name: str
    nodes: int
    ranks_per_node: int
    cpus_per_rank: int
    memory: int  # of each node, in bytes
    variables: Mapping[str, str]
    command: Sequence[str]
    gpus: bool = False  # one for each rank

    @property
    def mebibytes(self) -> int:
        return -(-self.memory // _MIB)


class Volume(NamedTuple):
    source: str
    path: str
    read_only: bool


def _quoted(text: str) -> str:
    """So that `on` and `1e3` stay strings."""
    quoted: str = DoubleQuotedScalarString(text)
    return quoted


def _literal(text: str) -> str:
    """Kubernetes expands $(NAME), and reduces $$ to $."""
    return _quoted(re.sub(r"\$(?=[$(])", "$$", text))


def _container(
    job: Deployment, image: str, secret: str, volumes: Sequence[Volume]
) -> dict[str, Any]:
    launch = ["tierline", "launch", "--lws", "--ranks-per-node", str(job.ranks_per_node)]
    if writable := next((volume.path for volume in volumes if not volume.read_only), None):
        mark = hashlib.sha256(repr((job, image)).encode()).hexdigest()[:12]
        launch += ["--done-file", f"{writable.rstrip('/')}/.{job.name}-{mark}.done"]
    token = {"secretKeyRef": {"name": _quoted(secret), "key": "token"}}
    amounts = {
        "cpu": _quoted(str(job.ranks_per_node * job.cpus_per_rank)),
        "memory": f"{job.mebibytes}Mi",
        **({_GPU: _quoted(str(job.ranks_per_node))} if job.gpus else {}),
    }
    return {
        "name": "tierline",
        "image": _quoted(image),
        "command": [*map(_literal, launch), _quoted("--")],
        "args": list(map(_literal, job.command)),
        "env": [
            {"name": environment.TOKEN, "valueFrom": token},
            *({"name": _quoted(n), "value": _literal(value)} for n, value in job.variables.items()),
        ],
        # Equal requests and limits earn whole cores under the static CPU manager.
        "resources": {"requests": amounts, "limits": dict(amounts)},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": "shm", "mountPath": "/dev/shm"},
            *(
                {"name": f"shared-{index}", "mountPath": _quoted(v.path), "readOnly": v.read_only}
                for index, v in enumerate(volumes)
            ),
        ],
    }


def lws_manifest(
    job: Deployment,
    image: str,
    secret: str,
    volumes: Sequence[Volume],
    namespace: str | None,
    exposed_port: int | None,
) -> str:
    def metadata() -> dict[str, str]:
        return {
            "name": _quoted(job.name),
            **({"namespace": _quoted(namespace)} if namespace else {}),
        }

    def own_pods() -> dict[str, Any]:
        return {"matchLabels": {"leaderworkerset.sigs.k8s.io/name": _quoted(job.name)}}

    claims = (
        {"name": f"shared-{index}", "persistentVolumeClaim": {"claimName": _quoted(volume.source)}}
        for index, volume in enumerate(volumes)
    )
    pod: dict[str, Any] = {
        "automountServiceAccountToken": False,
        "securityContext": {"fsGroup": 1000, "fsGroupChangePolicy": "OnRootMismatch"},
        "containers": [_container(job, image, secret, volumes)],
        # MPI and NCCL outgrow a container's own 64 MiB of shared memory.
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}, *claims],
    }
    if job.gpus:
        pod["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    ingress: list[dict[str, Any]] = [{"from": [{"podSelector": own_pods()}]}]
    services = []
    if exposed_port:
        ingress.append({"ports": [{"port": exposed_port}]})
        leader = own_pods()["matchLabels"] | {_WORKER_INDEX: _quoted("0")}
        services.append(
            {
                "apiVersion": "v1",
                "kind": "Service",
                # The group's own name is that of its headless Service.
                "metadata": metadata() | {"name": _quoted(f"{job.name}-api")},
                "spec": {"selector": leader, "ports": [{"name": "http", "port": exposed_port}]},
            }
        )
    policy = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": metadata(),
        "spec": {
            "podSelector": own_pods(),
            "policyTypes": ["Ingress"],
            "ingress": ingress,
        },
    }
    group = {
        "apiVersion": "leaderworkerset.x-k8s.io/v1",
        "kind": "LeaderWorkerSet",
        "metadata": metadata(),
        "spec": {
            "replicas": 1,
            "startupPolicy": "LeaderCreated",
            "leaderWorkerTemplate": {
                "size": job.nodes,
                "restartPolicy": "RecreateGroupOnPodRestart",
                "workerTemplate": {"spec": pod},
            },
        },
    }
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 30  # folding a long string is the one way to alter it
    where = f" --namespace {namespace}" if namespace else ""
    text.write(
        "# The pods join each other with a token. Make it once:\n"
        f"#   kubectl create secret generic {secret}{where}"
        ' --from-literal=token="$(openssl rand -hex 32)"\n'
        "# MPI's traffic is not authenticated. Only the NetworkPolicy keeps other pods out.\n"
    )
    yaml.dump_all([group, policy, *services], text)
    return text.getvalue()


def slurm_script(
    job: Deployment,
    directives: Mapping[str, str | None],
    mpi: str,
    workdir: str | None,
    image: str | None,
    volumes: Sequence[Volume],
) -> str:
    """`directives` go into #SBATCH lines, which have no quoting, so they must be plain words."""
    every = {
        "job-name": job.name,
        "nodes": job.nodes,
        "ntasks-per-node": job.ranks_per_node,
        "cpus-per-task": job.cpus_per_rank,
        "mem": f"{job.mebibytes}M",
        # Not for each task: NCCL needs to see a rank's neighbours' GPUs.
        "gpus-per-node": job.ranks_per_node if job.gpus else None,
        **directives,
    }
    srun = ["srun", f"--mpi={mpi}", "--kill-on-bad-exit=1", f"--cpus-per-task={job.cpus_per_rank}"]
    if image:
        srun.append(f"--container-image={image}")
    if volumes:
        mounts = (f"{v.source}:{v.path}{':ro' if v.read_only else ''}" for v in volumes)
        srun.append(f"--container-mounts={','.join(mounts)}")
    if workdir:
        srun.append(f"--{'container-workdir' if image else 'chdir'}={workdir}")
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH --{name}={value}" for name, value in every.items() if value),
        "set -euo pipefail",
        *(f"export {name}={shlex.quote(value)}" for name, value in job.variables.items()),
        f"exec {shlex.join(srun)} \\",
        f"    tierline launch -- {shlex.join(job.command)}",
    ]
    return "\n".join(lines) + "\n"
