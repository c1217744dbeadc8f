"""Opens the remote tier's store."""

from typing import TYPE_CHECKING

from tierline.config import remote_url
from tierline.config.names import REMOTE_URL
from tierline.config.resolve import Configuration
from tierline.errors import InputError

if TYPE_CHECKING:
    from tierline.storage.remote.store import RemoteStore

CLOSING_SECONDS = 10.0  # for queued writes; a slow store must not hold up an exit


def has_remote_tier(config: Configuration) -> bool:
    cache = config.settings.kv_cache_config
    return bool(cache.remote_cache_url and cache.enable_block_reuse)


def open_remote_store(config: Configuration) -> "RemoteStore | None":
    if not has_remote_tier(config):
        return None
    from tierline.storage.remote.store import RemoteStore  # its client is slow to import

    secrets = remote_url.password(), remote_url.secret()
    try:
        return RemoteStore(config.value(REMOTE_URL), *secrets)
    except InputError as error:
        raise InputError(f"{config.origin(REMOTE_URL)}: {error}") from None
