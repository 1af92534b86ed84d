"""JIT compilation of kernels, their cache, and SIMD and FFT code generation."""

import numpy as np

# Freeing a large block raises glibc's dynamic mmap threshold. Otherwise every image page-faults its
# buffers again, which takes as long as scanning it.
np.empty(31 << 20, np.uint8)
