"""Answer a question from the .md and .txt files in a folder. It needs no torch.

python examples/answer_questions.py docs "Which audio formats can be transcribed?" [CHAT_MODEL]
"""

import sys
from pathlib import Path

import rushlight


def main(folder: str, question: str, chat_model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    files = sorted(path for pattern in ("*.md", "*.txt") for path in Path(folder).rglob(pattern))
    paragraphs = (
        (file, text.strip()) for file in files for text in file.read_text("utf-8-sig").split("\n\n")
    )
    sources = {text: file for file, text in paragraphs if text}
    passages = list(sources) or sys.exit(f"{folder} has no text in .md or .txt files")

    # Vectors find likely passages quickly. The reranker reads each of those beside the question.
    with rushlight.Embedder("sentence-transformers/all-MiniLM-L6-v2") as embedder:
        likeness = embedder.embed(passages) @ embedder.embed(question)
    likely = [passages[i] for i in likeness.argsort()[-20:]]
    with rushlight.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2") as reranker:
        best = [likely[i] for i in reranker.score(question, likely).argsort()[-3:]]

    prompt = "\n\n".join([*best, f"Answer from the text above. {question}"])
    with rushlight.LLM(chat_model) as llm:
        print(llm.chat([{"role": "user", "content": prompt}], max_tokens=200, temperature=0).content)
    print("Sources:", *dict.fromkeys(sources[text] for text in reversed(best)))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
