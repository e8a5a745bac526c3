"""Repositories on the Hugging Face Hub."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from carl.ship.destination import RECORD
from carl_core.errors import CarlError, InputError, Refused
from carl_core.redaction import excerpt

MODEL_FILES = (
    *("*.safetensors", "*.safetensors.index.json", "*.gguf", "pytorch_model*", "adapter_*"),
    *("config.json", "generation_config.json", "base_fingerprint.json", "Modelfile", RECORD),
    *("tokenizer*", "chat_template.*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "README.md"),
)
"""What an upload displaces. Left there, an older model's would be loaded with the new one."""
LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write to this repository."


def check_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except errors.HFValidationError as error:
        raise InputError(
            "carl.usage.invalid", f"'{repo}' can't name a repository. {error}", "Give OWNER/NAME."
        ) from error


class Remote:
    """A repository of any kind, for a user whose token may write."""

    verb = "push"

    def __init__(self, name: str) -> None:
        check_name(name)
        if not get_token():
            raise InputError("carl.push.no_token", "You aren't logged in to the Hub.", LOG_IN)
        self._api, self.id = HfApi(), name
        with self._talking():
            user = self._api.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError("carl.push.denied", "Your Hub token can only read.", LOG_IN)
        self.id = name if "/" in name else f"{user['name']}/{name}"

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
            raise self._explained(error) from error

    def _explained(self, error: BaseException) -> CarlError:
        # A large file's failure arrives wrapped.
        if isinstance(error, RuntimeError) and error.__cause__:
            error = error.__cause__
        said = excerpt(" ".join(str(getattr(error, "server_message", None) or error).split()), 300)
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            message = f"The Hub refused your token for {self.id}: {said}"
            return InputError("carl.push.denied", message, LOG_IN)
        if isinstance(error, httpx2.TransportError | ConnectionError):
            return CarlError(
                "carl.push.unreachable",
                f"Can't reach {self._api.endpoint}: {said}",
                f"Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, then {self.verb} again.",
            )
        return CarlError(
            "carl.push.failed",
            f"The upload to {self.id} failed: {said}",
            f"{self.verb.title()} again. An upload is one commit, so no half of it is left there.",
        )


class Repository(Remote):
    def __init__(self, name: str, *, public: bool, overwrite: bool) -> None:
        """Finds out whether an upload would be allowed, and changes nothing."""
        super().__init__(name)
        self._public, self._overwrite, self.private = public, overwrite, not public
        self._head: str | None = None
        self._displaced: list[str] = []
        with self._talking():
            if self._api.repo_exists(self.id):
                self._inspect()

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.id}"

    def upload(self, folder: Path, names: Iterable[str], message: str) -> str:
        """In one commit, whose hash is returned."""
        with self._talking():
            if self._head is None:
                self._create()
            # The export took a while, and the repository may have changed.
            self._inspect()
            added = {name: CommitOperationAdd(name, folder / name) for name in names}
            stale = [CommitOperationDelete(name) for name in self._displaced if name not in added]
            return self._api.create_commit(
                self.id, [*added.values(), *stale], commit_message=message, parent_commit=self._head
            ).oid

    def _create(self) -> None:
        if not self._api.repo_exists(self.id):
            self._api.create_repo(self.id, private=not self._public)

    def _inspect(self) -> None:
        info = self._api.model_info(self.id)
        self._head, self.private = info.sha, bool(info.private)
        if not (self.private or self._public):
            raise Refused(
                "carl.push.public_repo",
                f"{self.id} already exists, and is public.",
                "Name another repository, or add --public to publish the model there.",
            )
        top = [file.rfilename for file in info.siblings or [] if "/" not in file.rfilename]
        self._displaced = [n for n in top if any(fnmatch(n, each) for each in MODEL_FILES)]
        if self._displaced and not self._overwrite:
            raise InputError(
                "carl.push.exists",
                f"{self.id} already holds {', '.join(sorted(self._displaced)[:3])}.",
                "Name another repository, or replace its model and card with --overwrite. "
                "They stay in its history.",
            )
