"""The question-answering example, with real models."""

import pytest

from tests.support.processes import output_of


@pytest.mark.heavy
def test_it_answers_from_the_right_file_without_torch(tmp_path):
    (tmp_path / "office.md").write_text("The printer is on floor two.\n\nThe office cat is named Biscuit.\n")
    (tmp_path / "food.txt").write_text("Lunch is at noon.\n\nTea is free.\n")
    script = (
        "import sys, examples.answer_questions as x; x.main(*sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    question, model = "What is the cat's name?", "HuggingFaceTB/SmolLM2-135M-Instruct"
    answer, sources = output_of("-c", script, tmp_path, question, model).split("Sources: ")
    assert "Biscuit" in answer and sources.startswith(str(tmp_path / "office.md"))
