"""Hashes are stored, so they are held to a second implementation, and to what they identify."""

import hashlib
import json
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from carl.data.dataset import Dataset
from carl.data.readers import Files
from carl.data.rows import Row
from carl.data.splits import split_off
from carl_core.hashing import derive_seed, hash_file, hash_value
from tests.properties import afresh, examples

texts = st.text('ab",:\\\né😀', max_size=3)
scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | texts
values = st.recursive(
    scalars,
    lambda it: st.lists(it, max_size=3) | st.dictionaries(texts, it, max_size=3),
    max_leaves=6,
)


def spelt(value):
    """Keys in order, no spaces, and only ASCII."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{spelt(key)}:{spelt(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spelt, value)) + "]"
    if isinstance(value, str):
        escapes = {'"': r"\"", "\\": r"\\", "\n": r"\n", "é": r"\u00e9", "😀": r"\ud83d\ude00"}
        return '"' + "".join(escapes.get(each, each) for each in value) + '"'
    return {"None": "null", "True": "true", "False": "false"}.get(repr(value), repr(value))


@examples(50)
@given(values)
def test_a_value_has_the_hash_of_its_one_spelling(value):
    expected = hashlib.sha256(spelt(value).encode("ascii")).hexdigest()
    stored = json.loads(json.dumps(value), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
    assert hash_value(value) == hash_value(stored) == expected


@examples(20)
@given(st.lists(st.lists(st.sampled_from(["", "1", "11", "1,1", 1, 11]), max_size=3), min_size=9))
def test_each_purpose_has_a_seed_of_its_own(purposes):
    seeds = {derive_seed(*parts) for parts in purposes}
    assert len(seeds) == len({*map(tuple, purposes)})
    assert all(0 <= seed < 2**63 for seed in seeds)


folders = st.dictionaries(
    st.sampled_from(["a.csv", "b.csv", "in/a.csv"]),
    st.sampled_from([b"", b"a\n", b"a\r\n"]),
    min_size=1,
)


@examples(15)
@given(st.lists(folders, min_size=4, max_size=4))
def test_a_folder_is_known_by_its_names_and_bytes_wherever_it_is(folders):
    hashes = []
    with afresh():
        for at, files in enumerate([*folders, dict(reversed(folders[0].items()))]):
            for name, content in files.items():
                (path := Path(str(at), name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
                assert hash_file(path) == hashlib.sha256(content).hexdigest()
            hashes.append(Files(str(Path(str(at)).absolute())).sha256())
    assert hashes[-1] == hashes[0]
    assert len({*hashes}) == len({frozenset(files.items()) for files in folders})


SPELLINGS = ["café {}?", "CAFÉ {}?", " cafe\u0301\n{}? "]


@examples(25)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(SPELLINGS))), st.floats(0.01, 1))
def test_a_prompt_is_held_out_in_every_spelling_or_in_none(asked, fraction):
    def sides(asked):
        rows = [Row(n, [{"role": "user", "content": text.format(n)}]) for n, text in asked]
        parted = split_off(Dataset("/rows.csv", "", {}, rows), fraction, 500)
        return [{row.line for row in side.rows} for side in parted]

    asked += [(0, SPELLINGS[0]), (1, SPELLINGS[1])]
    rest, held = sides(asked)
    assert rest and held and not rest & held
    assert sides([(n, SPELLINGS[0]) for n, _ in reversed(asked)]) == [rest, held]
