"""The exception for errors that the user can correct."""


class InputError(Exception):
    """A file or setting is unusable. Commands print the message without a traceback."""
