"""Merges settings from every source, and remembers where each value came from."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from tierline.config import notices, remote_url
from tierline.config.assignments import (
    Assignment,
    from_document,
    from_file,
    from_mapping,
    from_text,
    merged,
)
from tierline.config.fields import Support, did_you_mean, explain, is_off, support_of
from tierline.config.names import (
    BLOCKS,
    CACHE_BYTES,
    DISK_BYTES,
    DISK_PATH,
    EXPERT_SIZES,
    FIELDS,
    GPU_BYTES,
    GPU_CACHE_BYTES,
    GPU_FRACTION,
    GPU_UTILIZATION,
    HOST_BYTES,
    MAX_TOKENS,
    OFFLOAD_PRIORITY,
    REMOTE_URL,
    meant_setting,
)
from tierline.config.settings import CACHE_SPACE_VARIABLE, Settings, cache_bytes_from_environment
from tierline.errors import InputError, shown

# The rest of Tierline takes all that it needs to build and read a Configuration from here.
__all__ = [
    "CACHE_BYTES", "DEFAULT", "DISK_BYTES", "DISK_PATH", "FIELDS", "GPU_BYTES", "GPU_CACHE_BYTES",
    "GPU_FRACTION", "GPU_UTILIZATION", "HOST_BYTES", "MAX_TOKENS", "OFFLOAD_PRIORITY", "Assignment",
    "Configuration", "from_document", "from_file", "from_mapping", "from_text", "resolve",
]  # fmt: skip

DEFAULT = "default"
MAX_LISTED_PROBLEMS = 50


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    origins: Mapping[str, str]  # of the settings that were given
    replaced: Mapping[str, str] = field(default_factory=dict)  # by a stand-in, and why

    def value(self, name: str) -> Any:
        value: Any = self.settings
        for part in name.split("."):
            value = getattr(value, part) if value is not None else None
        return value

    def origin(self, name: str) -> str:
        return self.origins.get(name) or self.origins.get(name.partition(".")[0], DEFAULT)

    def as_json(self) -> dict[str, Any]:
        values = self.settings.model_dump(mode="json", fallback=repr)
        # These often hold tokens, and reports get passed around.
        values["env_overrides"] = values["env_overrides"] and dict.fromkeys(values["env_overrides"])
        if url := (cache := values["kv_cache_config"])["remote_cache_url"]:
            cache["remote_cache_url"] = remote_url.without_secrets(url)
        return values

    def _has_one_cache_size(self) -> bool:
        """Whether one value sized the first tier on both devices, as vLLM's setting does."""
        return len({(self.value(n), self.origin(n)) for n in (CACHE_BYTES, GPU_CACHE_BYTES)}) == 1

    def given(self) -> dict[str, Any]:
        """The settings that were given, by their dotted names, fit for a file."""
        tree, values = self.as_json(), {}
        for name, origin in self.origins.items():
            if not origin.startswith(DEFAULT):
                block, _, key = name.rpartition(".")
                values[name] = (tree[block] or {}).get(key) if block else tree[key]
        if self._has_one_cache_size():
            values.pop(GPU_CACHE_BYTES, None)  # stored sweeps know it by the CPU's name alone
        return values

    def _among_given(self, reasons: Iterable[tuple[str, str]]) -> dict[str, str]:
        return {
            name: reason
            for name, reason in reasons
            if not self.origins.get(name, DEFAULT).startswith(DEFAULT)
            and not is_off(FIELDS[name], self.value(name))
        }

    def not_applied(self, has_experts: bool = True, has_state: bool = True) -> dict[str, str]:
        """The given settings that have no effect, each with the reason."""
        reasons = [
            (name, str(FIELDS[name].description))
            for name in self.origins
            if name in FIELDS and support_of(FIELDS[name]) is Support.NOT_APPLIED
        ]
        reasons += notices.idle_for_model(self.settings, has_experts, has_state)
        reasons += notices.idle_for_cache(self.settings)
        reasons += notices.idle_for_steps(self.settings)
        return {**self.replaced, **self._among_given(reasons)}

    def not_applied_on(self, gpu: bool) -> dict[str, str]:
        """The given settings that have no effect on the chosen backend and its device."""
        reasons = self._among_given(notices.idle_on_device(self.settings, gpu))
        if self._has_one_cache_size():
            reasons.pop(CACHE_BYTES if gpu else GPU_CACHE_BYTES, None)
        return reasons

    def with_values(self, values: Mapping[str, Any], origin: str) -> "Configuration":
        """A copy with top-level settings that were worked out from the model or the machine."""
        return replace(
            self,
            settings=self.settings.model_copy(update=values),
            origins={**self.origins, **dict.fromkeys(values, origin)},
        )


