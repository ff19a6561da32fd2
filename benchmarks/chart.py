"""Draws the results of `benchmarks.llm`.

python -m benchmarks.chart results.json docs/images/speed.png
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

BARS = {
    "llama.cpp (Vulkan)": ("llama.cpp, Vulkan", "#9aa0a6"),
    "rushlight (wgpu)": ("Rushlight", "#f2a541"),
    "rushlight (dawn)": ("Rushlight with [dawn]", "#c8551b"),
}
PANELS = {"decode": "Decode, by tokens in the cache", "prefill": "Prefill, by prompt length"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    rows = {row["runtime"]: row for row in json.loads(arguments.results.read_text())}
    drawn = [runtime for runtime in BARS if runtime in rows]

    figure, panels = plt.subplots(1, len(PANELS), figsize=(10, 3.6), layout="constrained")
    for panel, (phase, title) in zip(panels, PANELS.items(), strict=True):
        for place, runtime in enumerate(drawn):
            rates, (label, colour) = rows[runtime][phase], BARS[runtime]
            panel.bar(np.arange(len(rates)) + 0.27 * place, rates.values(), 0.27, label=label, color=colour)
        panel.set_xticks(np.arange(len(rates)) + 0.135 * (len(drawn) - 1), list(rates))
        panel.set(title=title, ylabel="tokens a second")
        panel.spines[["top", "right"]].set_visible(False)
    first = rows[drawn[0]]
    figure.suptitle(f"{first['model']} in 4 bits on an {first['device']}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(arguments.image, dpi=100)


if __name__ == "__main__":
    main()
