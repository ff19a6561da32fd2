"""Draws the results of `benchmarks.llm`.

python -m benchmarks.chart results.json docs/images/speed.png
"""

import argparse
import json
from itertools import cycle
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

COLOURS = {"llama.cpp": ["#9aa0a6", "#5f6368"], "Rushlight": ["#c8551b", "#f2a541", "#f7d08a"]}
PANELS = {
    "decode": "Decode, by tokens in the cache",
    "prefill": "Prefill, by prompt length",
    "batched": "Decode in all, by sequences",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    rows = json.loads(arguments.results.read_text())
    shades = {name: cycle(colours) for name, colours in COLOURS.items()}
    colours, width = [next(shades[row["runtime"].split()[0]]) for row in rows], 0.8 / len(rows)

    figure, panels = plt.subplots(1, len(PANELS), figsize=(12, 3.6), layout="constrained")
    for panel, (phase, title) in zip(panels, PANELS.items(), strict=True):
        for place, (row, colour) in enumerate(zip(rows, colours, strict=True)):
            rates = row[phase]
            panel.bar(
                np.arange(len(rates)) + width * place,
                rates.values(),
                width,
                label=row["runtime"],
                color=colour,
            )
        panel.set_xticks(np.arange(len(rates)) + width / 2 * (len(rows) - 1), list(rates))
        panel.set(title=title, ylabel="tokens a second")
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{rows[-1]['model']} on an {rows[-1]['device']}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(arguments.image, dpi=100)


if __name__ == "__main__":
    main()
