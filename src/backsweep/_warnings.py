"""The library's own kinds of warning."""


class SlowPathWarning(UserWarning):
    """The result is right, but a slower way gave it. The message says why.

    ```python
    import warnings

    warnings.simplefilter("error", bs.SlowPathWarning)  # or "ignore"
    ```
    """
