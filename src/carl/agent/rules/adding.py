"""A lesson as one more bullet in a file of house rules. The file's other bytes stay."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from carl.agent.intent import INTENTS
from carl.agent.rules import files
from carl.agent.rules.marks import EVERY, Outline, outline, split_mark
from carl.handles.data.safe_files import write_out
from carl.runtime.access.places import Places
from carl_core.errors import CarlError, InputError
from carl_core.files import locked
from carl_core.paths import real
from carl_core.redaction import mask

LONGEST = 1000
HEADING = "Lessons"
_SIGNATURE = re.compile(r" \(added by agent:\S+\)$")
_OPENS_A_BLOCK = re.compile(r"[#>]|[-+*](?= )|```|~~~|<|\[(?=[^\]]*\]:)")
_JOINERS = "\u200c\u200d"


@dataclass(frozen=True)
class Lesson:
    text: str
    intents: frozenset[str]

    @classmethod
    def of(cls, given: str, intent: str | None = None, agent: str | None = None) -> "Lesson":
        # Masked on both sides of the cleaning: a secret may span lines, or be split by a control.
        shown = "".join(filter(_is_shown, mask(given)))
        text, marked = split_mark(mask(" ".join(shown.split())).removeprefix("- "))
        if not re.search(r"[^\W_]", text):
            raise _invalid("The lesson is empty.", 'Try carl commit "Check the data first."')
        if len(text) > LONGEST:
            raise _invalid(f"A lesson is at most {LONGEST} characters.", "Keep it to one rule.")
        if _OPENS_A_BLOCK.match(text):
            text = f"\\{text}"
        text = re.sub(r"^(\d+)([.)] )", r"\1\\\2", text) + f" (added by {agent})" * bool(agent)
        return cls(text, frozenset([intent]) if intent else marked)

    @property
    def marked(self) -> str:
        names = ", ".join(each for each in INTENTS if each in self.intents)
        return self.text if self.intents == EVERY else f"[{names}] {self.text}"


def _is_shown(letter: str) -> bool:
    hidden = unicodedata.category(letter) in ("Cc", "Cf", "Cs")
    return letter.isspace() or letter in _JOINERS or not hidden


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def candidates(project: Path | None) -> list[Path]:
    """The files that may be written, with their links followed. None is for the user's own."""
    found = files.present(project) or [project / files.NAMES[0]] if project else []
    return [real(each) for each in found or [files.users_file()]]


def add(lessons: Sequence[Lesson], project: Path | None) -> tuple[Path, list[Lesson]]:
    """The file, and those of the lessons that were new."""
    with _locked(project or files.users_file().parent):
        found = _contents(project)
        # A CLAUDE.md that only imports AGENTS.md says that the rules are kept there.
        file = next((each for each in found if found[each].plain.strip()), [*found][-1])
        content, others = found[file], [it.plain for at, it in found.items() if at != file]
        text, added = content.text, []
        for lesson in lessons:
            if not any(_holds(outline(each), lesson) for each in (text, *others)):
                _check(file, content, lesson)
                text = _with(text, lesson, file)
                added.append(lesson)
        if added:
            write_out(BytesIO(content.encode(text)), file, 0o666 if project else 0o600, force=True)
    return file, added


def _contents(project: Path | None) -> dict[Path, files.Content]:
    named = files.present(project) if project else []
    safe = [it for it in named if project and Places(real(project)).of(it) == "rules"]
    # A link that isn't followed is an error only if there is no other file to write.
    paths = [files.followed(each, project) for each in safe or named] or candidates(project)
    return {path: files.read(path) if path.exists() else files.Content("") for path in paths}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        yield


def _check(file: Path, content: files.Content, lesson: Lesson) -> None:
    if not content.whole:
        raise InputError("carl.rules.too_long", f"{file} is over 256 KiB.", "Shorten it.")
    if content.odd_line and not lesson.text.isascii():
        raise files.not_utf8(f"{file}, line {content.odd_line}, is not UTF-8, as this lesson is")
    if file.exists() and not os.access(file, os.W_OK):
        raise CarlError("carl.io.failed", f"{file} is read-only.", "Make it writable.")


def _holds(found: Outline, lesson: Lesson) -> bool:
    def gist(text: str) -> list[str]:
        return _SIGNATURE.sub("", text).casefold().rstrip(". ").split()

    intents, wanted = found.intents(), gist(lesson.text)
    return any(
        gist(it.text) == wanted and intents[it.start] >= lesson.intents for it in found.items
    )


def _with(text: str, lesson: Lesson, file: Path) -> str:
    found, ending = outline(text), next(iter(re.findall(r"\r\n|\r|\n", text)), "\n")
    at, opening = _place(found)
    before, after = "".join(found.lines[:at]), "".join(found.lines[at:])
    if before.strip("\ufeff") and before[-1] not in "\r\n":
        before += ending
    changed = before + ending.join([*opening, f"- {lesson.marked}", ""]) + after
    if not _holds(outline(changed), lesson):
        raise InputError(
            "carl.rules.unclosed",
            f"{file} ends inside a code block or a comment, where a lesson would be lost.",
            "Close it.",
        )
    return changed


def _place(found: Outline) -> tuple[int, list[str]]:
    """The line to write at, and the lines that must come first."""
    intents, last = found.intents(), len(found.lines)
    for number, section in reversed([*enumerate(found.sections)]):
        if section.text.casefold() == HEADING.casefold() and intents[section.start] == EVERY:
            end = next((each.start for each in found.sections[number + 1 :]), last)
            end = max(at for at in range(section.start, end) if found.lines[at].strip()) + 1
            in_list = any(item.start < end <= item.end for item in found.items)
            return end, [] if in_list else [""]
    # Under a marked heading, the new section would apply only to that intent.
    marked = [it.level for it in found.sections if it.end == last and it.intents != EVERY]
    gap = [""] if last and found.lines[-1].strip("\ufeff \t\r\n") else []
    return last, [*gap, f"{'#' * min([2, *marked])} {HEADING}", ""]
