"""What CARL depends on, as its own metadata says, and the command that installs a package."""

from collections.abc import Iterable
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from carl.runtime.extras import DISTRIBUTION, EXTRAS, install_command
from carl_core.installed import Dependency, canonical

NEVER_SUGGESTED = {"carl", "carl-core", "carl-studio", DISTRIBUTION}
"""The first three are other people's on PyPI, and CARL itself need not have come from an index."""
_MODULES = {
    "a2a-sdk": "a2a",
    "langgraph": "langgraph.graph",
    "langgraph-checkpoint-sqlite": "langgraph.checkpoint.sqlite",
    "opentelemetry-sdk": "opentelemetry.sdk.trace",
    "opentelemetry-exporter-otlp-proto-http": "opentelemetry.exporter.otlp.proto.http",
    "pyarrow": "pyarrow.parquet",
    # Its top module is lazy, and imports even when tokenizers is broken.
    "transformers": "transformers.models.auto.tokenization_auto",
}


def required(extra: str = "") -> list[Requirement]:
    """What an extra adds. With none, what every install has."""
    declared = map(Requirement, metadata.requires(DISTRIBUTION) or [])
    return [
        each
        for each in declared
        if canonical(each.name) not in NEVER_SUGGESTED
        and _applies(each, extra)
        and not (extra and _applies(each, ""))
    ]


def _applies(requirement: Requirement, extra: str) -> bool:
    return not requirement.marker or requirement.marker.evaluate({"extra": extra})


def dependencies(extras: Iterable[str] = EXTRAS) -> list[Dependency]:
    found = {canonical(each.name): each for extra in extras for each in required(extra)}
    return [
        Dependency(name, _MODULES.get(name, name.replace("-", "_")), str(each.specifier))
        for name, each in sorted(found.items())
    ]


def satisfies(version: str, specifier: str) -> bool:
    try:
        return SpecifierSet(specifier).contains(version, prereleases=True)
    except InvalidVersion:
        return False
    except InvalidSpecifier:
        # Some other package's range that can't be read is no evidence against this version.
        return True


def extras_command(extras: Iterable[str]) -> list[str]:
    return install_command(*(each.requirement for each in dependencies(extras)))
