"""`carl context`: documents, repositories and model cards as passages to search."""

import base64
import gzip
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from carl import call
from carl.agent.sources import archives, documents, passages, store
from carl.agent.sources.origins import origin_of
from carl.runtime.operation import Context
from tests.test_file_tools import KEY, failure, forbid, put

TARBALL = "/api/v3/repos/me/tool/tarball"


@pytest.fixture
def server(monkeypatch):
    """Stands in for GitHub, the Hub and any site. A page is bytes, a status, or where to go."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            stand_in.asked.append((self.path, self.headers["Authorization"]))
            page = stand_in.pages.get(self.path, 404)
            self.send_response({bytes: 200, str: 302}.get(type(page), page))
            if isinstance(page, str):
                self.send_header("Location", page)
            self.end_headers()
            self.wfile.write(page if isinstance(page, bytes) else b"")

        def log_message(self, *said):
            """Quiet."""

    with HTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        stand_in.pages, stand_in.asked = {}, []
        stand_in.url = f"http://127.0.0.1:{stand_in.server_port}"
        monkeypatch.setenv("GITHUB_API_URL", f"{stand_in.url}/api/v3")
        monkeypatch.setenv("HF_ENDPOINT", stand_in.url)
        for name in ("HF_HUB_OFFLINE", "GITHUB_TOKEN", "GH_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=stand_in.serve_forever, args=(0.005,), daemon=True).start()
        yield stand_in
        stand_in.shutdown()


def tarball(files, top="me-tool-1a2b3c/", **headers):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1, pax_headers=headers) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name if name.startswith("/") else top + name)
            if isinstance(content, Path):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, str(content), ""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content.encode()))
    return packed.getvalue()


def pdf(*pages, password=None):
    writer, saved = pypdf.PdfWriter(), io.BytesIO()

    def table(**items):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in items.items()})

    font = table(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        stream.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = table(Font=table(F1=font))
        page.replace_contents(stream)
    if password:
        writer.encrypt(password)
    writer.write(saved)
    return saved.getvalue()


def docx(body, prologue="", part="word/document.xml"):
    saved, names = io.BytesIO(), "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            part, f'{prologue}<document xmlns="{names}"><body>{body}</body></document>'
        )
    return saved.getvalue()


def found(query, run=call, **arguments):
    result = run("context.search", query=query, **arguments)
    return {each["place"]: each["text"] for each in result["passages"]}


def test_ingest_search_list_remove(carl, monkeypatch):
    filler = "Nothing of note here. " * 12
    put({"guide.md": f"# Data\n\n{filler}\n\n# Warm-up\n\nWarm up the [bold]rate.\x1b[2J\n"})
    assert "Ingested guide.md: 2 passages from 1 file." in carl("context", "ingest", "guide.md").out
    shown = carl("context", "search", "how do I do warming?").out
    assert shown.startswith("guide.md:5\n  # Warm-up") and "[bold]" in shown and "\x1b" not in shown
    put({"guide.md": "Cosine decay.", "../other/x": ""})
    assert "again" in carl("context", "ingest", "./guide.md").out
    assert found("warm cosine") == {"guide.md:1": "Cosine decay."}
    assert carl("context", "list").out.splitlines()[1].split()[2:] == ["1", "1", "13", "guide.md"]
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("../other")
        assert call("context.list") == [] and found("cosine") == {}
    assert "Did you mean guide.md?" in carl("context", "remove", "guide.txt").err
    assert carl("context", "remove", "./guide.md").code == 0
    assert "Nothing has been ingested" in carl("context", "search", "cosine").out


def test_a_rare_word_outranks_a_common_one_and_a_query_stays_text():
    put({f"d/{n}.md": "the model model model is trained" for n in range(30)})
    put(
        {
            "d/rare.md": "A model with dropout.",
            "d/zh.md": "模型的学习率很低",
            "d/a.py": "max_steps = 3",
        }
    )
    call("context.ingest", source="d")
    assert next(iter(found("model dropout"))) == "d/rare.md:1"
    assert len(found("model")) == 5 and len(found("model", limit=1000)) == 20
    assert [*found("学习率")] == ["d/zh.md:1"] and [*found("max steps")] == ["d/a.py:1"]
    assert [*found("\"dropout* NEAR( text: ^ -- '; DROP \0")] == ["d/rare.md:1"]
    assert failure(call, "context.search", query="?!").exit_code == 2


@given(st.lists(st.sampled_from(["word ", "x" * 700, "\n", "\n\n", "\n\n# H\n", "a. " * 90])))
def test_passages_lose_nothing_and_know_their_line(pieces):
    text = "".join(pieces)
    cut = [*passages.cut(text)]
    assert "".join("".join(piece.split()) for _, piece in cut) == "".join(text.split())
    for line, piece in cut:
        assert len(piece) <= passages.LENGTH and piece.split("\n")[0] in text.split("\n")[line - 1]


NOTEBOOK = {
    "cells": [
        {"source": ["# Title"]},
        {"source": "print('zebra')", "outputs": [{"text": ["7\n"]}, {"data": {"image/png": "AA"}}]},
    ]
}
PAGE = "<html><script>zebra()</script><nav>zebra</nav><h2>A &amp; B</h2><p>A\n <b>zeb</b>ra</p>"
PAGE += "<table><tr><td>1</td><td>2</td></tr></table><pre>if x:\n  y</pre>R&D"
WORD = '<p><pPr><pStyle val="Heading1"/></pPr><r><t>Zeb</t></r><r><t>ra</t></r></p>'
WORD += "<tbl><tr><tc><p><r><t>a</t></r></p></tc><tc><p><r><t>b</t></r></p></tc></tr></tbl>"


@pytest.mark.parametrize(
    ("name", "content", "where", "text"),
    [
        ("a.pdf", pdf("A horse", "A zebra", ""), "page 2", "A zebra"),
        ("a.docx", docx(WORD), "part 1", "# Zebra\n\na | b |"),
        ("a.ipynb", json.dumps(NOTEBOOK), "cell 2", "print('zebra')\n\nOutput:\n7"),
        ("a.html", PAGE, "part 1", "## A & B\n\nA zebra\n\n1 | 2\n\nif x:\n  y\n\nR&D"),
        ("b.html", "<meta charset=koi8-r>zebra да".encode("koi8-r"), "part 1", "zebra да"),
        ("a.txt", "\r\nzebra é\r\n".encode("utf-16"), "2", "zebra é"),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_each_kind_of_document_from_a_file_and_a_url(server, name, content, where, text):
    put({name: content})
    server.pages[f"/{name}"] = Path(name).read_bytes()
    for source in (name, f"{server.url}/{name}"):
        call("context.ingest", source=source, allow_private=["127.0.0.1"])
        assert found("zebra", source=source) == {f"{name}:{where}": text}


def test_what_cant_be_read_says_why_and_replaces_nothing(monkeypatch, capfd):
    monkeypatch.setattr(documents, "LARGEST", 100_000)
    cases = [
        ("a.pdf", pdf("x", password="pw"), "needs a password"),
        ("a.pdf", pdf("x")[:300], "can't be read as a PDF"),
        ("a.pdf", pdf(""), "OCR"),
        ("a.docx", docx("<p>" + " " * 200_000 + "</p>"), "unpacks to more"),
        ("a.docx", docx("<t>&a;</t>", '<!DOCTYPE d [<!ENTITY a "aaa">]>'), "document type"),
        ("a.docx", docx("", part="xl/workbook.xml"), "no Word document"),
        ("a.ipynb", '{"cells": [3]}', "can't be read as a notebook"),
        ("a.ipynb", "[" * 50_000, "can't be read as a notebook"),
        ("a.md", b"\x89PNG\0\0", "binary"),
        ("a.md", " \n", "no text"),
    ]
    put({"a.md": "zebra"})
    call("context.ingest", source="a.md")
    for name, content, said in cases:
        put({name: content})
        error = failure(call, "context.ingest", source=name)
        assert said in error.message and error.exit_code == 2
    assert found("zebra") == {"a.md:1": "zebra"} and capfd.readouterr() == ("", "")


def test_an_agent_gets_no_secret_and_nothing_withheld(agent, scratch):
    put({".env": "zebra", "../out/n.md": "zebra out", "../out/.env": "zebra", "test.csv": "zebra"})
    put({"a.md": f"zebra {KEY}"})
    Path("link.md").symlink_to("../out/n.md")
    bot = agent()
    for source in ("../out/n.md", "link.md", "../out"):
        assert failure(bot.call, "context.ingest", source=source).code == "carl.approval.required"
    for source in (".env", "../out/.env", "../state/carl.db"):
        assert failure(call, "context.ingest", source=source).code == "carl.context.sensitive"
    call("context.ingest", source=".")
    call("context.ingest", source="../out")
    allowed = {"a.md:1": "zebra [secret]", f"{scratch.parent}/out/n.md:1": "zebra out"}
    assert found("zebra", bot.call) == allowed | {"test.csv:1": "zebra"}
    assert not any(KEY.encode() in each.read_bytes() for each in Path("../state").glob("carl.db*"))
    forbid("test*")
    assert found("zebra", bot.call) == allowed
    assert bot.call("context.ingest", source=".")["files"] == 1


def test_caps_are_reported(monkeypatch):
    monkeypatch.setattr(passages, "PER_SOURCE", 3000)
    monkeypatch.setattr(store, "PER_PROJECT", 4000)
    put(dict.fromkeys("abc", ("word " * 200 + "\n\n") * 5))
    first, second = (call("context.ingest", source=name) for name in "ab")
    assert not first["complete"] and "3,000 characters, so it is cut at a:7" in first["notes"][0]
    assert "4,000 characters in all, so this one is cut at b:3" in second["notes"][1]
    assert failure(call, "context.ingest", source="c").code == "carl.context.full"
    assert call("context.ingest", source="a")["passages"] == first["passages"]
    assert "Only part of a was ingested." in call("context.search", query="absent")["notes"]


def test_a_repository(server, scratch):
    files = dict.fromkeys(["README.md", "src/a.py", ".env", "../up", "/abs", "a\nb"], "zebra")
    files |= {"link": scratch, "x.png": "\0\1", "uv.lock": "zebra", "node_modules/a.js": "zebra"}
    server.pages = {TARBALL: "/codeload", "/codeload": tarball(files, comment="1a2b3c")}
    done = call("context.ingest", source="github:me/tool")
    assert [*found("zebra")] == ["README.md:1", "src/a.py:1"] and [*scratch.iterdir()] == []
    assert done["complete"] and [each.split(", as ")[1] for each in done["notes"]] == [
        *("sensitive: .env.", "oddly named: 3.", "links or devices: link."),
        *("binary: x.png.", "generated: uv.lock."),
    ]
    assert call("context.ingest", source=f"{server.url}/me/tool.git")["replaced"]
    server.pages[f"{TARBALL}/v1"] = server.pages["/codeload"]
    part = call("context.ingest", source=f"{server.url}/me/tool/tree/v1/src")["source"]
    assert (part, [*found("zebra", source=part)]) == ("github:me/tool@v1:src", ["src/a.py:1"])
    assert "--sign-in" in failure(call, "context.ingest", source="github:me/tool@none").hint


def test_a_full_source_keeps_the_readme_however_late_it_comes(server, monkeypatch):
    monkeypatch.setattr(passages, "PER_SOURCE", 1000)
    names = ["a.json", "b/tests/t.py", "c.py", "docs/d.md", "z/README.md", "zz.csv"]
    server.pages[TARBALL] = tarball(dict.fromkeys(names, "zebra " * 50))
    done = call("context.ingest", source="github:me/tool")
    assert {*found("zebra")} == {"z/README.md:1", "docs/d.md:1", "c.py:1"}
    assert not done["complete"] and "a.json, b/tests/t.py, zz.csv" in done["notes"][0]


def test_bombs_and_damaged_archives(server, monkeypatch):
    monkeypatch.setattr(archives, "MOST_UNPACKED", 1 << 20)
    monkeypatch.setattr(archives, "MOST_ENTRIES", 20)
    for files, said in [
        ({"a.md": "zebra", "bomb": "\0" * (5 << 20), "b.md": "zebra"}, "first 1 MB"),
        ({"a.md": "zebra"} | {str(n): "" for n in range(30)}, "first 20 entries"),
    ]:
        server.pages[TARBALL] = tarball(files)
        done = call("context.ingest", source="github:me/tool")
        assert (done["files"], done["complete"]) == (1, False) and said in done["notes"][0]
    whole = tarball({"a.md": "horse"})
    endless = tarball({"a.md": "horse"}, comment="x" * 500_000)
    for body in (whole[:-30], whole[:-8] + bytes(8), b"<html>", gzip.compress(b"x" * 600), endless):
        server.pages[TARBALL] = body
        error = failure(call, "context.ingest", source="github:me/tool")
        assert error.code == "carl.context.bad_archive"
    assert found("zebra horse") == {"a.md:1": "zebra"}


def test_a_token_is_sent_only_when_asked_and_only_to_the_api(server, monkeypatch, agent):
    server.pages = {TARBALL: f"{server.url}/codeload", "/codeload": tarball({"a.md": "zebra"})}
    private = {"source": "github:me/tool", "sign_in": True}
    assert failure(call, "context.ingest", **private).code == "carl.context.no_token"
    monkeypatch.setenv("GITHUB_TOKEN", token := "ghp_" + "t0ken" * 8)
    call("context.ingest", source="github:me/tool")
    call("context.ingest", **private)
    login = f"Basic {base64.b64encode(f'x-access-token:{token}'.encode()).decode()}"
    assert [sent for _, sent in server.asked] == [None, None, login, None]
    asked = failure(agent().call, "context.ingest", **private).context["approval"]
    assert "secret" in [each["effect"] for each in asked["uses"]]
    assert failure(call, "context.ingest", source=server.url, sign_in=True).exit_code == 2


def test_a_model_card(server, monkeypatch):
    monkeypatch.delenv("GITHUB_API_URL")
    server.pages["/me/model/resolve/main/README.md"] = b"---\nlicense: mit\n---\n# Model"
    assert call("context.ingest", source="hf:me/model")["source"] == "hf:me/model"
    assert call("context.ingest", source=f"{server.url}/me/model/blob/main/README.md")["replaced"]
    assert "license: mit" in found("licenses")["README.md:1"]
    assert failure(call, "context.ingest", source="hf:me/none").code == "carl.context.not_found"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert failure(call, "context.ingest", source="hf:me/model").code == "carl.context.offline"
    assert len(server.asked) == 3


def test_private_addresses_are_refused_also_after_a_redirect(server, agent):
    assert failure(call, "context.ingest", source=f"{server.url}/a").code == "carl.url.private"
    asking = failure(agent().call, "context.ingest", source="hf:me/model")
    assert asking.code == "carl.approval.required" and server.asked == []
    server.pages[TARBALL] = f"http://localhost:{server.server_port}/b"
    assert failure(call, "context.ingest", source="github:me/tool").code == "carl.url.private"
    assert len(server.asked) == 1


def test_what_names_stand_for(server, monkeypatch):
    for name in ("github:me", "github:me/..", "github:me/tool@../../x", "hf:a/b/c", "hf:a/b?c", ""):
        assert failure(call, "context.ingest", source=name).code == "carl.context.bad_source"
    assert "hf:me/model" in failure(call, "context.ingest", source="me/model").hint
    monkeypatch.delenv("GITHUB_API_URL")
    monkeypatch.delenv("HF_ENDPOINT")
    api, hub = "https://api.github.com/repos/a/b/tarball", "https://huggingface.co"
    expected = {
        "github:a/b@fix/x": f"{api}/fix/x",
        "https://www.github.com/a/b/?tab=readme": api,
        "hf:gpt2": f"{hub}/gpt2/resolve/main/README.md",
        "https://hf.co/a/b/tree/v2": f"{hub}/a/b/resolve/v2/README.md",
        f"{hub}/datasets/a/b": f"{hub}/datasets/a/b/resolve/main/README.md",
    } | {page: page for page in (f"{hub}/docs/trl", "https://github.com/a/b/issues/1")}
    # Names are only parsed here, and nothing is fetched.
    assert {name: origin_of(Context(), name).url for name in expected} == expected
    assert origin_of(Context(), "https://me:pw@a.example/x#y").name == "https://a.example/x"
