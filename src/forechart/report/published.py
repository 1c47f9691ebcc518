"""The figures that the MIHST paper reports on MIMIC-III. They are shown only beside that benchmark."""

from itertools import product

TABLE_1_CUTOFFS = ("end", "13d", "5d", "2d")
TABLE_1_METRICS = ("micro_f1", "micro_auroc", "precision_at_5")
# Those three metrics at each of those cutoffs, in percent.
TABLE_1 = {
    "TrLDC": "70.1 93.7 65.9",
    "PMB-H": "67.2 91.5 63.0 30.7 68.0 30.2 31.3 68.4 31.0 31.7 68.7 31.5",
    "HTDS": "73.3 95.2 68.1 49.7 82.1 47.6 47.5 80.6 45.9 44.5 78.7 43.6",
    "HTDS*": "70.7 93.8 66.2 48.6 82.0 47.0 46.7 80.7 45.5 43.6 78.7 43.3",
    "LAHST": "70.4 94.7 67.6 52.9 87.0 52.8 50.3 85.3 50.5 46.1 82.9 46.9",
    "MIHST": "66.0 93.5 65.0 53.1 88.1 54.2 51.6 86.9 52.5 48.2 85.0 49.9",
}

TABLE_2_CUTOFFS = ("2d", "5d", "13d", "before_summary", "end")
# Micro-F1 on the development set at each of those cutoffs, in percent.
TABLE_2 = {
    "MIHST": "49.6 54.0 56.1 56.4 68.6",
    "No pooling": "48.8 52.8 54.7 55.0 67.4",
    "Equal": "49.4 52.8 54.7 55.0 64.9",
    "First": "48.0 51.0 52.1 52.2 61.1",
    "None": "47.8 52.2 54.7 55.0 69.5",
}


def table_1_figures(model: str) -> dict[tuple[str, str], str]:
    """Return a model's figures by cutoff and metric. Some models have them for the first cutoff only."""
    return dict(zip(product(TABLE_1_CUTOFFS, TABLE_1_METRICS), TABLE_1[model].split(), strict=False))


def table_2_figures(model: str) -> dict[str, str]:
    """Return a model's micro-F1 by cutoff."""
    return dict(zip(TABLE_2_CUTOFFS, TABLE_2[model].split(), strict=True))
