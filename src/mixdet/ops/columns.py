"""Operations on parallel arrays: row selection, concatenation and ranking within groups."""

from collections.abc import Iterable
from typing import Self

import numpy as np


class ColumnTable:
    """Base of dataclasses whose fields are arrays, or nested tables, with one row per item."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        """Return the rows that an index array, a mask or a slice selects."""
        return type(self)(*(column[index] for column in vars(self).values()))

    @classmethod
    def concatenate_rows(cls, tables: Iterable[Self]) -> Self:
        """Return the rows of one or more `tables`, in order."""
        columns = zip(*(vars(table).values() for table in tables), strict=True)
        return cls(*(getattr(c[0], "concatenate_rows", np.concatenate)(c) for c in columns))


def rank_within_groups(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each item's rank by descending score within its group, from 0. The sort is stable."""
    order = np.lexsort((-scores, groups))
    sorted_groups = groups[order]
    group_ranks = np.empty(len(order), np.int64)
    group_ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_groups, sorted_groups)
    return group_ranks


def find_group_maxima(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the index of the maximum of `scores` in each group, in ascending group order."""
    order = np.argsort(-scores, kind="stable")
    return order[np.unique(groups[order], return_index=True)[1]]
