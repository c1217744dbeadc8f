"""The pieces that every manifest is made of."""

import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

Object = dict[str, Any]

USER = 1000  # the Dockerfile's, who can write the caches in the image's home folder


def quoted(text: str) -> str:
    """So that `on` and `1e3` stay strings."""
    scalar: str = DoubleQuotedScalarString(text)
    return scalar


def literal(text: str) -> str:
    """Kubernetes expands $(NAME), and reduces $$ to $."""
    return quoted(re.sub(r"\$(?=[$(])", "$$", text))


def object_of(version: str, kind: str, name: str, namespace: str | None, **fields: Any) -> Object:
    metadata = {"name": quoted(name), **({"namespace": quoted(namespace)} if namespace else {})}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def from_secret(variable: str, secret: str, key: str, optional: bool = False) -> Object:
    source = {"name": quoted(secret), "key": key, **({"optional": True} if optional else {})}
    return {"name": variable, "valueFrom": {"secretKeyRef": source}}


def restricted_pod(container: Mapping[str, Any]) -> Object:
    """It meets the Pod Security level `restricted`."""
    limits = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return {
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [{**container, "securityContext": limits}],
    }


def ingress_policy(name: str, namespace: str | None, pods: Object, rules: list[Object]) -> Object:
    spec = {"podSelector": {"matchLabels": pods}, "policyTypes": ["Ingress"], "ingress": rules}
    return object_of("networking.k8s.io/v1", "NetworkPolicy", name, namespace, spec=spec)


def service(name: str, namespace: str | None, pods: Object, port: int, protocol: str) -> Object:
    spec = {"selector": pods, "ports": [{"name": protocol, "port": port}]}
    return object_of("v1", "Service", name, namespace, spec=spec)


def as_yaml(comments: Iterable[str], objects: Iterable[Object]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 30  # folding a long string is the one way to alter it
    yaml.representer.ignore_aliases = lambda data: True
    text.writelines(f"# {comment}\n" for comment in comments)
    yaml.dump_all(objects, text)
    return text.getvalue()
