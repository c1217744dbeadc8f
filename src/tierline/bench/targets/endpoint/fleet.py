"""What each replica behind an endpoint did during a run, by its /metrics."""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from tierline.bench.reports.metrics import ratio
from tierline.bench.targets.endpoint.address import Address
from tierline.bench.targets.endpoint.client import read_body, session_for
from tierline.bench.targets.endpoint.event_loop import run_interruptibly

_SECONDS, _MOST_BYTES, _MOST_REPLICAS = 5, 16 << 20, 4096
_COUNTS = {
    "vllm:request_success_total": "requests",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "output_tokens",
}
_BY_TIER = "tierline:kv_tier_hit_tokens_total"
# vLLM tells only these two apart.
_OTHER_TIERS = {
    "vllm:prefix_cache_hits_total": "primary",
    "vllm:external_prefix_cache_hits_total": "external",
}


class _Worker(msgspec.Struct):
    url: str


class _Workers(msgspec.Struct):
    workers: list[_Worker]


def _root(url: str) -> str:
    return re.sub(r"/v\d\w*$", "", url.rstrip("/"))


def _counts(text: str) -> Counter[str]:
    families = text_string_to_metric_families(text)
    samples = [sample for family in families for sample in family.samples]
    names = _COUNTS if any(s.name == _BY_TIER for s in samples) else _COUNTS | _OTHER_TIERS
    counts = Counter[str]()
    for sample in samples:
        if name := sample.labels.get("tier") if sample.name == _BY_TIER else names.get(sample.name):
            counts[name] += int(sample.value)
    if "prompt_tokens" not in counts:
        raise ValueError("they lack vLLM's counters")
    return counts


def _figures(counts: Counter[str]) -> dict[str, Any]:
    hits = {name: count for name, count in counts.items() if name not in _COUNTS.values()}
    return {**{name: counts[name] for name in _COUNTS.values()}, "hit_tokens": hits}


def _imbalance(values: Sequence[float]) -> float | None:
    return ratio(max(values), fmean(values)) if values else None


class Fleet:
    """The replicas are the given ones, or those that a router lists, or else the server itself."""

    def __init__(self, address: Address, given: Sequence[str]) -> None:
        self._address = address
        self._urls = [_root(Address.of(url, None, "--replica").base) for url in given]
        self._given, self._is_alone = bool(given), False
        self._before: dict[str, Counter[str] | str] = {}
        self._after: dict[str, Counter[str] | str] = {}

    def start(self) -> None:
        self._urls = self._urls or run_interruptibly(self._listed())
        if not self._urls:
            self._urls, self._is_alone = [_root(self._address.base)], True
        self._before = run_interruptibly(self._read(self._urls))

    def finish(self) -> None:
        readable = [url for url, counts in self._before.items() if not isinstance(counts, str)]
        self._after = run_interruptibly(self._read(readable))

    def sections(self) -> dict[str, Any]:
        replicas, unread, total = [], {}, Counter[str]()
        for url, before in self._before.items():
            after = self._after.get(url, "since the run was interrupted")
            if isinstance(before, str) or isinstance(after, str):
                unread[url] = before if isinstance(before, str) else after
            elif any(after[name] < count for name, count in before.items()):
                unread[url] = "which restarted during the run"
            else:
                done = Counter({name: count - before[name] for name, count in after.items()})
                replicas.append({"url": url, **_figures(done)})
                total.update(done)
        if not replicas and (self._is_alone or not unread):
            return {}
        figures, hits = _figures(total), [sum(r["hit_tokens"].values()) for r in replicas]
        tokens = [r["prompt_tokens"] + r["output_tokens"] for r in replicas]
        imbalance = {
            "requests": _imbalance([replica["requests"] for replica in replicas]),
            "computed_tokens": _imbalance([a - b for a, b in zip(tokens, hits, strict=True)]),
        }
        rate = ratio(sum(hits), figures["prompt_tokens"])
        extras = {"cache_hit_rate": rate, "imbalance": imbalance, "unread": unread}
        return {"fleet": {"replicas": replicas, **figures, **extras}}

    async def _get(self, url: str) -> bytes:
        """The key goes only where the user has pointed, and not wherever a router says."""
        is_trusted = self._given or urlsplit(url).hostname == urlsplit(self._address.base).hostname
        async with (
            asyncio.timeout(_SECONDS),
            session_for(self._address.authorization if is_trusted else None, _SECONDS) as session,
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}")
            return await read_body(response, _MOST_BYTES)

    async def _listed(self) -> list[str]:
        try:
            body = await self._get(f"{_root(self._address.base)}/workers")
            workers = msgspec.json.decode(body, type=_Workers).workers[:_MOST_REPLICAS]
            urls = (re.sub(r"@\d+$", "", worker.url) for worker in workers)  # a rank may follow
            return list(dict.fromkeys(_root(Address.of(url, None).base) for url in urls))
        except (aiohttp.ClientError, OSError, ValueError, msgspec.DecodeError):
            return []

    async def _read(self, urls: Sequence[str]) -> dict[str, Counter[str] | str]:
        async def one(url: str) -> Counter[str] | str:
            try:
                return _counts((await self._get(f"{url}/metrics")).decode())
            except (aiohttp.ClientError, OSError, ValueError, OverflowError, LookupError) as error:
                cause = self._address.redact(str(error) or type(error).__name__)[:200]
                return f"whose metrics cannot be read: {cause}"

        return dict(zip(urls, await asyncio.gather(*map(one, urls)), strict=True))
