"""Unrolled fast Fourier transforms, vectorised over SIMD_WIDTH independent signals."""

import cmath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import add, sub

from mixdet.native.simd import SIMD_WIDTH, Floats, Index, Pointer

COMPLEX_SIZE = 2 * SIMD_WIDTH
"""The float count of one complex vector: its real parts, then its imaginary parts."""


@dataclass(frozen=True)
class Complex:
    real: Floats
    imag: Floats

    @staticmethod
    def load_vector(address: Pointer) -> Complex:
        return Complex(*((address + i).load_floats(SIMD_WIDTH) for i in (0, SIMD_WIDTH)))

    def store_parts(self, address: Pointer) -> None:
        address.store_vector(self.real)
        (address + SIMD_WIDTH).store_vector(self.imag)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, factor: complex) -> Complex:
        a, b = round(factor.real, 12), round(factor.imag, 12)
        if b == 0:
            return self if a == 1 else Complex(self.real * a, self.imag * a)
        if a == 0:
            return Complex(self.imag * -b, self.real * b)
        return Complex(self.real * a - self.imag * b, self.real * b + self.imag * a)

    def to_conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)


def emit_fft(
    load_term: Callable[[int], Complex], size: int, sign: int, scratch: Pointer
) -> Iterator[tuple[Index, Complex]]:
    """Yield k and Σ_j load_term(j) exp(`sign` 2πi jk / `size`) for every k; `size` % 8 must be 0.

    Two Cooley-Tukey passes of short DFTs, which fit in registers, exchange terms through `scratch`.
    """
    dft_size = size // 8
    root = cmath.exp(sign * 2j * cmath.pi / size)
    for j in range(8):
        for k, term in enumerate(_emit_dft([load_term(i) for i in range(j, size, 8)], root**8)):
            (term * root ** (j * k)).store_parts(scratch + (8 * k + j) * COMPLEX_SIZE)
        scratch.emit_fence()
    with scratch.create_index(dft_size).emit_loop() as offset:
        terms = [Complex.load_vector(scratch + (offset * 8 + j) * COMPLEX_SIZE) for j in range(8)]
        for k, term in enumerate(_emit_dft(terms, root**dft_size)):
            yield offset + k * dft_size, term
        scratch.emit_fence()


def _emit_dft(terms: Sequence[Complex], root: complex) -> list[Complex]:
    """Return Σ_j terms[j] root^(jk) for each k, by radix-2 recursion while the length is even."""
    if len(terms) % 2 == 0:
        even = _emit_dft(terms[0::2], root**2)
        odd = [term * root**k for k, term in enumerate(_emit_dft(terms[1::2], root**2))]
        return [combine(a, b) for combine in (add, sub) for a, b in zip(even, odd, strict=True)]
    spectrum = [terms[0]] * len(terms)
    for j in range(1, len(terms) // 2 + 1):
        total, difference = terms[j] + terms[-j], terms[j] - terms[-j]
        for k in range(len(terms)):
            twiddle = root ** (j * k)
            spectrum[k] = spectrum[k] + total * twiddle.real + difference * (1j * twiddle.imag)
    return spectrum
