"""Draws docs/performance.png from the first table of docs/performance.md, so that each figure is kept once."""

import argparse
from itertools import dropwhile, takewhile
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
_COLOURS = {"Peer": "#c5cad0", "Peer at its fastest": "#7d8691", "Bridge": "#1f66b0"}


def relative_speeds(page: str) -> dict[str, dict[str, float]]:
    """For each row of the table, each trainer's tokens/s over the peer's."""
    from_first_table = dropwhile(lambda line: not line.startswith("|"), page.splitlines())
    table = [[cell.strip() for cell in line.strip("|").split("|")] for line in takewhile(bool, from_first_table)]
    titles, _, *rows = table
    relative = {}
    for row in rows:
        speeds = {name: float(row[titles.index(name)].replace(",", "")) for name in _COLOURS}
        relative[row[0]] = {name: speed / speeds["Peer"] for name, speed in speeds.items()}
    return relative


def main(arguments: list[str] | None = None) -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=PAGE.with_suffix(".png"))
    options = parser.parse_args(arguments)

    speeds = relative_speeds(PAGE.read_text())
    thickness = 0.27
    figure = Figure(figsize=(8, 0.8 + 0.75 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    for offset, (name, colour) in enumerate(_COLOURS.items(), start=-1):
        places = [row + offset * thickness for row in range(len(speeds))]
        bars = axes.barh(places, [own[name] for own in speeds.values()], thickness, color=colour, label=name)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
    axes.set_yticks(range(len(speeds)), [work.replace(", against", "\nagainst") for work in speeds])
    axes.set_xlabel("Tokens/s as a multiple of the peer's, on two CPU cores in fp32")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(options.out, dpi=130)


if __name__ == "__main__":
    main()
