"""`carl update`. It installs nothing."""

import shlex
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from carl.runtime import extras
from carl.runtime.operation import Context, Event, Use, operation

if TYPE_CHECKING:
    from packaging.version import Version

    from carl_core.installed import Finding


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    # First, so that without consent not even pip is started.
    yield Use("read", consent="updates")
    from carl.workspace import package_index

    yield from map(package_index.use_of, package_index.configured(context).urls)


@operation(_effects)
def update(context: Context) -> dict[str, Any]:
    from concurrent.futures import ThreadPoolExecutor

    from carl.workspace import package_index

    indexes, installed = package_index.configured(context), _installed()
    for url in indexes.urls:
        context.require(package_index.use_of(url))
    places = [*map(package_index.shown, indexes.urls)]
    context.emit(Event("activity", f"Asking {', '.join(places)} about {len(installed)} packages."))

    def compared(finding: "Finding") -> dict[str, Any]:
        name = finding.dependency.name
        found = (package_index.releases(http, url, name, context) for url in indexes.urls)
        return _compared(finding, {version for each in found for version in each})

    with package_index.client(indexes) as http, ThreadPoolExecutor(6) as pool:
        # One alone, so that an index that is down is waited for once.
        packages = [*map(compared, installed[:1]), *pool.map(compared, installed[1:])]
    # Ranges and not pins, so that the installer can keep the packages fit for each other.
    wanted = [each["name"] + each["supported"] for each in packages if each["newer_supported"]]
    command = shlex.join(extras.install_command("--upgrade", *wanted)) if wanted else None
    return {"indexes": places, "packages": packages, "command": command}


def _installed() -> list["Finding"]:
    from carl.runtime.extras import EXTRAS
    from carl.workspace import requirements
    from carl_core.installed import Site

    site = Site(sys.path, requirements.satisfies)
    found = map(site.examine, requirements.dependencies(["", *EXTRAS]))
    return [each for each in found if each.version]


def _compared(finding: "Finding", offered: set["Version"]) -> dict[str, Any]:
    from packaging.version import Version

    from carl.workspace.requirements import satisfies

    name, _, supported = finding.dependency
    newer = sorted(each for each in offered if each > Version(str(finding.version)))
    fitting = [each for each in newer if satisfies(str(each), supported)]
    return {
        "name": name,
        "installed": finding.version,
        "supported": supported,
        "latest": str(max(offered)) if offered else None,
        "newer": bool(newer),
        "newer_supported": str(fitting[-1]) if fitting else None,
    }
