"""Keeping note vectors between nights."""

import re
import stat
import subprocess
import sys

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import forechart
from forechart.notes.cache import CACHE_FILE, VectorCache
from forechart.notes.vectors import NoteVectors
from support import hour
from ward import moments_of, ward_of


def test_a_second_night_encodes_only_the_new_notes(ward_run, tmp_path, monkeypatch, capsys):
    ward, model, encoded = ward_of(24, seed=1), ward_run.model("vectors"), []
    later = ward["notes"].head(1).with_columns(time=hour(20), text=pl.lit("Fever overnight."))
    tomorrow, at = ward | {"notes": pl.concat([ward["notes"], later])}, moments_of(ward)
    uncached = forechart.predict(model, tomorrow, at=at)
    encode = NoteVectors._encode
    monkeypatch.setattr(NoteVectors, "_encode", lambda self, texts: encoded.append(texts) or encode(self, texts))

    with forechart.showing_progress():
        forechart.predict(model, ward, at=at, cache=tmp_path / "cache")
        assert_frame_equal(
            forechart.predict(model, tomorrow, at=at, cache=tmp_path / "cache"), uncached, check_exact=True
        )
    assert [sorted(texts) for texts in encoded] == [sorted(set(ward["notes"]["text"])), ["Fever overnight."]]
    assert re.findall(r"(\d+) encoded, (\d+) reused", capsys.readouterr().err) == [("4", "0"), ("1", "4")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o600]


_JOB = """
import os, sys
from pathlib import Path
from forechart.notes.cache import VectorCache
cache = VectorCache(Path(sys.argv[1]))
for number in range(40):
    cache.write({b"%d" % number: (b"vectors", b"spans")})
    assert cache.read([b"%d" % number])
more_than_its_buffer = [(b"half %d" % number, bytes(10**6), b"") for number in range(5)]
cache._database.executemany("INSERT INTO notes VALUES (?, ?, ?)", more_than_its_buffer)
os._exit(9)
"""


def test_two_jobs_share_a_cache_and_one_that_dies_leaves_nothing_half_written(tmp_path):
    jobs = [subprocess.Popen([sys.executable, "-c", _JOB, tmp_path / "cache"]) for _ in range(2)]
    assert [job.wait() for job in jobs] == [9, 9]
    keys = [b"%d" % number for number in range(40)]
    assert VectorCache(tmp_path / "cache").read([*keys, b"half 0"]) == dict.fromkeys(keys, (b"vectors", b"spans"))


def test_a_folder_with_other_uses_keeps_its_permissions_and_a_damaged_cache_is_named(tmp_path):
    (tmp_path / "study.toml").touch()
    (tmp_path / CACHE_FILE).write_text("not a database, but long enough to be taken for one" * 9)
    tmp_path.chmod(0o755)
    with pytest.raises(forechart.InputError, match="is damaged"):
        VectorCache(tmp_path)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, tmp_path / CACHE_FILE)] == [0o755, 0o600]
