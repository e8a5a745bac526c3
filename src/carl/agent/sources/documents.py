"""A document's bytes as text, in sections that say where they are."""

import codecs
import io
import json
import logging
import re
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from xml.etree.ElementTree import XMLParser

from carl.agent.files.decoding import SAMPLE, encoding_of, masked, with_newlines
from carl.agent.sources.markup import Page, WordBody
from carl.runtime.extras import require_extra
from carl_core.errors import CarlError, InputError
from carl_core.redaction import excerpt

LARGEST = 32 << 20
LONGEST_OUTPUT = 2000
"""Of one notebook cell, whose training log could otherwise fill the source."""
RICH_SUFFIXES = (".pdf", ".docx", ".ipynb")
_HTML = re.compile(
    rb"(?is)(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|html|head|body)"
)
_CHARSET = re.compile(rb"(?i)<meta[^>]{0,200}charset=[\"']?([\w-]{1,30})")

# Without a handler, what pypdf says of a sloppy file would be printed.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


class Section(NamedTuple):
    text: str
    label: str | None = None
    """Such as `page 3`. With none, the text's lines are the file's. If empty, they aren't."""


def kind_of(name: str, start: bytes) -> str:
    suffix = PurePosixPath(name).suffix.lower()
    if start.startswith(b"%PDF-"):
        return "PDF"
    if start.startswith(b"PK\x03\x04"):
        return "Word document"
    if suffix in (".html", ".htm", ".xhtml") or _HTML.match(start):
        return "web page"
    return {".pdf": "PDF", ".docx": "Word document", ".ipynb": "notebook"}.get(suffix, "text")


def sections(name: str, data: bytes, notes: list[str]) -> Iterator[Section]:
    """Masked. A PDF's pages are worked out only as they are asked for."""
    kind = kind_of(name, data[:1024])
    readers = {"PDF": _pdf, "Word document": _word, "web page": _page, "notebook": _notebook}
    if kind != "text" and len(data) > LARGEST:
        raise _unreadable(f"{name} is over {LARGEST >> 20} MB.", "Ingest a part of it.")
    try:
        for each in readers.get(kind, _plain)(name, data, notes):
            yield each._replace(text=masked(with_newlines(each.text)).replace("\0", ""))
    except (CarlError, MemoryError):
        raise
    except Exception as error:
        # A damaged file comes out of these parsers as nearly any kind of exception.
        fault = excerpt(" ".join(str(error).split()), 200).rstrip(".")
        raise _unreadable(
            f"{name} can't be read as a {kind}: {fault}.", "Save it again, or as plain text."
        ) from error


def _decoded(name: str, data: bytes, notes: list[str]) -> str:
    encoding = encoding_of(data[:SAMPLE], name)
    if encoding.name == "cp1252":
        notes += encoding.notes
    return data[len(encoding.mark) :].decode(encoding.name, "replace")


def _plain(name: str, data: bytes, notes: list[str]) -> Iterator[Section]:
    yield Section(_decoded(name, data, notes))


def _page(name: str, data: bytes, notes: list[str]) -> Iterator[Section]:
    declared = _CHARSET.search(data[:4096])
    if declared and encoding_of(data[:SAMPLE], name).name == "cp1252" and _is_known(declared[1]):
        html = data.decode(declared[1].decode(), "replace")
    else:
        html = _decoded(name, data, notes)
    yield Section(Page().text_of(html), "")


def _is_known(charset: bytes) -> bool:
    try:
        return not codecs.lookup(charset.decode()).name.startswith(("utf", "puny", "idna"))
    except LookupError:
        return False


def _pdf(name: str, data: bytes, notes: list[str]) -> Iterator[Section]:
    require_extra("pdf")
    import pypdf

    reader = pypdf.PdfReader(io.BytesIO(data))
    if reader.is_encrypted and not reader.decrypt(""):
        raise _unreadable(f"{name} needs a password.", "Save a copy without one.")
    blank = 0
    for number, page in enumerate(reader.pages, 1):
        text = page.extract_text()
        blank += not text.strip()
        yield Section(text, f"page {number}")
    if blank:
        notes.append(f"There is no text on {blank} of its pages. A scan needs OCR first.")


def _word(name: str, data: bytes, notes: list[str]) -> Iterator[Section]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if "word/document.xml" not in archive.namelist():
            hint = "Unpack it and ingest the folder. `data check` reads a spreadsheet."
            raise _unreadable(f"{name} is a zip archive, and no Word document.", hint)
        for part in ("document", "footnotes", "endnotes"):
            if f"word/{part}.xml" in archive.namelist():
                text = _word_part(archive, archive.getinfo(f"word/{part}.xml"))
                yield Section(text, "" if part == "document" else part)


def _word_part(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> str:
    # `zipfile` keeps to the stated size, but bounds what it unpacks at once only for these two.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it is packed in a way that Word never uses")
    if entry.file_size > LARGEST:
        raise ValueError(f"it unpacks to more than {LARGEST >> 20} MB")
    parser = XMLParser(target=WordBody())
    with archive.open(entry) as file:
        while chunk := file.read(1 << 20):
            parser.feed(chunk)
    return str(parser.close())


def _notebook(name: str, data: bytes, notes: list[str]) -> Iterator[Section]:
    notebook = json.loads(_decoded(name, data, notes))
    if not (isinstance(notebook, dict) and isinstance(notebook.get("cells"), list)):
        raise ValueError("it has no list of cells")
    for number, cell in enumerate(notebook["cells"], 1):
        said = masked("".join(map(_output, cell.get("outputs") or ())))
        if len(said) > LONGEST_OUTPUT:
            said = f"{said[: LONGEST_OUTPUT // 2]}\n[…]\n{said[-LONGEST_OUTPUT // 2 :]}"
        source = "".join(cell.get("source") or "")
        yield Section(f"{source}\n\nOutput:\n{said}" if said else source, f"cell {number}")


def _output(output: dict[str, Any]) -> str:
    if "ename" in output:
        return f"{output['ename']}: {output.get('evalue', '')}\n"
    text = "".join(output.get("text") or output.get("data", {}).get("text/plain") or "")
    return text and text.removesuffix("\n") + "\n"


def _unreadable(message: str, hint: str) -> InputError:
    return InputError("carl.context.unreadable", message, hint)
