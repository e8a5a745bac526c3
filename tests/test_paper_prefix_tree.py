from benchmarks import rivals
from paper import common, prefix_tree


def test_the_paper_and_the_manual_have_the_tables_that_the_results_give():
    text = (common.FOLDER / "prefix-tree.md").read_text()
    assert [table for table in prefix_tree.tables() if table not in text] == []
    manual = (common.FOLDER.parent / "docs" / "performance.md").read_text()
    assert rivals.table(prefix_tree.outcomes()) in manual
