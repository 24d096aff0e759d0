"""The library's own kinds of warning."""


class SlowPathWarning(UserWarning):
    """The result is right, but a slower way gave it. The message says why.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=bs.SlowPathWarning):
        ...     output, _ = bs.nn.GRU(3, 4)(torch.randn(5, 2, 3))  # It is fast, or it raises.
    """
