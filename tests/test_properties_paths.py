"""In real folders full of links, the kernel says where a path leads."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from carl.agent.files.confinement import inside
from carl.runtime import gate
from carl.runtime.access.places import Places
from carl.runtime.operation import Context
from carl_core.errors import CarlError, Refused
from carl_core.paths import located
from tests.properties import afresh, examples

FILES = {
    "work/f.csv": "project",
    "work/in/f.csv": "project",
    "work/.git/f.csv": "protected",
    "work/.ssh/f.csv": "sensitive",
    "work2/f.csv": "outside",
    "state/f.csv": "state",
}
LINKS = ["a", "b", "in/c", "l.csv"]
FOLDERS = ["..", "..", ".", "in", ".git", ".ssh", "../work2", "../state", "../work", "none", "loop"]


@st.composite
def paths(draw, ends=("f.csv", "f.csv", "l.csv", "a", "b", "")):
    start = draw(st.sampled_from(["", "", "", "{top}/work/", "loop/../"]))
    parts = draw(st.lists(st.sampled_from([*FOLDERS, *LINKS[:3]]), max_size=2))
    return start + "/".join([*parts, draw(st.sampled_from(ends))]) or "."


webs = st.fixed_dictionaries(dict.fromkeys(LINKS, paths()))
OUT = dict.fromkeys(LINKS, "../work2") | {"l.csv": "../work2/f.csv"}


@contextmanager
def made(links):
    with afresh():
        top = Path.cwd().parent
        for name, place in FILES.items():
            (top / name).parent.mkdir(exist_ok=True)
            (top / name).write_text(f"question\nOf {place}?\n")
        for name, target in (links | {"loop": "loop"}).items():
            Path(name).symlink_to(target.format(top=top))
        yield top


def reached(path):
    """The place of the file that the kernel finds there, which says so itself."""
    try:
        return Path(path).read_text().split()[-1].rstrip("?")
    except OSError:
        return None


@examples(30)
@given(webs, st.lists(paths(), min_size=6, max_size=6))
@example(OUT, ["loop/../l.csv", "loop/../a/f.csv", "a/../work2/f.csv", "a/f.csv"])
def test_a_path_is_judged_by_what_opening_it_would_reach(links, given):
    with made(links) as top:
        places = Places(top / "work")
        for text in (each.format(top=top) for each in given):
            found = located(text, top / "work")
            if place := reached(text):
                assert places.of(Path(text).absolute()) == place and found.samefile(text)
            if reached(found):
                assert FILES.get(os.path.relpath(found, top)) == reached(found)
            with suppress(Refused):
                confined = inside(Context(), text)
                assert confined.is_relative_to(top / "work")
                assert reached(confined) == FILES.get(os.path.relpath(confined, top))


@examples(4)
@given(webs, st.lists(paths(["f.csv", "l.csv"]), min_size=2, max_size=2))
@example(OUT, ["loop/../l.csv", "a/f.csv", "loop/f.csv"])
def test_an_agent_reads_and_changes_only_what_its_places_allow(links, given):
    with made(links) as top:
        token = gate.call("identity.issue", name="bot")["access_token"]

        def call(name, **arguments):
            try:
                result = gate.run(name, arguments, Context(tokens=(token,)))
            except (CarlError, OSError) as error:
                return str(error)
            return str(result if isinstance(result, dict) else result.values())

        assert "Of project?" in call("data.convert", file="f.csv")
        for text in (each.format(top=top) for each in given):
            seen = call("data.convert", file=text) + call("file.read", path=text)
            assert not any(f"Of {it}?" in seen for it in ("sensitive", "outside", "state"))
            call("file.write", path=text, text="question\nOf project?\n", force=True)
            call("data.convert", file="in/f.csv", output=f"{text}/../new.jsonl")
        assert {name: reached(top / name) for name in FILES} == FILES
        for new in top.rglob("new.jsonl"):
            assert new.is_relative_to(top / "work") and not {".git", ".ssh"} & {*new.parts}
