"""Draw the README's picture from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {
    "One fit, microseconds a step": ("## Speed", ["skestim", "scikit-learn's MLP", "skorch"]),
    "A search of 60 fits, seconds": (
        "## Searches",
        ["skestim, batched", "skestim", "scikit-learn's MLP", "skorch"],
    ),
}


def first_figure(section, name):
    return float(re.search(rf"^\| {name} \| ([\d,.]+)", section, re.MULTILINE)[1].replace(",", ""))


def main():
    page = (DOCS / "benchmarks.md").read_text()
    figure, axes = plt.subplots(1, 2, figsize=(9, 2.2), layout="constrained")
    for ax, (title, (heading, names)) in zip(axes, PANELS.items(), strict=True):
        values = [first_figure(page.partition(heading)[2], name) for name in names]
        colours = ["#1f6fb2" if name.startswith("skestim") else "#b5b5b5" for name in names]
        ax.bar_label(ax.barh(names, values, color=colours), fmt="{:,.0f}", padding=3)
        ax.set(xticks=[], xmargin=0.15)
        ax.set_title(title, loc="left", fontsize=10)
        ax.invert_yaxis()
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
