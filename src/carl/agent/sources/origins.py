"""What a source's name stands for. Nothing here reads a file or touches the network."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import SplitResult, quote, unquote, urlsplit

from carl.agent.files.decoding import printable
from carl.handles.data.safe_files import real_path
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context
from carl_core.errors import InputError
from carl_core.redaction import mask

GITHUB_API = "https://api.github.com"
HUB = "https://huggingface.co"
_NAME = r"\w[\w.-]*|\.\w[\w.-]*"
_HUB_PAGES = {"api", "blog", "collections", "docs", "learn", "models", "papers", "posts", "spaces"}
_GITHUB_PAGES = {"features", "marketplace", "orgs", "settings", "sponsors", "topics"}


@dataclass(frozen=True)
class Local:
    name: str
    path: Path


@dataclass(frozen=True)
class Remote:
    name: str
    kind: Literal["url", "github", "hub"]
    url: str
    own_server: bool = False
    """The person named it in the environment, so it may be on their own network."""
    within: tuple[str, ...] = ()
    """Of a repository: only this folder or file."""


def origin_of(context: Context, given: str) -> Local | Remote:
    scheme, colon, rest = given.strip().partition(":")
    if colon and scheme in ("github", "hf"):
        repository, _, revision = rest.strip("/").partition("@")
        if scheme == "hf":
            return _card(repository, revision)
        return _repository(_endpoint("GITHUB_API_URL", GITHUB_API), repository, revision)
    if scheme.isalnum() and rest.startswith("//"):
        return _from_url(given.strip())
    if not given.strip():
        raise _invalid("The source is empty.")
    path, project = real_path(context.cwd, given), project_of(context)
    name = path.relative_to(project) if path.is_relative_to(project) else path
    return Local(printable(mask(str(name))), path)


def _endpoint(variable: str, default: str) -> str:
    return (os.environ.get(variable) or default).rstrip("/")


def _split(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError as error:
        raise _invalid(f"That URL can't be opened: {error}.") from error


def _from_url(text: str) -> Remote:
    url, api = _split(text), _endpoint("GITHUB_API_URL", GITHUB_API)
    site = url.netloc.rpartition("@")[2].lower()
    host, parts = site.removeprefix("www."), [unquote(p) for p in url.path.split("/") if p]
    own_github = _split(api).netloc.lower().removeprefix("api.")
    if host in ("github.com", own_github) and _names_repository(parts):
        server = api if host == own_github else GITHUB_API
        return _repository(server, "/".join(parts[:2]), "".join(parts[3:4]), tuple(parts[4:]))
    if host in ("huggingface.co", "hf.co", _split(_endpoint("HF_ENDPOINT", HUB)).netloc.lower()):
        size = 3 if parts[:1] == ["datasets"] else 2
        if _names_card(parts, size):
            return _card("/".join(parts[:size]), "".join(parts[size + 1 : size + 2]))
    return Remote(printable(mask(url._replace(netloc=site, fragment="").geturl())), "url", text)


def _names_repository(parts: list[str]) -> bool:
    is_root = len(parts) == 2 or (len(parts) > 3 and parts[2] in ("tree", "blob"))
    return is_root and parts[0] not in _GITHUB_PAGES


def _names_card(parts: list[str], size: int) -> bool:
    if len(parts) < size or parts[0] in _HUB_PAGES:
        return False
    match parts[size:]:
        case [] | ["tree", _] | ["blob" | "raw" | "resolve", _, "README.md"]:
            return True
    return False


def _repository(api: str, repository: str, ref: str, within: tuple[str, ...] = ()) -> Remote:
    repository = repository.removesuffix(".git")
    if not re.fullmatch(rf"(?:{_NAME})/(?:{_NAME})", repository, re.ASCII):
        raise _invalid(f"'{repository}' is not a repository's owner/name.")
    url = f"{api}/repos/{repository}/tarball" + f"/{_revision(ref, '/')}" * bool(ref)
    prefix = "github:" if api == _endpoint("GITHUB_API_URL", GITHUB_API) else "github.com/"
    name = prefix + repository.lower() + f"@{ref}" * bool(ref)
    name += f":{'/'.join(within)}" * bool(within)
    return Remote(printable(mask(name)), "github", url, api != GITHUB_API, within)


def _card(repository: str, revision: str) -> Remote:
    if not re.fullmatch(rf"(?:datasets/)?(?:(?:{_NAME})/)?(?:{_NAME})", repository, re.ASCII):
        raise _invalid(f"'{repository}' is not a model's owner/name.")
    hub, revision = _endpoint("HF_ENDPOINT", HUB), revision or "main"
    url = f"{hub}/{repository}/resolve/{_revision(revision, '')}/README.md"
    name = f"hf:{repository}" + f"@{revision}" * (revision != "main")
    return Remote(mask(name), "hub", url, hub != HUB)


def _revision(text: str, safe: str) -> str:
    if ".." in text or text == "." or not text.isprintable():
        raise _invalid(f"{text!r} is not a branch, a tag or a commit.")
    return quote(text, safe)


def _invalid(message: str) -> InputError:
    hint = "Give a file, a folder, a URL, github:owner/name[@ref] or hf:owner/name."
    return InputError("carl.context.bad_source", message, hint)
