"""How a mode can end, besides by passing or by the model's own error."""


class NotApplicable(Exception):
    """The model rules this mode out."""


class Unverifiable(NotApplicable):
    """The mode runs, but its values cannot be checked."""


class WrongValues(Exception):
    """The mode runs, but its values are wrong."""


class NotFinite(WrongValues):
    """A gradient is not finite."""


class NaNOutput(NotFinite):
    """The output has NaN."""
