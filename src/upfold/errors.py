"""The one exception that upfold raises on purpose."""


class Error(ValueError):
    """A refusal. The message names the argument, what came and what was expected."""
