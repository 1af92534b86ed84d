"""Finding likely errors in the labels of a dataset."""
