"""What the audit store says about each service: alert rates, overrides and drift."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl

from forechart.errors import InputError
from forechart.models.card import read_card
from forechart.service.audit import REPEAT, SHOWN, SILENT
from forechart.service.config import load_config

_FEWEST_FOR_DRIFT = 100


def summarise(config_file: Path, days: float | None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A row a service, and a row for each kind of result. Neither names anyone."""
    config = load_config(config_file)
    if not config.audit.is_file():
        raise InputError(f"{config.audit} does not exist.", "It is made when the service first starts.")
    columns = ("service", "kind", "result", "card", "model", "deciles", "detail")
    with closing(sqlite3.connect(config.audit)) as store:
        rows = store.execute(
            f"SELECT {', '.join(columns)} FROM records WHERE at > ? ORDER BY at",
            (time.time() - days * 86_400 if days else 0,),
        )
        records = pl.DataFrame(rows.fetchall(), dict.fromkeys(columns, pl.String), orient="row")
    summaries = []
    for name, service in config.services.items():
        own, card = records.filter(service=name), read_card(service.model)
        scored, shown = own.drop_nulls("model"), own.filter(kind="view", result=SHOWN)
        verdicts = own.filter(kind="feedback").unique("card", keep="last").join(shown, on="card", how="semi")
        counts = [json.loads(text) for text in scored.filter(model=card.fingerprint)["deciles"].drop_nulls()]
        summaries.append(
            {
                "service": name,
                "scored": scored.height,
                "alert_rate": scored.filter(pl.col("result").is_in([SHOWN, SILENT, REPEAT])).height / scored.height
                if scored.height
                else None,
                "shown": shown.height,
                "override_rate": verdicts.filter(result="overridden").height / shown.height if shown.height else None,
                "drift": _stability_index(np.sum(counts, axis=0), np.array(card.score_shares))
                if len(counts) >= _FEWEST_FOR_DRIFT
                else None,
            }
        )
    results = records.group_by(
        "service", "kind", "result", reason=pl.when(pl.col("kind") == "feedback").then("detail")
    ).len("count")
    return pl.DataFrame(summaries), results.sort("service", "kind", "result", "reason")


def _stability_index(counts: np.typing.NDArray[np.int64], expected: np.typing.NDArray[np.float64]) -> float:
    """The population stability index of the live scores against those of tuning."""
    observed, expected = (counts / counts.sum()).clip(1e-3), expected.clip(1e-3)
    return float(((observed - expected) * np.log(observed / expected)).sum())
