"""Printing Markdown tables, a row at a time."""


def begin(heading, columns):
    print(f"\n### {heading}\n")
    row("", *columns)
    print("|---|" + "--:|" * len(columns))


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def milliseconds(seconds):
    return f"{1000 * seconds:,.{int(seconds < 0.01)}f}"
