"""The paper's tables are its results', and those are still what the product does."""

import pytest

from paper import chains, chains_claims, chains_redaction, chains_tampering
from paper.common import FOLDER


def test_the_paper_has_the_tables_that_its_module_prints():
    text = (FOLDER / "chains.md").read_text()
    assert [table for table in chains.tables() if f"\n{table}\n\n" not in text] == []


def test_a_tie_counts_as_half_in_the_area_under_the_curve():
    assert chains.ranked_right([2, 3], [1, 2]) == 3.5 / 4


@pytest.mark.slow
def test_measuring_again_gives_the_results():
    found = {"tampering": chains_tampering.measure(), "secrets": chains_redaction.measure()}
    found |= chains_claims.measure()
    assert found == {key: chains.results()[key] for key in found}
