from tests.checkpoints import TOKEN_BYTES
from tierline.storage.disk import least_budget
from tierline.storage.folder import OVERHEAD_BYTES

BLOCK_BYTES = 32 * TOKEN_BYTES


def disk_tier(path, size="64MiB"):
    return {"disk_cache_path": path, "disk_cache_size": size}


def room_for(blocks, block_bytes=BLOCK_BYTES):
    return OVERHEAD_BYTES + blocks * (least_budget(block_bytes) - OVERHEAD_BYTES)


def block_files(path):
    """A prefix's first block comes first."""
    return sorted(path.rglob("*.kv"), key=lambda file: -file.stat().st_mtime_ns)


def bytes_on_disk(path):
    """As `du` counts."""
    return sum(512 * file.lstat().st_blocks for file in path.rglob("*"))