def resolve(assignments: Iterable[Assignment]) -> Configuration:
    """Later assignments beat earlier ones, and all beat the environment."""
    given = list(assignments)
    tree, origins, replaced = _merge(filter(_is_readable, given))
    if (tree.get("kv_cache_config") or {}).get("cpu_kvcache_space_bytes") is None:
        origins[CACHE_BYTES] = CACHE_SPACE_VARIABLE if cache_bytes_from_environment() else DEFAULT
    problems = [assignment for assignment in given if not _is_readable(assignment)]
    try:
        config = Configuration(Settings.model_validate(tree), origins, replaced)
    except ValidationError as failure:
        problems += _invalid_values(failure, origins)
    if problems := problems or list(_conflicts(config)):
        first = {assignment.origin: -at for at, assignment in enumerate(reversed(given))}
        raise _listed(sorted(problems, key=lambda problem: first[problem.origin]))
    return config


def _is_readable(assignment: Assignment) -> bool:
    return not assignment.problem and (assignment.name in FIELDS or assignment.name in BLOCKS)


def _merge(
    assignments: Iterable[Assignment],
) -> tuple[dict[str, Any], dict[str, str], dict[str, str]]:
    """The nested values, their origins, and why some were replaced."""
    tree: dict[str, Any] = {}
    origins: dict[str, str] = {}
    replaced: dict[str, str] = {}
    for assignment in assignments:
        name, value = assignment.name, assignment.value
        block, _, key = name.rpartition(".")
        if name in BLOCKS:
            origins = {
                other: at for other, at in origins.items() if not other.startswith(key + ".")
            }
        if block and tree.get(block) is None:
            tree[block] = {}
            origins.pop(block, None)
        replaced.pop(name, None)
        lacking, stand_in, reason = notices.STAND_INS.get(name, ((), None, ""))
        if isinstance(value, str) and value.lower() in lacking:
            value, replaced[name] = stand_in, f"{stand_in} stands in for {value}, since {reason}"
        parent = tree[block] if block else tree
        parent[key] = merged(parent.get(key), value)
        origins[name] = assignment.origin
    return tree, origins, {name: why for name, why in replaced.items() if name in origins}


def _invalid_values(failure: ValidationError, origins: Mapping[str, str]) -> Iterable[Assignment]:
    """One for each setting, though pydantic complains of each item and each type of a union."""
    problems: dict[str, Assignment] = {}
    for error in failure.errors():
        path = ".".join(map(str, error["loc"])) + "."
        name = next((name for name in FIELDS if path.startswith(name + ".")), path[:-1])
        origin = next(at for given, at in origins.items() if f"{given}.".startswith(name + "."))
        problems.setdefault(name, Assignment(name, None, origin, f"{name} {explain(error)}"))
    if origins.get(CACHE_BYTES) == origins.get(GPU_CACHE_BYTES) and CACHE_BYTES in problems:
        problems.pop(GPU_CACHE_BYTES, None)  # one key set both
    return problems.values()


def _conflicts(config: Configuration) -> Iterator[Assignment]:
    """The settings that are valid alone, but not beside the others."""
    settings = config.settings

    def conflict(name: str, problem: str) -> Assignment:
        return Assignment(name, None, config.origins[name], problem)

    for given, needed, example in (
        (DISK_PATH, DISK_BYTES, "10GiB"),
        (DISK_BYTES, DISK_PATH, "~/.cache/tierline"),
    ):
        if config.value(given) and config.value(needed) is None:
            yield conflict(given, f"{given} needs {needed} too, such as {example}")
    if (url := config.value(REMOTE_URL)) is not None and (problem := remote_url.problem_with(url)):
        yield conflict(REMOTE_URL, f"{REMOTE_URL} {problem}")
    if speculation := settings.speculative_config:
        name = next(name for name in config.origins if name.startswith("speculative_config"))
        if speculation.mode is None:
            yield conflict(name, "speculative_config needs a decoding_type, such as NGram")
        elif speculation.mode == "Draft_Target" and not speculation.speculative_model:
            yield conflict(name, "Draft_Target needs speculative_config.speculative_model too")
    stages = settings.pipeline_parallel_size
    if settings.pp_partition and len(settings.pp_partition) != stages:
        yield conflict(
            "pp_partition",
            f"pp_partition has {len(settings.pp_partition)} stages, but pipeline_parallel_size is"
            f" {stages}",
        )
    stage = settings.tensor_parallel_size * settings.context_parallel_size
    sizes = {name: config.value(name) for name in EXPERT_SIZES if config.value(name)}
    product = math.prod(sizes.values())
    if stage % product or (len(sizes) == 2 and product != stage):
        terms = " x ".join(f"{name} {size}" for name, size in sizes.items())
        yield conflict(
            next(iter(sizes)),
            f"{terms} should {'divide' if len(sizes) == 1 else 'be'} tp x cp = {stage}, since"
            f" experts use the same ranks; try --tp {product}",
        )


def _listed(problems: Sequence[Assignment]) -> InputError:
    def unknown(name: str) -> str:
        return f"unknown setting {shown(name)}{did_you_mean(meant_setting(name))}"

    lines = [
        f"{one.origin}: {one.problem or unknown(one.name)}"
        for one in problems[:MAX_LISTED_PROBLEMS]
    ]
    if len(problems) > MAX_LISTED_PROBLEMS:
        lines.append(f"and {len(problems) - MAX_LISTED_PROBLEMS} more")
    heading = [f"{len(problems)} settings cannot be used:"] if len(problems) > 1 else []
    return InputError("\n  ".join(heading + lines))
