"""Finds a model's files, in a local folder or on the Hugging Face hub."""

import logging
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from tierline.errors import InputError, shown
from tierline.textfile import read_json_object, read_text

logger = logging.getLogger(__name__)

_MAX_TOKENIZER_CHARACTERS = 256 << 20


def _files_in(folder: Path) -> list[str]:
    """And in its own folders, where publishers keep the parts of a large model."""
    return [
        path.relative_to(folder).as_posix() for path in (*folder.glob("*"), *folder.glob("*/*"))
    ]


class Repository:
    """Fetches files one by one, so that weights are downloaded only once all else is in order."""

    def __init__(self, name: str, revision: str | None = None, cache: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self._pinned = False
        self._downloaded = False
        try:
            path = Path(name).expanduser()
            self.folder = path if name and path.is_dir() else None
            self._cache = Path(cache).expanduser().resolve() if cache else None
        except (OSError, RuntimeError) as error:
            raise InputError(f"cannot open {shown(name, 300)}: {error}") from None
        if self.folder is None and (not name or name[0] in "/.~" or name.count("/") > 1):
            raise InputError(f"there is no folder {shown(name, 300)}; check the model's path")
        self.is_local = self.folder is not None
        self.location = str(self.folder.absolute()) if self.folder else name

    def find(self, filename: str) -> Path | None:
        """None if there is no such file. One that is there but cannot be had is an error."""
        if self.folder is None:
            return self._download(filename)
        path = self.folder / filename
        return path if path.exists() or path.is_symlink() else None

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        where = "" if self.folder else " (or it is not downloaded, and the hub is out of reach)"
        raise InputError(f"{self.name} has no {filename}{where}")

    def read_json(self, filename: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(filename)
        return read_json_object(path) if path else {}

    def read_outline(self) -> tuple[dict[str, Any], str]:
        return self.read_config()

    def read_config(self) -> tuple[dict[str, Any], str]:
        path = self.require("config.json")
        return read_json_object(path), str(path)

    def has_tokenizer(self) -> bool:
        return self.find("tokenizer.json") is not None

    def read_tokenizer(self) -> tuple[str, str]:
        path = self.require("tokenizer.json")
        return read_text(path, _MAX_TOKENIZER_CHARACTERS), str(path)

    def list_files(self) -> list[str]:
        """With the hub out of reach, those that are downloaded."""
        if self.folder:
            return _files_in(self.folder)
        import huggingface_hub as hub

        try:
            return hub.list_repo_files(self.name, revision=self.revision)
        except Exception as error:
            if downloaded := self.downloaded_files():
                return downloaded
            raise self._explained(error) from None

    def downloaded_files(self) -> list[str]:
        import huggingface_hub as hub

        try:
            options: dict[str, Any] = {"revision": self.revision, "cache_dir": self._cache}
            folder = hub.snapshot_download(self.name, local_files_only=True, **options)
        except (OSError, ValueError):
            return []
        return _files_in(Path(str(folder)))

    def _download(self, filename: str) -> Path | None:
        # Imported here because it is slow, and a local folder has no use for it.
        import huggingface_hub as hub
        from huggingface_hub import errors

        try:
            known = hub.try_to_load_from_cache(self.name, filename, self._cache, self.revision)
            if self._pinned and known is not None:  # a path, or a mark that there is no such file
                return Path(known) if isinstance(known, str) else None
            if self._pinned and not self._downloaded and self._is_offline:
                return None
            # This retries after a 429, a passing 5xx or a broken connection.
            found = hub.hf_hub_download(
                self.name, filename, revision=self.revision, cache_dir=self._cache
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if hub.constants.HF_HUB_OFFLINE:
                raise self._failure("it is not downloaded, and HF_HUB_OFFLINE is set") from None
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0]
            if not self._pinned:
                raise self._failure(f"{reason}. Check the name, HF_TOKEN and the network") from None
            # Mirrors leave out the header by which the client knows a missing file.
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None
            raise self._failure(
                f"asking for {filename} gave {reason}. Try again, or set HF_HUB_OFFLINE=1 to use"
                " only what is downloaded"
            ) from None
        except Exception as error:  # the client's transports each have errors of their own
            raise self._explained(error) from None
        self._downloaded |= not (isinstance(known, str) and Path(found).samefile(known))
        if not self._pinned:
            # The folder is named after the commit. Later files come from the same one.
            snapshot = Path(found).parents[len(PurePosixPath(filename).parts) - 1]
            self.revision, self._pinned = snapshot.name, True
        return Path(found)

    @cached_property
    def _is_offline(self) -> bool:
        """Whether no answer at all comes from the hub. Asked once, when the cache falls short."""
        import huggingface_hub as hub

        try:
            url = hub.hf_hub_url(self.name, "config.json", revision=self.revision)
            hub.get_hf_file_metadata(url)
        except hub.errors.HfHubHTTPError:
            return False
        except Exception:  # HF_HUB_OFFLINE, or one of the transport's own errors
            logger.warning(
                "The hub is out of reach, so files of %s that are not downloaded are taken to be"
                " absent. If its download was cut short, run once with the hub in reach",
                self.name,
            )
            return True
        return False

    def _explained(self, error: Exception) -> InputError:
        from huggingface_hub import errors

        match error:
            case errors.GatedRepoError():
                return self._failure("it is gated. Accept its licence, and set HF_TOKEN")
            case errors.RepositoryNotFoundError():
                return self._failure("no such folder or model. If it is private, set HF_TOKEN")
            case errors.RevisionNotFoundError():
                return self._failure(f"it has no revision {shown(self.revision)}")
        return self._failure(str(error).strip().partition("\n")[0])

    def _failure(self, reason: str) -> InputError:
        return InputError(f"cannot get {self.name} from the Hugging Face hub: {reason}")
