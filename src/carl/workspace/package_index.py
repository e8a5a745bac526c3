"""The package indexes that pip is set up for, and the releases that they offer this Python."""

import ast
import json
import os
import platform
import ssl
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx2
from packaging import tags, utils
from packaging.version import Version

from carl.handles.data.addresses import is_public
from carl.runtime import children, extras
from carl.runtime.operation import Context, Use
from carl.workspace import requirements
from carl_core.errors import CarlError, InputError
from carl_core.redaction import excerpt

PYPI = "https://pypi.org/simple"
ACCEPT = "application/vnd.pypi.simple.v1+json, application/vnd.pypi.simple.v1+html;q=0.5, */*;q=0.1"
MOST_BYTES = 64 << 20
File = dict[str, Any]


@dataclass(frozen=True)
class Indexes:
    urls: list[str]
    cert: str | None
    proxy: str | None


def configured(context: Context) -> Indexes:
    options = _pip_options(context)
    if options.get("no-index", "no").lower() not in ("", "0", "no", "n", "false", "f", "off"):
        raise _invalid("pip is set to use no index.", "Unset no-index: see `pip config debug`.")
    urls = [options.get("index-url") or PYPI, *options.get("extra-index-url", "").split()]
    if not all(url.startswith(("https://", "http://")) and host_of(url) for url in urls):
        raise _invalid("One of pip's indexes is not an http(s) URL.", "See `pip config debug`.")
    cert = options.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE")
    return Indexes([*dict.fromkeys(url.rstrip("/") for url in urls)], cert, options.get("proxy"))


def _pip_options(context: Context) -> dict[str, str]:
    if not extras.has_pip():
        names = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
        return {"index-url": next(filter(None, map(os.environ.get, names)), "")}
    listed = subprocess.run(
        [sys.executable, "-E", "-P", "-m", "pip", "config", "list"],
        env=children.for_an_installer(context),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if listed.returncode:
        said = excerpt((listed.stderr or listed.stdout).strip(), 300)
        raise _invalid(f"pip can't read its settings: {said}", "See `pip config debug`.")
    pairs = [line.partition("=") for line in listed.stdout.splitlines()]
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, _, value in pairs
        if key.startswith(section)
    }


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.update.no_index", message, hint)


def host_of(url: str) -> str | None:
    try:
        return httpx2.URL(url).host or None
    except httpx2.InvalidURL:
        return None


def shown(url: str) -> str:
    """Without a password."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def use_of(url: str) -> Use:
    host = host_of(url) or ""
    try:
        private = not is_public(host)
    except ValueError:
        private = "." not in host or host.endswith((".localhost", ".local", ".internal"))
    return Use("network", host=host, private=private, consent="updates")


def client(indexes: Indexes) -> httpx2.Client:
    verify: ssl.SSLContext | bool = True
    if cert := indexes.cert:
        file, folder = (None, cert) if Path(cert).is_dir() else (cert, None)
        verify = ssl.create_default_context(cafile=file, capath=folder)
    return httpx2.Client(headers={"Accept": ACCEPT}, verify=verify, proxy=indexes.proxy, timeout=20)


def releases(http: httpx2.Client, index: str, name: str, context: Context) -> set[Version]:
    try:
        return set(filter(None, map(_installable, _files(http, f"{index}/{name}/", context))))
    except (httpx2.HTTPError, ValueError, KeyError, TypeError, AttributeError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"it answered {status}" if status else f"{type(error).__name__}: {error}"
        raise CarlError(
            "carl.update.unreachable",
            f"Can't ask {shown(index)} about {name}: {excerpt(cause, 200)}.",
            "Check the network, and pip's index with `pip config debug`.",
        ) from None


def _files(http: httpx2.Client, url: str, context: Context) -> list[File]:
    request = http.build_request("GET", url)
    for _ in range(6):
        response = http.send(request, stream=True)
        try:
            if response.next_request:
                request = response.next_request
                context.require(use_of(str(request.url)))
                continue
            if response.status_code == 404:
                return []
            response.raise_for_status()
            page = b"".join(_capped(response.iter_bytes()))
        finally:
            response.close()
        if "json" in response.headers.get("content-type", ""):
            return list(json.loads(page)["files"])
        links = _Links()
        links.feed(page.decode(errors="replace"))
        return links.files
    raise ValueError("it keeps redirecting")


def _capped(pieces: Iterator[bytes]) -> Iterator[bytes]:
    size = 0
    for piece in pieces:
        if (size := size + len(piece)) > MOST_BYTES:
            raise ValueError("its page is over 64 MiB")
        yield piece


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.files: list[File] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := (given := dict(attrs)).get("href")):
            name = unquote(urlsplit(href).path.rpartition("/")[2])
            python, yanked = given.get("data-requires-python"), "data-yanked" in given
            self.files.append({"filename": name, "requires-python": python, "yanked": yanked})


@cache
def _our_tags() -> frozenset[tags.Tag]:
    return frozenset(tags.sys_tags())


def _installable(file: File) -> Version | None:
    python = file.get("requires-python") or ""
    if file.get("yanked") or not requirements.satisfies(platform.python_version(), python):
        return None
    name = file["filename"]
    try:
        if not name.endswith(".whl"):
            version = utils.parse_sdist_filename(name)[1]
        else:
            _, version, _, built_for = utils.parse_wheel_filename(name)
            if built_for.isdisjoint(_our_tags()):
                return None
    except ValueError:
        # An egg or an installer of old, which pip passes over too.
        return None
    # +cpu and +cu128 are builds of one release.
    return None if version.is_prerelease else Version(version.public)
