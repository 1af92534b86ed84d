"""Atomic writes, HDF5 files, hashing, random generators, threads, the console and signals."""
