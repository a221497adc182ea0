"""Text is read as categories or numbers, or raises an error that names the column and a value."""

import io
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from sgbt.data.input_data import InputData

ROW_COUNT = 300
DATE_FORMATS = [
    *("%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%d.%m.%y", "%m/%d/%Y %I:%M %p", "%Y-%m", "%b-%y"),
    *("%a, %d %b %Y %H:%M:%S +0100", "%Y-%m-%dT%H:%M:%S.%fZ", "%d%b%Y", "%Y年%m月%d日"),
    *("%H:%M", "%H:%M:%S", "%I:%M %p", "%Hh %Mm", "%d janv. %Y", "%Y-W%W", "%a %b %d %H:%M:%S %Y"),
]
NUMBER_FORMATS = [
    *("{:.1f} kg", "{:.0f} kg", "{:.0f}km", "$ {:.2f}", "${:,.0f}", "{:.2f} €", "R$ {:.0f}"),
    *("USD {:,.2f}", "{:.1f}%", "({:,.2f})", "{:+.0f}", "{:,.2f}", "{:.1f} °C", "{:.0f} m2"),
    *("~{:.0f}", "\u2212{:.1f}", "{:.1f} mg/dL", "{:.0f} sq ft", "{:.2e} m"),
]
CODE_FORMATS = [
    *("P{0:06}", "store {1}", "{0}", "{0:08}", "{2:05}-{1:04}", "{3:02}-{1:03}", "{1:03}-{2:05}"),
    *("{4} {5}{6}", "{5}{6}{3} {3}{6}{5}", "{5}{3:02}.{3}", "INV-2024-{3}", "#{0}", "{3}{5}"),
    *("({1:03}) 555-{4}", "{1} Main Street", "10.0.{3}.1{3:02}", "user{1}@example.org", "{7}"),
    *("2024-{0:06}", "v{3}.{3}", "{5}-{1}", "SKU_{0}_{5}"),
]


def read_column(values):
    features = InputData(pd.DataFrame({"amount": values}) if isinstance(values, list) else values)
    columns = features.infer_columns(set())
    return columns[0], features.read_table(columns).get_column(0, slice(None))


def assert_rejected(texts):
    with pytest.raises(ValueError, match=r"'amount'.*Convert.*categorical_features") as error:
        read_column(texts)
    assert any(repr(text) in str(error.value) for text in texts)


def assert_categorical(texts):
    column, codes = read_column(texts)
    assert [column.levels[int(code) - 1] for code in codes] == texts


@pytest.mark.parametrize("date_format", DATE_FORMATS)
def test_formatted_dates_and_times_raise(date_format):
    seconds = np.random.default_rng(0).integers(1.5e9, 1.8e9, ROW_COUNT)
    assert_rejected(pd.to_datetime(seconds, unit="s").strftime(date_format).tolist())


@pytest.mark.parametrize("number_format", NUMBER_FORMATS)
@pytest.mark.parametrize("scale", [90, 9000])
def test_formatted_numbers_raise(number_format, scale):
    texts = list(map(number_format.format, np.random.default_rng(0).uniform(1, scale, ROW_COUNT)))
    assert_rejected([*texts, "unknown"])


@pytest.mark.parametrize("marker", ["?", "#DIV/0!", "-", "N/A", "not measured", "<5"])
@pytest.mark.parametrize("number_format", ["{:.0f}", "{:.2f}"])
def test_marker_among_numbers_is_named(marker, number_format):
    texts = list(map(number_format.format, np.random.default_rng(0).uniform(1, 500, ROW_COUNT)))
    with pytest.raises(ValueError, match="'amount'") as error:
        read_column(texts + [marker] * 100)
    assert repr(marker) in str(error.value)


@pytest.mark.parametrize(
    "texts",
    [
        ["1", "2", "3", "#VALUE!"],
        ["1,5", "2,25"],
        ["1", "2", "\uff13"],
        [*"123456789", "1", "about 5"],
        ["$5", "$10"],
        ["1.234", "2.500"],
        ["08:00", "16:30"],
        ["31 Jan 2024", "1 Feb 2024"],
        ["10115", "80331", " "],
    ],
    ids=str,
)
def test_few_distinct_quantities_raise(texts):
    assert_rejected(texts * 20)


@pytest.mark.parametrize("code_format", CODE_FORMATS)
def test_codes_are_categories(code_format):
    rng = np.random.default_rng(0)
    assert_categorical(
        [
            code_format.format(
                *rng.integers([0, 0, 0, 1, 1000], [10**6, 1000, 10**5, 99, 9999]),
                *rng.choice(list("ABCDEFGH"), 2),
                uuid.UUID(bytes=rng.bytes(16)),
            )
            for _ in range(ROW_COUNT)
        ]
    )


@pytest.mark.parametrize(
    "labels",
    [
        ["36 months", "60 months"],
        ["1st", "2nd", "3rd"],
        ["0", "1", "2", "3+"],
        ["2", "4", "more"],
        ["<18", "18-24", "25-34", "65+"],
        ["<=50K", ">50K"],
        ["3G", "4G", "5G"],
        ["1.6 TDI", "2.0 TSI"],
        ["Python 3.13", "Python 3.14"],
        ["2022-23", "2023-24"],
        ["08:00-12:00", "12:00-16:00"],
        ["Jan", "Feb", "May"],
        ["$0-$9,999", "$10,000-$19,999", "$20,000+"],
        ["01067", "10115", "80331", "?"],
    ],
    ids=str,
)
def test_labels_with_digits_are_categories(labels):
    assert_categorical(labels * 20)


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
@pytest.mark.parametrize("row_format", ["{},0", " {},0", '"{}",0'])
@pytest.mark.parametrize("numbers", [[7, 120, 33], [-1.5, 2.0, 0.25]], ids=str)
def test_blank_cell_among_numbers_is_missing(read_csv, row_format, numbers):
    text = "\n".join(["amount,other", *map(row_format.format, [*numbers, " "])])
    column, values = read_column(read_csv(io.StringIO(text)))
    assert column.kind == "number"
    assert_array_equal(values, [*numbers, np.nan])
