"""Errors that a user can act on. The command line prints them without a traceback and exits with `exit_code`."""


class NextpickError(Exception):
    exit_code = 1


class UsageError(NextpickError):
    exit_code = 2


class ModelContractError(NextpickError, AssertionError):
    """A model breaks the contract of its base class. In a test, it is an ordinary assertion failure."""


class ReleaseRejected(NextpickError):
    exit_code = 3
