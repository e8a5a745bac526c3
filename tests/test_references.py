"""The generators of the references, and the check that `make lint` runs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import yaml
from jsonschema import Draft202012Validator
from pydantic import BaseModel, ValidationError

from carl.cli import binding
from carl.evals import measures
from carl.runtime.validation import keys as paths_of
from carl.train import defaults, sets
from carl.train.schema import Config, Controls, Data, Eval, Stage
from scripts.references import codes, commands, configuration, errors, keys, released
from scripts.references.__main__ import refresh
from scripts.references.markdown import BEGIN, Unfit, below_marker, plain, table
from scripts.references.source import Source

ROOT = Path(__file__).parent.parent
ERRORS = (ROOT / "packages/carl-core/src/carl_core/errors.py").read_text()


def found_in(text, other=""):
    texts = {"carl_core.errors": ERRORS, "carl.one": dedent(text), "carl.other": dedent(other)}
    return codes.find(Source(texts))


def exits_in(text, other=""):
    found = found_in(text, other)
    assert found.unseen == [] and all(code.startswith("carl.") for code in found.places)
    return {it[7:]: sorted(found.exits[it]) for it in found.places if it.startswith("carl.a.")}


@pytest.mark.parametrize(
    ("text", "exits"),
    [
        ('raise InputError("carl.a.b", "m")', {"b": [2]}),
        ('B = "carl.a.b"\ndef f(): raise Refused(B, "m")', {"b": [3]}),
        ("from carl import other\ndef f(): raise CarlError(other.B, 'm')", {"b": [1]}),
        ("from carl.other import B\ndef f(): raise Interrupted(B)", {"b": [130]}),
        ('raise (Refused if x else InputError)("carl.a.b", "m")', {"b": [2, 3]}),
        ('class Own(Refused):\n    pass\nraise Own("carl.a.b", "m")', {"b": [3]}),
        ('context.warn_of(InputError("carl.a.b", "m"))', {"b": []}),
        ('def f(): yield "carl.a.b", "m"', {"b": []}),
        ('E = {"code": "carl.a.b", "message": "m"}\nraise Refused(E["code"], "m")', {"b": [3]}),
        (
            """
            def f(found):
                code, said = ("many", "m") if found else ("none", "n")
                raise InputError(f"carl.a.{code}", said)
            """,
            {"many": [2], "none": [2]},
        ),
        (
            """
            def _bad(said, kind="b"): return Refused(f"carl.a.{kind}", said)
            def f(): raise _bad("m") or _bad("m", kind="c") or _bad("m", "d")
            """,
            {"b": [3], "c": [3], "d": [3]},
        ),
        (
            """
            class Server:
                def __init__(self, family): self._family = family
                def start(self): raise CarlError(f"{self._family}.taken", "m")
            Server("carl.a")
            """,
            {"taken": [1]},
        ),
    ],
)
def test_codes_are_found_however_they_are_written(text, exits):
    assert exits_in(text, 'B = "carl.a.b"' if "other" in text else "") == exits


@pytest.mark.parametrize(
    "code",
    [
        'f"carl.a.{x.kind}"',
        'f"{x.family}.b"',
        '"carl.a." + x',
        '"carl.a.%s" % x',
        '"carl.a.{}".format(x)',
        '".".join(["carl", "a", x])',
        'f"carl.a.{x}"',
    ],
)
@pytest.mark.parametrize("use", ['raise CarlError(CODE, "m")', 'journal.warn(CODE, "m")'])
def test_a_code_that_cannot_be_seen_is_a_fault(code, use):
    assert {*found_in(f"def f(x): {use.replace('CODE', code)}").unseen} == {"carl.one:1"}


def test_what_only_looks_like_a_code_is_none():
    found = found_in(
        """
        def f(error, name):
            import_module(f"carl.{name}.operations"), folder / "carl.yaml"
            if error.code.startswith("carl.a."): raise InputError(error.code, "m")
        """
    )
    assert ([it for it in found.places.values() if "carl.one" in it], found.unseen) == ([], [])


def test_the_catalogue_is_held_to_the_source_both_ways():
    found = found_in('if e.code == "carl.a.typo": raise CarlError("carl.a.new", "m")')
    meanings = dict.fromkeys([*found.places.keys() - {"carl.a.new"}, "carl.a.gone"], "So.")
    listed = {"not_codes": [], "exits": {}, "meanings": {"A": meanings, "B": {"carl.internal": ""}}}
    with pytest.raises(Unfit) as raised:
        [*errors.blocks(found, listed)]
    named = [re.search(r"carl\.(a\.\w+|internal)", fault)[0] for fault in raised.value.args]
    assert named == ["carl.a.new", "carl.a.gone", "carl.internal", "carl.a.typo"]


def test_the_list_of_released_names_only_grows():
    text = released.extended("", {"carl b", "carl a --x"})
    assert released.extended(text, {"carl b", "carl a --x", "c"}) == f"{text}".replace(
        "carl a", "c\ncarl a"
    )
    with pytest.raises(Unfit, match="`carl a --x` is gone"):
        released.extended(text, {"carl b"})


def test_a_check_writes_nothing_and_a_write_keeps_the_opening(scratch):
    (scratch / "a.md").write_text(stale := f"By hand.\n\n{BEGIN}\n\nOld.\n")
    (scratch / "b.md").write_text("No marker.\n")
    writing = dict.fromkeys(["b.md", "a.md"], lambda page: below_marker(page, ["New."]))
    assert refresh(scratch, writing, check=True)[1] == "a.md is stale. Run `make docs`."
    assert (scratch / "a.md").read_text() == stale
    (fault,) = refresh(scratch, writing, check=False)
    assert fault.startswith("b.md: ") and (scratch / "b.md").read_text() == "No marker.\n"
    assert (scratch / "a.md").read_text() == stale.replace("Old", "New")


def test_help_is_never_read_as_markup():
    said = plain("'data.*' or <a>, _b_ and `*`, c_d|e")
    assert table(["x"], [[said]]).endswith(r"| 'data.\*' or \<a>, \_b_ and `*`, c_d\|e |")


@pytest.mark.parametrize("words", ["train", "process run", "eval review", "secret set", "chat"])
def test_the_reference_has_the_flags_of_the_real_help(words):
    options = binding.parse([*words.split(), "--help"]).partition("Options:")[2]
    starts = re.findall(r"^  (-.*?)(?:  |$)", options, re.MULTILINE)
    shown = {*re.findall(r"--[\w-]+", " ".join(starts))} - {"--json", "--debug", "--help"}
    page = "\n".join(commands.blocks())
    section = re.search(rf"^#+ carl {words}\n(.*?)^#", page, re.MULTILINE | re.DOTALL)[1]
    listed = re.findall(r"^\| `(--.*?)`", section, re.MULTILINE)
    assert {*re.findall(r"--[\w-]+", " ".join(listed))} == shown


def test_every_key_has_a_row():
    rows, section = set(), ""
    for block in configuration.blocks():
        section = f"{block[3:]}." if block.startswith("## ") else section
        rows |= {section + it.replace("N.", "") for it in re.findall(r"(?m)^\| `(\S+)`", block)}
    for path in paths_of(Config):
        # These two have one table, wherever they stand.
        key = re.sub(r".*[._]columns\.", "columns.", ".".join(path))
        key = key.replace("stages.", "") if path[-1] not in ("method", "data", "columns") else key
        assert key in rows or (len(path) == 1 and f"## {key}" in configuration.blocks())


class Careless(BaseModel):
    bare: int = 1
    twice: int = 1
    """Default: 2."""


def test_a_key_needs_a_docstring_and_has_one_default():
    with pytest.raises(Unfit, match="needs a docstring"):
        keys.about(Careless, "bare")
    with pytest.raises(Unfit, match="has a default"):
        keys.about(Careless, "twice")


def test_the_figures_in_worked_out_defaults_are_the_real_ones():
    def figures(block, key):
        return [*map(float, re.findall(r"\d[\d.e-]*\d|\d", " ".join(keys.about(block, key))))]

    lora, full, sizes = defaults.LORA_RATES, defaults.FULL_RATES, defaults.BATCH_SIZES
    assert figures(Controls, "learning_rate") == [
        *(lora["sft"], defaults.FEW_ROWS_RATE, defaults.FEW_ROWS, lora["orpo"], lora["dpo"]),
        *(full["sft"], full["orpo"], full["dpo"]),
    ]
    assert all(rates["dpo"] == rates["kto"] == rates["grpo"] for rates in (lora, full))
    assert figures(Controls, "batch_size") == [sizes["sft"], sizes["grpo"]]
    assert figures(Stage, "beta") == [defaults.DPO_BETA]
    assert figures(Controls, "clip") == [defaults.CLIP_FOR_REUSED_SAMPLES, 1]
    assert figures(Controls, "early_stopping") == [Controls(early_stopping="true").early_stopping]
    assert figures(Data, "eval_fraction") == [sets.MOST_SPLIT_TEST]
    assert figures(Data, "dev_fraction") == [sets.MOST_SPLIT_DEV]
    for block in (Controls, Eval):
        assert figures(block, "max_new_tokens") == [measures.OPEN_ENDED_TOKENS]


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("training: {coherence: static, rewards: exact, log_to: wandb, early_stopping: 2}", True),
        ("training: {coherence: {weight: 0.2}, stages: [{method: sft, rewards: [exact]}]}", True),
        ("eval: {retain: old.csv, judge: {models: [local:m, {provider: local, model: n}]}}", True),
        ("eval: {judge: {models: 'local:m'}}\npreprocessing:", True),
        ("model: {base: m, lora: null}\ndata: {train: a, mix: b, columns: {input: null}}", True),
        ("training: {step: 1}", False),
        ("training: {steps: 0}", False),
        ("training: {coherence: liquid}", False),
        ("training: {log_to: mlflow}", False),
        ("training: {stages: [{steps: 1}]}", False),
    ],
)
def test_the_json_schema_agrees_with_the_product(text, valid):
    config = {"model": {"base": "m"}, "data": {"train": "a.csv"}} | yaml.safe_load(text)
    schema = json.loads((ROOT / "docs/carl.schema.json").read_text())
    assert Draft202012Validator(schema).is_valid(config) == valid
    if valid:
        resolved = Config.model_validate(config).model_dump(mode="json")
        Draft202012Validator(schema).validate(resolved)
    else:
        with pytest.raises(ValidationError):
            Config.model_validate(config)


@pytest.mark.slow
def test_the_check_fails_on_a_change_to_the_source_until_the_pages_are_written(scratch):
    for folder in ("src", "packages", "scripts", "docs"):
        shutil.copytree(ROOT / folder, scratch / folder, ignore=shutil.ignore_patterns("*.pyc"))

    def generate(*words, **variables):
        path = os.pathsep.join(str(scratch / it) for it in ("src", "packages/carl-core/src"))
        command = [sys.executable, "-m", "scripts.references", *words]
        env = os.environ | {"PYTHONPATH": path} | variables
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
        assert done.returncode == bool(done.stderr)
        return done.stderr

    def edit(name, old, new):
        file = scratch / "src/carl" / name
        text = file.read_text()
        assert old in text
        file.write_text(text.replace(old, new))

    assert generate("--check", PYTHONHASHSEED="1", COLUMNS="30", LC_ALL="C") == ""
    edit("runtime/index.py", "List runs, newest first.", "List the runs.")
    edit("train/schema/model.py", "rank: PositiveInt = 16", "rank: PositiveInt = 8")
    edit("runtime/registry.py", 'InputError(\n            "carl.run.fin', 'Refused("carl.run.fin')
    edit("runtime/registry.py", "CarlError, InputError", "CarlError, InputError, Refused")
    stale = re.findall(r"docs/(\S+) is stale. Run `make docs`.", generate("--check"))
    assert stale == ["commands.md", "configuration.md", "errors.md", "carl.schema.json"]
    assert generate(PYTHONHASHSEED="2") == generate("--check", PYTHONHASHSEED="3") == ""

    edit("runtime/index.py", '"run.list"', '"run.ls"')
    edit("train/schema/model.py", "dropout", "drop")
    edit("runtime/registry.py", "carl.run.ambiguous", "carl.run.unsure")
    said = generate()
    assert "`carl run list --all` is gone" in said and "`key model.lora.dropout` is gone" in said
    assert "carl.run.unsure (carl.runtime.registry:" in said
