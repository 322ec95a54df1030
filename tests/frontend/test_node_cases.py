import csv

import pytest

from tests.frontend.node_cases import OPERATORS, TABLE, table_row

PUBLISHED = {row[0]: row for row in list(csv.reader(TABLE.read_text().splitlines()))[1:]}


@pytest.mark.parametrize("op", sorted(OPERATORS))
def test_each_case_is_right_or_refused_as_the_table_says(op):
    assert table_row(op) == PUBLISHED.get(op), "run `python -m tests.frontend.node_cases`"


def test_the_table_is_complete_and_most_cases_are_right():
    assert PUBLISHED.keys() == OPERATORS
    assert sum(int(right) for _, _, right, _ in PUBLISHED.values()) >= 800
