"""Draw the README's picture from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {
    "One fit, microseconds a step": ("## Speed", 1, ["skestim", "scikit-learn's MLP", "skorch"]),
    "A search of 60 fits, seconds": (
        "## Searches",
        0,
        ["skestim, batched", "skestim", "scikit-learn's MLP", "skorch"],
    ),
}


def figure_of(section, name, column):
    cells = re.search(rf"^\| {name} \|(.*)", section, re.MULTILINE)[1].split("|")
    return float(cells[column].split()[0].replace(",", ""))


def main():
    page = (DOCS / "benchmarks.md").read_text()
    figure, axes = plt.subplots(1, 2, figsize=(9, 2.2), layout="constrained")
    for ax, (title, (heading, column, names)) in zip(axes, PANELS.items(), strict=True):
        values = [figure_of(page.partition(heading)[2], name, column) for name in names]
        colours = ["#1f6fb2" if name.startswith("skestim") else "#b5b5b5" for name in names]
        ax.bar_label(ax.barh(names, values, color=colours), fmt="{:,g}", padding=3)
        ax.set(xticks=[], xmargin=0.15)
        ax.set_title(title, loc="left", fontsize=10)
        ax.invert_yaxis()
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
