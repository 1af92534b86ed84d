"""The functions that the workflow's rules run: read files, call the library, write files.

A job imports one module, so stages are also grouped by how heavy their imports are.
"""
