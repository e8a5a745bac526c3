"""What state a dependency is in, whose fault that is, and what mends it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from carl_core.importing import Failure, import_each
from carl_core.installed import REQUIREMENT, Dependency, Finding, Site, canonical


def probe(
    wanted: Sequence[Dependency], site: Site, environment: Mapping[str, str], seconds: float
) -> list[Finding]:
    found = {each.name: site.examine(each) for each in wanted}
    tried = [each for each in wanted if found[each.name].status == "ok"]
    failures = dict(import_each([each.module for each in tried], site, environment, seconds))
    for each in tried:
        if failure := failures.get(each.module):
            cause = _Inquiry(site, found, failure).cause(each.name)
            found[each.name] = replace(
                cause,
                dependency=each,
                status=failure.status,
                version=found[each.name].version,
                detail=_in_brief(failure),
            )
    return [*found.values()]


def _in_brief(failure: Failure) -> str:
    # transformers advises upgrading itself, whichever package is at fault.
    said = " ".join(failure.message.partition("\nTry: ")[0].split())[:400]
    return f"{said} (in {failure.importing[-1]})" if failure.importing else said


class _Inquiry:
    """Which package made an import fail. The answer's `blamed`, `remove` and `install` count."""

    def __init__(self, site: Site, known: Mapping[str, Finding], failure: Failure) -> None:
        self._site, self._known, self._failure = site, known, failure
        self._said = failure.message

    def cause(self, name: str) -> Finding:
        # Top-level code only: a function that raises is usually just refusing its caller.
        involved = [name, *filter(None, map(self._site.owner, self._failure.importing))]
        return next(self._suspects(involved))

    def _suspects(self, involved: list[str]) -> Iterator[Finding]:
        """The likeliest first."""
        innermost = involved[-1]
        yield from filter(_is_amiss, map(self._ours, reversed(involved)))
        yield from self._named_in_message()
        if absent := self._failure.absent:
            yield from filter(_is_amiss, map(self._examine, self._site.needs(innermost)))
            folder = absent.replace(".", "/")
            holder = self._site.provider(f"{folder}/") or self._site.provider(f"{folder}.")
            holder = holder or (None if self._failure.importing else innermost)
            # A module's name need not be its package's, so no name is guessed for pip.
            yield self._reinstalled(holder) if holder else self._upgraded(innermost)
        for name in reversed(involved):
            for finding in map(self._examine, self._site.needs(name)):
                if finding.status == "wrong_version":
                    yield finding
        if re.search(r"size changed|NumPy 1\.x|undefined symbol|::\w+ does not exist", self._said):
            # It was compiled against another version of something.
            yield self._upgraded(innermost)
        yield self._reinstalled(innermost)

    def _named_in_message(self) -> Iterator[Finding]:
        """transformers checks its dependencies, and raises in its own frames."""
        for pattern in (
            r"(\S+) is required for a normal functioning of this module",
            r"Unable to compare versions for (\S+): need=",
            r"The '(\S+)' distribution was not found",
            r"No package metadata was found for (\S+)",
        ):
            if (said := re.search(pattern, self._said)) and (it := REQUIREMENT.match(said[1])):
                name = canonical(it[1])
                finding = self._examine(Dependency(name, name.replace("-", "_"), it[2] or ""))
                yield finding if _is_amiss(finding) else self._reinstalled(name)
                return

    def _ours(self, name: str) -> Finding:
        module = name.replace("-", "_")
        ours = self._known[name].dependency if name in self._known else Dependency(name, module)
        finding = self._site.examine(ours)
        # A file that no package claims has no name that pip could be given.
        return finding if name in self._known or finding.remove else replace(finding, status="ok")

    def _examine(self, needed: Dependency) -> Finding:
        """Against both its user's range and ours."""
        ours = self._known[needed.name].dependency.specifier if needed.name in self._known else ""
        both = dict.fromkeys(filter(None, f"{needed.specifier},{ours}".split(",")))
        return self._site.examine(needed._replace(specifier=",".join(both)))

    def _reinstalled(self, name: str) -> Finding:
        finding = self._ours(name)
        if not finding.version or self._site.is_shadowed(finding.dependency):
            return replace(finding, blamed=name, install=())
        pinned = f"{name}=={finding.version.partition('+')[0]}"
        return replace(finding, blamed=name, install=["--force-reinstall", "--no-deps", pinned])

    def _upgraded(self, name: str) -> Finding:
        finding = self._reinstalled(name)
        wanted = ["--upgrade", finding.dependency.requirement]
        return replace(finding, install=wanted) if finding.install else finding


def _is_amiss(finding: Finding) -> bool:
    return finding.status != "ok"
