"""The processors and memory that this process may use."""

import contextlib
import ctypes
import os
import platform
import resource
import signal
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from tierline.errors import InputError

BIND_VARIABLE = "VLLM_CPU_OMP_THREADS_BIND"
_ROOT = Path("/")
_SET_PARENT_DEATH_SIGNAL = 1


@dataclass(frozen=True)
class Core:
    """Gets one compute thread, since two would compete for its multipliers."""

    node: int  # NUMA
    cpus: tuple[int, ...]


@dataclass(frozen=True)
class Processors:
    cores: tuple[Core, ...]  # that affinity allows
    quota: int | None  # the cgroup's, rounded down: a thread more gets them all throttled
    binding: str  # what BIND_VARIABLE says


@dataclass(frozen=True)
class Memory:
    available: int
    limit: str  # what bounds it, in words


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup and its visible ancestors, in version 1 and version 2."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(group)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(group)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split(" ")[0], filesystem.split(" ")[-1]
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        mounted_group, mount_point = mount.split()[3:5]
        folder = root / mount_point.lstrip("/")
        yield folder
        if groups[kind].is_relative_to(mounted_group):
            for name in groups[kind].relative_to(mounted_group).parts:
                folder /= name
                yield folder


def _cpu_quotas(root: Path) -> Iterator[int]:
    for folder in _cgroup_folders("cpu", root):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def processors(root: Path = _ROOT) -> Processors:
    cores: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(allowed_cpus()):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(path.name[4:]) for path in folder.glob("node[0-9]*")), 0)
        siblings = _read(folder / "topology/thread_siblings_list") or str(cpu)
        cores.setdefault((node, siblings), []).append(cpu)
    found = tuple(Core(node, tuple(cpus)) for (node, _), cpus in cores.items())
    return Processors(
        found, min(_cpu_quotas(root), default=None), os.environ.get(BIND_VARIABLE, "")
    )


def bind(cpus: Collection[int]) -> None:
    """Binds the calling thread, and those that it starts from now on."""
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    if (allowed := allowed_cpus()) != set(cpus):
        missing = min(set(cpus) - allowed, default=min(cpus))
        raise InputError(f"this process may not use CPU {missing}; check {BIND_VARIABLE}")


@contextmanager
def bound_to(cpus: Collection[int]) -> Iterator[None]:
    before = allowed_cpus()
    try:
        if cpus:
            bind(cpus)
        yield
    finally:
        if cpus:
            bind(before)


def has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def visible_gpus() -> int:
    devices = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return devices
    return min(devices, sum(name.strip() not in ("", "-1") for name in chosen.split(",")))


def _cgroup_memory(root: Path) -> Iterator[Memory]:
    for folder in _cgroup_folders("memory", root):
        pairs = (line.split() for line in _read(folder / "memory.stat").splitlines())
        usage = {pair[0]: int(pair[1]) for pair in pairs}
        # The page cache is left out, since the kernel gives it up on demand, but for its shared
        # memory. Version 1 lists that twice: `shmem` leaves out the descendants' share.
        keys = ("total_rss", "total_shmem") if "total_rss" in usage else ("anon", "shmem")
        used = sum(usage.get(key, 0) for key in keys)
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(folder / name)).isdigit():
                yield Memory(max(0, int(limit) - used), f"the cgroup's {name} of {int(limit):,}")


def available_memory(root: Path = _ROOT) -> Memory:
    """What is left under the tightest of the host's memory and every cgroup limit."""
    host = Memory(psutil.virtual_memory().available, "the host's free memory")
    return min([host, *_cgroup_memory(root)], key=lambda memory: memory.available)


def peak_memory() -> int:
    """The most resident memory that this process has had."""
    # getrusage carries a parent's peak over into its child, so it is only the fallback.
    for line in _read(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def ending_with_parent() -> Callable[[], object]:
    """A `preexec_fn` after which a child gets SIGTERM when this process dies, however it does."""
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
