"""Summarise each service's alert rate, overrides and score drift from the audit store."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from forechart.errors import InputError
from forechart.models.card import ModelCard, read_card
from forechart.service.audit import (
    HUNG_UP,
    INCOMPLETE_FEED,
    NO_CURRENT_STAY,
    REPEAT_SUPPRESSED,
    SHOWN,
    SILENT,
    UNRECOGNISED_CHART,
)
from forechart.service.config import load_config
from forechart.service.opt_outs import UNTRUSTED_LIST

_MIN_CALLS_FOR_DRIFT = 100
_MIN_BIN_FRACTION = 1e-3  # an empty bin would make the stability index infinite
_MAX_REMARKS = 5
_SECONDS_PER_DAY = 86_400
_ALERT_RESULTS = [SHOWN, SILENT, REPEAT_SUPPRESSED, HUNG_UP]
_COLUMNS = ("service", "kind", "result", "card", "model", "deciles", "detail")


def summarise(config_file: Path, days: float | None) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return a row per service, a count of each kind of result, and the commonest remarks. None names anyone."""
    config = load_config(config_file)
    records = _read_records(config.audit, days)
    services = [
        {"service": name, **_service_summary(records.filter(service=name), read_card(service.model))}
        for name, service in config.services.items()
    ]
    override_reason = pl.when(pl.col("kind") == "feedback").then("detail")
    results = records.group_by("service", "kind", "result", reason=override_reason).len("count")
    return pl.DataFrame(services), results.sort("service", "kind", "result", "reason"), _remarks(records)


def _remarks(records: pl.DataFrame) -> pl.DataFrame:
    """Count each service's commonest reasons for not scoring a chart, and its commonest warnings on those it scored."""
    is_unread = pl.col("result").is_in([UNRECOGNISED_CHART, INCOMPLETE_FEED, NO_CURRENT_STAY])
    is_unread |= pl.col("result") == UNTRUSTED_LIST
    unread = records.filter(is_unread).select("service", "detail", is_scored=False)
    scored = records.drop_nulls("model").select("service", pl.col("detail").str.split("\n"), is_scored=True)
    remarks = pl.concat([unread, scored.explode("detail")]).drop_nulls("detail")
    counts = remarks.group_by("service", "is_scored", "detail").len("calls")
    ordered = counts.sort("service", "is_scored", "calls", "detail", descending=[False, False, True, False])
    return ordered.filter(pl.int_range(pl.len()).over("service", "is_scored") < _MAX_REMARKS)


def _read_records(path: Path, days: float | None) -> pl.DataFrame:
    """Read the audit records of the last `days`, or all of them, oldest first."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.", "It is made when the service first starts.")
    since = time.time() - days * _SECONDS_PER_DAY if days else 0
    with closing(sqlite3.connect(path)) as connection:
        rows = connection.execute(f"SELECT {', '.join(_COLUMNS)} FROM records WHERE at > ? ORDER BY at", (since,))
        return pl.DataFrame(rows.fetchall(), dict.fromkeys(_COLUMNS, pl.String), orient="row")


def _service_summary(records: pl.DataFrame, model: ModelCard) -> dict[str, Any]:
    """Compute one service's counts, rates and drift from its records."""
    scored = records.drop_nulls("model")
    alerts = scored.filter(pl.col("result").is_in(_ALERT_RESULTS))
    shown = records.filter(kind="view", result=SHOWN).unique("card")  # a standing card counts once
    latest_feedback = records.filter(kind="feedback").unique("card", keep="last")
    overridden = latest_feedback.join(shown, on="card", how="semi").filter(result="overridden")
    return {
        "scored": scored.height,
        "alert_rate": alerts.height / scored.height if scored.height else None,
        "shown": shown.height,
        "override_rate": overridden.height / shown.height if shown.height else None,
        "drift": _stability_index(scored, model),
    }


def _stability_index(scored: pl.DataFrame, model: ModelCard) -> float | None:
    """Compute the population stability index of a model's live scores against those of tuning, given enough calls."""
    counts_per_call = [json.loads(text) for text in scored.filter(model=model.fingerprint)["deciles"].drop_nulls()]
    if len(counts_per_call) < _MIN_CALLS_FOR_DRIFT:
        return None
    counts = np.sum(counts_per_call, axis=0)
    observed = (counts / counts.sum()).clip(_MIN_BIN_FRACTION)
    expected = np.array(model.score_shares).clip(_MIN_BIN_FRACTION)
    return float(((observed - expected) * np.log(observed / expected)).sum())
