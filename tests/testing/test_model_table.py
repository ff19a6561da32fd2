from rushlight.testing.model_table import with_table
from tests.support.processes import ROOT


def test_the_docs_list_the_registered_families():
    page = (ROOT / "docs" / "models.md").read_text("utf-8")
    assert page == with_table(page), "run: python -m rushlight.testing.model_table docs/models.md"
