"""A Hub dataset's files, fetched into the Hub's own cache. Only one split is fetched."""

import glob
from pathlib import Path

from carl.data.readers import layout
from carl.data.readers.records import Note, unreadable
from carl.data.sources import HubName
from carl.runtime.extras import require_extra
from carl_core.errors import CarlError
from carl_core.redaction import excerpt


def download(name: HubName, note: Note) -> dict[str, Path]:
    require_extra("data")
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    def fetch(files: list[str], revision: str | None) -> Path:
        patterns = [glob.escape(file) for file in files]
        with disable_progress_bars():
            folder = snapshot_download(
                name.repo, repo_type="dataset", revision=revision, allow_patterns=patterns
            )
        return Path(folder)

    try:
        snapshot = fetch([layout.CARD, ".gitattributes"], name.revision)
        # From here on by commit, so that a push in the meantime can't mix two versions.
        commit = snapshot.name
        tree = get_cached_repo_tree(name.repo, repo_type="dataset", revision=commit)
        names = [file.path for file in tree]
        card = snapshot / layout.CARD
        chosen = layout.choose(name.repo, names, card, name.config, name.split, note)
        fetch(chosen, commit)
    except errors.GatedRepoError as error:
        raise unreadable(
            f"The Hub dataset {name.repo} is gated.",
            "Accept its terms on its page, then run `hf auth login`.",
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise unreadable(
            f"There is no file or folder {name.repo} here, and no Hub dataset of that name.",
            "Check the spelling. A private dataset needs `hf auth login`.",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise unreadable(
            f"The Hub dataset {name.repo} has no revision '{name.revision}'.",
            "Give a branch, a tag or a commit after the @.",
        ) from error
    except (CarlError, MemoryError):
        raise
    except Exception as error:
        # A failed transfer comes out of the client as nearly any kind of exception.
        raise unreadable(
            f"There is no file or folder {name.repo} here, and it can't be fetched from the Hub: "
            f"{excerpt(' '.join(str(error).split()), 300)}",
            "The first use of a Hub dataset needs the network.",
        ) from error
    note(f"{name.repo} is read at commit {commit}.")
    return {file: snapshot / file for file in chosen}
