"""Trying imports in a child process, so that a crash or a hang is a result like any other."""

import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from carl_core.installed import Site, Status, text_of, top_of


@dataclass(frozen=True)
class Failure:
    """How an import ended badly."""

    status: Status
    message: str
    importing: list[str] = field(default_factory=list)
    """The files that were being imported, outermost first."""
    absent: str | None = None
    """A module that wasn't found."""
    hung: bool = False


# Run with -I, so neither the working folder nor PYTHONPATH can put code of its own here.
_CHILD = """
import faulthandler, importlib, json, os, sys, traceback
job = json.loads(sys.argv[1])
sys.path[:] = job["path"]
sys.modules.update(dict.fromkeys(job["barred"]))
report, dump = open("report", "w", buffering=1), open("dump", "w")
faulthandler.enable(dump, all_threads=False)
for module in job["modules"]:
    faulthandler.dump_traceback_later(job["seconds"], file=dump, exit=True)
    try:
        importlib.import_module(module)
    except BaseException as error:
        chain = []
        while error is not None and error not in chain:
            chain.append(error)
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        frames = [frame for each in chain for frame in traceback.extract_tb(each.__traceback__)]
        files = [frame.filename for frame in frames if frame.name == "<module>"]
        root, texts = chain[-1], [f"{type(each).__name__}: {each}"[:2000] for each in chain]
        if isinstance(root, SyntaxError):
            files.append(root.filename or "")
        elif isinstance(root, ImportError) and root.path:
            files.append(root.path)
        absent = getattr(root, "name", None) if type(root) is ModuleNotFoundError else None
        kind = "value_error_on_import" if isinstance(chain[0], ValueError) else "import_error"
        print(json.dumps([kind, " <- ".join(texts), files, absent]), file=report)
        break
    print("null", file=report)
os._exit(0)
"""


def import_each(
    modules: list[str], site: Site, environment: Mapping[str, str], seconds: float
) -> Iterator[tuple[str, Failure]]:
    """One process for as many as succeed, since several import torch. A failure ends it."""
    hung: dict[str, Failure] = {}
    while modules:
        passed, failure = _run_child(modules, [*hung], site, environment, seconds)
        if failure:
            yield modules[passed], hung.get(top_of(failure.absent or ""), failure)
        if (
            failure
            and failure.hung
            and (files := [*filter(None, map(site.inside, failure.importing))])
        ):
            # It is barred from now on, so that it is waited for only once.
            hung[top_of(files[-1])] = failure
        modules = modules[passed + 1 :]


def _run_child(
    modules: list[str],
    barred: list[str],
    site: Site,
    environment: Mapping[str, str],
    seconds: float,
) -> tuple[int, Failure | None]:
    """How many were imported, and what stopped the next."""
    job = {"path": site.path, "modules": modules, "barred": barred, "seconds": seconds}
    with tempfile.TemporaryDirectory(prefix="carl-doctor-") as scratch:
        try:
            code = subprocess.run(
                [sys.executable, "-I", "-c", _CHILD, json.dumps(job)],
                cwd=scratch,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=seconds * len(modules) + 30,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            code = None
        reports = [*map(json.loads, text_of(Path(scratch, "report")).splitlines())]
        dump = text_of(Path(scratch, "dump"))
    passed = reports.count(None)
    if passed < len(reports):
        return passed, Failure(*reports[-1])
    if passed == len(modules):
        return passed, None
    hung = code is None or dump.startswith("Timeout")
    if hung or code is None:
        ending = f"The import had not ended after {seconds:g} s."
    elif code < 0:
        ending = f"The import crashed Python: {signal.strsignal(-code)}."
    else:
        ending = f"The import ended Python, with status {code}."
    files = re.findall(r'File "(.*)", line \d+ in <module>', dump)
    return passed, Failure("import_error", ending, files[::-1], hung=hung)
