"""The Kubernetes objects of a whole service: replicas, a router, a shared cache, an autoscaler."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tierline.cluster.kubernetes.manifest import (
    LWS,
    PodOptions,
    Server,
    leader_worker_set,
    pod_of,
    probes,
)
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
from tierline.cluster.launch.deployment import Deployment

_CACHE_PORT, _ROUTER_METRICS_PORT = 6379, 29000
_NAME, _PART = "app.kubernetes.io/instance", "app.kubernetes.io/component"
_NOTICE_SECONDS = 5  # for the router and the Service to stop sending to a pod that is to end
_MIB = 1 << 20


@dataclass(frozen=True)
class StackOptions:
    """Each is a flag of the same name."""

    namespace: str | None
    replicas: int
    max_replicas: int | None
    queue_target: int
    policy: str
    cache_size: int | None
    cache_image: str
    monitoring_namespace: str


class Stack:
    def __init__(
        self, job: Deployment, pods: PodOptions, server: Server, own: StackOptions
    ) -> None:
        self._job, self._pods, self._server, self._own = job, pods, server, own

    def manifest(self) -> str:
        own, keys = self._own, ["token"] if self._job.nodes > 1 else []
        keys += ["cache-password", "cache-secret"] if own.cache_size else []
        where = f" --namespace {own.namespace}" if own.namespace else ""
        values = "".join(f' --from-literal={key}="$(openssl rand -hex 32)"' for key in keys)
        making = f"  kubectl create secret generic {self._pods.secret}{where}{values}"
        comments = ["The pods need this Secret. Make it once:", making] if keys else []
        comments.append(f"Clients use the Service {self._job.name}-api, which any pod may reach.")
        cache = self._cache(own.cache_size) if own.cache_size else ()
        return as_yaml(comments, [*self._replicas(), *self._router(), *cache])

    def _object(self, version: str, kind: str, part: str, **fields: object) -> Object:
        name = f"{self._job.name}-{part}" if part else self._job.name
        return object_of(version, kind, name, self._own.namespace, **fields)

    def _labels(self, part: str) -> Object:
        return {_NAME: quoted(self._job.name), _PART: part}

    def _from(self, *parts: str) -> list[Object]:
        return [{"podSelector": {"matchLabels": self._labels(part)}} for part in parts]

    def _policy(self, part: str, pods: Object, rules: list[Object]) -> Object:
        return ingress_policy(f"{self._job.name}-{part}", self._own.namespace, pods, rules)

    def _scraped(self, port: int) -> Object:
        return {"prometheus.io/scrape": quoted("true"), "prometheus.io/port": quoted(str(port))}

    def _monitors(self) -> Object:
        labels = {"kubernetes.io/metadata.name": quoted(self._own.monitoring_namespace)}
        return {"namespaceSelector": {"matchLabels": labels}}

    def _deployment(self, name: str, part: str, pod: Object, port: int | None = None) -> Object:
        """`port` is where it has metrics."""
        metadata = {"labels": self._labels(part)} | (
            {"annotations": self._scraped(port)} if port else {}
        )
        spec = {"replicas": 1, "selector": {"matchLabels": self._labels(part)}}
        spec["template"] = {"metadata": metadata, "spec": pod}
        return self._object("apps/v1", "Deployment", name, spec=spec)

    def _with_additions(self, pod: Object) -> Object:
        [container] = pod["containers"]
        container["lifecycle"] = {"preStop": {"sleep": {"seconds": _NOTICE_SECONDS}}}
        pod["terminationGracePeriodSeconds"] = self._server.stop_seconds + _NOTICE_SECONDS
        return pod

    def _single_pods(self, job: Deployment) -> Object:
        """A server starts the ranks of one node by itself."""
        pod = pod_of(job, self._pods)
        [container] = pod["containers"]
        container |= {"command": container.pop("args"), "env": container["env"][1:]}
        container |= probes(self._server, join_seconds=0)
        return self._deployment("", "replica", self._with_additions(pod), self._server.port)

    def _groups(self, job: Deployment) -> Object:
        group = leader_worker_set(job, self._pods, self._own.namespace)
        templates = group["spec"]["leaderWorkerTemplate"]
        for name, part in ("leaderTemplate", "replica"), ("workerTemplate", "worker"):
            templates[name]["metadata"] = {"labels": self._labels(part)}
            self._with_additions(templates[name]["spec"])
        templates["leaderTemplate"]["metadata"]["annotations"] = self._scraped(self._server.port)
        return group

    def _replicas(self) -> Iterator[Object]:
        job, own = self._job, self._own
        if own.cache_size:
            url = f"--remote-cache-url=redis://{job.name}-cache:{_CACHE_PORT}"
            job = replace(job, command=[*job.command, url])
        workload = self._groups(job) if job.nodes > 1 else self._single_pods(job)
        workload["spec"]["replicas"] = own.replicas
        if own.max_replicas:
            del workload["spec"]["replicas"]  # or each `kubectl apply` would undo the autoscaler
        yield workload
        pods, ports = self._labels("replica"), [{"port": self._server.port}]
        rules = [{"from": [*self._from("router"), self._monitors()], "ports": ports}]
        if job.nodes > 1:
            pods = {f"{LWS}/name": quoted(job.name)}
            rules.append({"from": [{"podSelector": {"matchLabels": pods}}]})
        yield self._policy("replicas", pods, rules)
        if job.nodes == 1:
            budget = {"maxUnavailable": 1, "selector": {"matchLabels": pods}}
            yield self._object("policy/v1", "PodDisruptionBudget", "", spec=budget)
        if own.max_replicas:
            yield self._autoscaler(workload)

    def _autoscaler(self, workload: Object) -> Object:
        own, scaled = self._own, {key: workload[key] for key in ("apiVersion", "kind")}
        target = {"type": "AverageValue", "averageValue": quoted(str(own.queue_target))}
        queue = {"metric": {"name": quoted("vllm:num_requests_waiting")}, "target": target}
        # A queue that is empty does not say how many replicas are to spare, so they go one by one.
        slowly = {"policies": [{"type": "Pods", "value": 1, "periodSeconds": 300}]}
        spec = {
            "scaleTargetRef": scaled | {"name": quoted(self._job.name)},
            "minReplicas": own.replicas,
            "maxReplicas": own.max_replicas,
            "metrics": [{"type": "Pods", "pods": queue}],
            "behavior": {"scaleDown": slowly},
        }
        return self._object("autoscaling/v2", "HorizontalPodAutoscaler", "", spec=spec)

    def _router(self) -> Iterator[Object]:
        name, port, labels = f"{self._job.name}-router", self._server.port, self._labels("router")
        flags = ["--host=0.0.0.0", f"--port={port}", f"--policy={self._own.policy}"]
        flags += "--prometheus-host=0.0.0.0", f"--prometheus-port={_ROUTER_METRICS_PORT}"
        flags += "--service-discovery", f"--service-discovery-port={port}", "--selector"
        flags += (f"{key}={value}" for key, value in self._labels("replica").items())
        namespace = {"fieldRef": {"fieldPath": "metadata.namespace"}}
        amounts = {"cpu": quoted("1"), "memory": "1Gi"}
        container = {
            "name": "router",
            "image": quoted(self._pods.image),
            "command": ["vllm-router"],
            "args": [*map(literal, flags), quoted("--service-discovery-namespace=$(NAMESPACE)")],
            "env": [{"name": "NAMESPACE", "valueFrom": namespace}],
            "resources": {"requests": amounts, "limits": {"memory": amounts["memory"]}},
            "readinessProbe": {"httpGet": {"port": port, "path": "/readiness"}},
            "livenessProbe": {
                "httpGet": {"port": port, "path": "/liveness"},
                "failureThreshold": 6,
            },
            "lifecycle": {"preStop": {"sleep": {"seconds": _NOTICE_SECONDS}}},
        }
        pod = restricted_pod(container) | {"serviceAccountName": quoted(name)}
        pod["automountServiceAccountToken"] = True  # with which it watches for replicas
        pod["terminationGracePeriodSeconds"] = self._server.stop_seconds + _NOTICE_SECONDS
        yield self._object("v1", "ServiceAccount", "router")
        rbac, verbs = "rbac.authorization.k8s.io", ["get", "list", "watch"]
        rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": verbs}]
        yield self._object(f"{rbac}/v1", "Role", "router", rules=rules)
        role = {"apiGroup": rbac, "kind": "Role", "name": quoted(name)}
        subjects = [{"kind": "ServiceAccount", "name": quoted(name)}]
        yield self._object(f"{rbac}/v1", "RoleBinding", "router", roleRef=role, subjects=subjects)
        yield self._deployment("router", "router", pod, _ROUTER_METRICS_PORT)
        yield service(f"{self._job.name}-api", self._own.namespace, labels, port, "http")
        metrics = {"from": [self._monitors()], "ports": [{"port": _ROUTER_METRICS_PORT}]}
        yield self._policy("router", labels, [{"ports": [{"port": port}]}, metrics])

    def _cache(self, size: int) -> Iterator[Object]:
        flags = "--maxmemory", str(size), "--maxmemory-policy", "allkeys-lru", "--save", ""
        # Beyond maxmemory, it needs room for fragments and for its clients' buffers.
        amounts = {"cpu": quoted("1"), "memory": f"{size * 5 // 4 // _MIB + 512}Mi"}
        container = {
            "name": "valkey",
            "image": quoted(self._own.cache_image),
            "command": ["valkey-server"],
            "args": list(map(quoted, (*flags, "--requirepass", "$(PASSWORD)"))),
            "env": [from_secret("PASSWORD", self._pods.secret, "cache-password")],
            "resources": {"requests": amounts, "limits": {"memory": amounts["memory"]}},
            "readinessProbe": {"tcpSocket": {"port": _CACHE_PORT}},
        }
        labels = self._labels("cache")
        yield self._deployment("cache", "cache", restricted_pod(container))
        yield service(f"{self._job.name}-cache", self._own.namespace, labels, _CACHE_PORT, "redis")
        rule = {"from": self._from("replica", "worker"), "ports": [{"port": _CACHE_PORT}]}
        yield self._policy("cache", labels, [rule])
