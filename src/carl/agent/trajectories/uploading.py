"""A private dataset on the Hub, which each upload adds to."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitOperationAdd

from carl.agent.trajectories.rows import Row, gist
from carl.ship.hub import Remote
from carl_core.errors import InputError, Refused
from carl_core.files import to_json

USUAL_NAME = "carl-traces"
CARD = "README.md"
_WRITTEN = """\
# CARL traces

Work by CARL's agents, from `carl trace export`. The replies are model-written. Secrets and some \
kinds of personal data were replaced by patterns, which can miss things: read it before sharing it.
"""


class Traces(Remote):
    verb = "upload"

    def __init__(self, name: str | None) -> None:
        """Finds out whether an upload would be allowed, and changes nothing."""
        super().__init__(name or USUAL_NAME)
        with self._talking():
            if self._api.repo_exists(self.id, repo_type="dataset"):
                self._inspect()

    def add(self, format: str, rows: Sequence[Row]) -> dict[str, Any]:
        """In one commit, which the Hub refuses if another has come since the file was read."""
        file, commit = f"{format}/train.jsonl", None
        with self._talking():
            if not self._api.repo_exists(self.id, repo_type="dataset"):
                self._api.create_repo(self.id, repo_type="dataset", private=True)
            head, names = self._inspect()
            there = self._rows_in(file, head) if file in names else []
            merged = _merged(there, rows, by_content=format != "trajectories")
            if merged != there:
                texts = {file: "".join(to_json(row) + "\n" for row in merged)}
                texts |= {} if CARD in names else {CARD: _WRITTEN}
                commit = self._api.create_commit(
                    self.id,
                    [CommitOperationAdd(name, text.encode()) for name, text in texts.items()],
                    commit_message=f"Add {len(merged) - len(there)} {format} rows from CARL",
                    repo_type="dataset",
                    parent_commit=head,
                ).oid
        found = {"repo": self.id, "url": f"{self._api.endpoint}/datasets/{self.id}", "file": file}
        return found | {"commit": commit, "added": len(merged) - len(there), "rows": len(merged)}

    def _inspect(self) -> tuple[str | None, set[str]]:
        info = self._api.dataset_info(self.id)
        if not info.private:
            raise Refused(
                "carl.push.public_repo",
                f"{self.id} already exists, and is public.",
                "Traces go only to a private dataset. Name another, or make it private on the Hub.",
            )
        return info.sha, {file.rfilename for file in info.siblings or []}

    def _rows_in(self, file: str, head: str | None) -> list[Row]:
        # Not into the cache, where a deleted session's text would outlast it.
        with TemporaryDirectory(prefix="carl-traces-") as scratch:
            path = self._api.hf_hub_download(
                self.id, file, repo_type="dataset", revision=head, cache_dir=scratch
            )
            lines = Path(path).read_bytes().splitlines()
        try:
            return [{**json.loads(line)} for line in lines if line.strip()]
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                "carl.push.exists",
                f"{file} in {self.id} isn't JSON Lines, so nothing can be added to it.",
                "Name another dataset, or move that file on the Hub.",
            ) from error


def _merged(there: Sequence[Row], rows: Sequence[Row], *, by_content: bool) -> list[Row]:
    """A row that is there already is brought up to date, as when one more secret is known."""
    new = {row["id"]: row for row in rows}
    kept = [new.pop(str(row.get("id")), row) for row in there]
    known = {*map(gist, kept)} if by_content else set()
    return kept + [row for row in new.values() if not (known and gist(row) in known)]
