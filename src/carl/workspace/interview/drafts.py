"""The answers so far, kept so that an interview can be left and taken up again."""

import json
from pathlib import Path

from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core.errors import CarlError
from carl_core.files import write_json
from carl_core.hashing import hash_value

FORMAT = 1


class Draft:
    def __init__(self, context: Context, target: Path) -> None:
        # An agent's answers never become the person's.
        name = hash_value([target.as_uri(), context.principal.session])[:32]
        self._file, self._context = user_state() / "drafts" / f"{name}.json", context

    def load(self, *, quietly: bool = False) -> dict[str, str]:
        try:
            saved = json.loads(self._file.read_bytes())
            if saved["format"] > FORMAT:
                raise ValueError("a newer CARL saved them")
            return {name: str(answer) for name, answer in saved["answers"].items()}
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if not quietly:
                message = f"The saved answers can't be read ({error}), so the questions start over."
                self._context.warn_of(CarlError("carl.env.draft_unreadable", message))
            return {}

    def save(self, answers: dict[str, str]) -> None:
        if not answers:
            self._file.unlink(missing_ok=True)
            return
        self._file.parent.mkdir(parents=True, exist_ok=True)
        write_json(self._file, {"format": FORMAT, "answers": answers})
