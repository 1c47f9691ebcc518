import polars as pl
import pytest

from forechart.results.tables import MetricTables
from forechart.typed_tables import where


def test_a_misspelt_table_or_column_is_an_error_even_where_the_table_is_empty():
    assert where(MetricTables().labels, label="a").is_empty()
    with pytest.raises(TypeError):
        MetricTables(labls=pl.DataFrame())
    with pytest.raises(pl.exceptions.ColumnNotFoundError):
        where(MetricTables().labels, labl="a")
    with pytest.raises(pl.exceptions.ColumnNotFoundError):
        MetricTables(labels=pl.DataFrame({"model": ["a"], "x": [0.0]}))
