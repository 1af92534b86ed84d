from dataclasses import dataclass

import numpy as np

from mixdet.ops.columns import ColumnTable, find_group_maxima, rank_within_groups

GROUPS, SCORES = np.array([7, 2, 7, 7, 2]), np.array([1.0, 5, 3, 3, 6])


@dataclass(frozen=True)
class PairTable(ColumnTable):
    left: np.ndarray | ColumnTable
    right: np.ndarray


def test_column_table_selects_and_concatenates_nested_rows():
    table = PairTable(PairTable(GROUPS, SCORES), np.arange(5))
    joined = PairTable.concatenate_rows([table[GROUPS == 2], table[:1], table[np.array([3])]])
    assert len(joined) == 4
    assert joined.right.tolist() == [1, 4, 0, 3]
    assert joined.left.right.tolist() == [5, 6, 1, 3]


def test_rank_within_groups_is_stable():
    assert rank_within_groups(GROUPS, SCORES).tolist() == [2, 1, 0, 1, 0]


def test_find_group_maxima_orders_by_group():
    assert find_group_maxima(GROUPS, SCORES).tolist() == [4, 2]
