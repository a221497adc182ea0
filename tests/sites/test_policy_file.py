"""Reading a site's policy."""

import pytest

from sgbt.federated import SitePolicy

TOML = f'max_epsilon = 2\nallowed_columns = ["age"]\n[public_keys]\nnorth = "{"ab" * 32}"\n'
JSON = (
    f'{{"max_epsilon": 2, "allowed_columns": ["age"], "public_keys": {{"north": "{"ab" * 32}"}}}}'
)


@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.json", "\ufeff" + JSON)])
def test_policy_is_read_from_toml_and_json(name, text, tmp_path):
    (tmp_path / name).write_text(text, "utf-8")
    assert SitePolicy.from_file(tmp_path / name) == SitePolicy(
        max_epsilon=2.0, allowed_columns=("age",), public_keys={"north": "ab" * 32}
    )


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.toml", "max_epsilom = 1", "a.toml.*unknown field `max_epsilom`"),
        ("a.toml", "max_epsilon = nan", "a.toml.*max_epsilon"),
        ("a.toml", "max_epsilon = -1", "a.toml.*max_epsilon"),
        ("a.toml", "max_epsilon =", "a.toml.*invalid"),
        ("a.json", '{"min_sites": "3"}', "a.json.*min_sites"),
        ("a.json", '{"public_keys": {"north": "ab"}}', "north.*64 hex digits"),
        ("a.yaml", "", r"end in \.toml or \.json"),
    ],
)
def test_invalid_policy_raises_value_error(name, text, expected_message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=expected_message):
        SitePolicy.from_file(tmp_path / name)
