from pathlib import Path

from rushlight.testing.op_table import with_table


def test_the_docs_list_the_registered_ops():
    page = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    assert page == with_table(page), "run: python -m rushlight.testing.op_table docs/ops.md"
