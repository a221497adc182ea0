"""Run the Python code of each page of the manual, and compare its output with its comments.

Each ``print`` call writes one line, and the comment that ends the call or follows it holds the
expected text. In that text, ``...`` stands for a number that differs between runs.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("doc/*.md"))]
    if "```python" in page.read_text()
]
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXPECTED_OUTPUT = re.compile(r"^ *print\(.*\)(?:  |\n *)# (.*)", re.MULTILINE)
NUMBER = re.compile(r"(\.\.\.|-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)")
# Pages show about three digits, and a seeded fit can differ slightly between platforms.
RELATIVE_TOLERANCE = 0.02


def matches_output(actual, expected):
    """Compare the numbers of two lines within the tolerance, and the rest without whitespace."""
    actual_parts, expected_parts = NUMBER.split(actual), NUMBER.split(expected)
    actual_text, expected_text = (
        [text.replace(" ", "") for text in parts[::2]] for parts in (actual_parts, expected_parts)
    )
    return actual_text == expected_text and all(
        expected_number == "..."
        or float(actual_number) == pytest.approx(float(expected_number), rel=RELATIVE_TOLERANCE)
        for actual_number, expected_number in zip(
            actual_parts[1::2], expected_parts[1::2], strict=True
        )
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_prints_expected_output(page, tmp_path, monkeypatch, capsys):
    code = "\n".join(CODE_BLOCK.findall(page.read_text()))
    expected_lines = EXPECTED_OUTPUT.findall(code)
    assert expected_lines, f"{page.name} has no print call with an expected output."
    monkeypatch.chdir(tmp_path)
    # A new interpreter for each page would spend longer on imports than on the page.
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
    output = capsys.readouterr().out
    actual_lines = output.splitlines()
    assert len(actual_lines) == len(expected_lines), output
    for actual, expected in zip(actual_lines, expected_lines, strict=True):
        assert matches_output(actual, expected)


@pytest.mark.parametrize(
    ("actual", "is_match"),
    [
        ("[ 959.33  -0.501] in 21 rounds", True),
        ("[930 -0.5] in 21 rounds", False),
        ("[959 0.5] in 21 rounds", False),
        ("[959 nan] in 21 rounds", False),
        ("[959] in 21 rounds", False),
        ("[959 -0.5] in 21 trees", False),
    ],
)
def test_output_comparison_tolerates_only_rounding_and_whitespace(actual, is_match):
    assert matches_output(actual, "[959 -0.5] in ... rounds") == is_match
