"""The similarity measures K^E, K_MI and K_MMI (equation 5, equation 6 and equation 7).

Each maps the responses E, (exemplars, objects) float32, to an (objects, objects) affinity matrix.
"""

import numpy as np

from mixdet.native.jit import jit_compile

_OBJECT_BLOCK_SIZE = 256
_EXEMPLAR_BLOCK_SIZE = 128


def compute_e_affinity(responses: np.ndarray) -> np.ndarray:
    """Return K^E of equation 5: the mean of E_x(y) and E_y(x). Exemplar i must be object i."""
    return (responses + responses.T) / 2


def compute_mi_affinity(responses: np.ndarray) -> np.ndarray:
    """Return K_MI of equation 6: the sum over exemplars i of min(E_i(x), E_i(y))."""
    return _fill_lower_triangle(_pool_intersections(responses, False))


def compute_mmi_affinity(responses: np.ndarray) -> np.ndarray:
    """Return K_MMI of equation 7: the maximum over exemplars i of min(E_i(x), E_i(y))."""
    return _fill_lower_triangle(_pool_intersections(responses, True))


def _fill_lower_triangle(matrix: np.ndarray) -> np.ndarray:
    return np.triu(matrix) + np.triu(matrix, 1).T


@jit_compile
def _pool_intersections(responses: np.ndarray, use_max: bool) -> np.ndarray:
    """Return the sum or maximum over i of min(E_i(x), E_i(y)), valid in the upper triangle."""
    exemplar_count, object_count = responses.shape
    out = np.zeros((object_count, object_count), np.float32)
    # Blocking keeps the working set of E in the CPU cache.
    for start in range(0, object_count, _OBJECT_BLOCK_SIZE):
        stop = min(start + _OBJECT_BLOCK_SIZE, object_count)
        for first in range(0, exemplar_count, _EXEMPLAR_BLOCK_SIZE):
            for x in range(stop):
                pooled = out[x, start:stop]
                for i in range(first, min(first + _EXEMPLAR_BLOCK_SIZE, exemplar_count)):
                    e_x, e_y = responses[i, x], responses[i, start:stop]
                    for y in range(len(pooled)):
                        minimum = e_x if e_x < e_y[y] else e_y[y]
                        if use_max:
                            pooled[y] = minimum if minimum > pooled[y] else pooled[y]
                        else:
                            pooled[y] += minimum
    return out
