"""Date and duration columns in exported ONNX graphs."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sgbt import io
from tests.helpers import make_single_chain_regressor
from tests.io.onnx_helpers import run_export


def make_calendar_target(times):
    parts = times.hour, times.day_of_week, times.day, times.month % 2, times.day_of_year > 75
    return sum(np.asarray(part / part.max()) for part in parts)


@pytest.mark.parametrize("zone", [None, "+05:45", "Australia/Lord_Howe"])
def test_calendar_parts_match_predict(zone):
    rng = np.random.default_rng(0)

    def convert_seconds(start, seconds):
        times = pd.DatetimeIndex(np.datetime64(start, "us") + np.asarray(seconds).astype("m8[s]"))
        return times.tz_localize("UTC").tz_convert(zone) if zone else times

    times = convert_seconds("2016", rng.integers(6 * 365 * 86400, size=3000))
    model = make_single_chain_regressor(max_depth=4, n_estimators=20)
    model.fit(pd.DataFrame({"time": times}), make_calendar_target(times))
    assert len({record["part"] for record in io.to_table(model)} - {None}) == 5
    # Every half hour of a leap year includes the first second after each transition.
    grid = np.arange(0, 366 * 86400, 1800)
    times = convert_seconds("2024", np.append(grid, grid - 1))
    times = times.append(convert_seconds("1700", rng.integers(1500 * 365 * 86400, size=3000)))
    X = pd.DataFrame({"time": times.insert(0, pd.NaT)})
    assert_allclose(run_export(io.to_onnx(model), X)["prediction"], model.predict(X), atol=1e-5)


@pytest.mark.parametrize("origin", [pd.Timestamp("2030-01-01"), pd.Timedelta(days=9000)], ids=str)
def test_times_keep_microsecond_resolution_beside_float32(origin):
    steps = np.arange(200) % 8
    X = pd.DataFrame({"time": origin + pd.to_timedelta(steps, "us"), "x": 0.5})
    X.loc[steps == 7, "time"] = pd.NaT
    model = make_single_chain_regressor().fit(X, steps)
    assert len(np.unique(model.predict(X))) == 8
    outputs = run_export(io.to_onnx(model), X, np.float32)
    assert_allclose(outputs["prediction"], model.predict(X), atol=1e-5)
