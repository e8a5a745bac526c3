"""The images that tools return. Their bytes are beside the session's log, and go with it."""

import hashlib
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from carl.agent import sessions
from carl.handles.browser.images import read
from carl.llm import images
from carl.llm.types import Image, Message
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from carl_core.files import atomic_path

LOST = "was shown here, and its file is gone"


def taken(caller: Context, value: Any, notes: list[str]) -> Iterator[bytes]:
    """Of the images that a result names. The model is told of one that can't be had."""
    if not isinstance(value, Mapping):
        return
    for each in filter(None, [value.get("image"), *value.get("more_images", ())]):
        try:
            if found := read(caller, {"image": each}):
                images.measured(found[1])
                yield found[1]
        except (CarlError, ValueError, OSError) as error:
            notes.append(f"Its image can't be shown: {error}")


def kept(session: str, data: bytes) -> Image:
    image = Image(hashlib.sha256(data).hexdigest(), *images.measured(data))
    file = file_of(session, image)
    file.parent.mkdir(mode=0o700, exist_ok=True)
    with atomic_path(file) as scratch:
        scratch.write_bytes(data)
    return image


def file_of(session: str, image: Image) -> Path:
    suffix = image.media_type.removeprefix("image/")
    return sessions.folder_of(session) / "images" / f"{image.sha256[:32]}.{suffix}"


def sent(session: str, messages: Sequence[Message]) -> Iterator[Message]:
    """With the bytes of the latest images, and words for the others."""
    for message in images.latest(messages):
        whole = [_loaded(session, each) for each in message.images]
        if not all(each.base64 for each in whole):
            yield images.in_words(message, LOST)
        else:
            yield replace(message, images=(*whole,)) if whole else message


def _loaded(session: str, image: Image) -> Image:
    file = file_of(session, image)
    data = file.read_bytes() if file.is_file() else b""
    is_whole = hashlib.sha256(data).hexdigest() == image.sha256
    return replace(image, base64=b64encode(data).decode()) if is_whole else image
