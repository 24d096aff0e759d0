"""How a mode can end, besides by passing or by the model's own error."""


class NotApplicable(Exception):
    pass


class Unverifiable(NotApplicable):
    """The mode runs, but its values cannot be checked."""


class WrongValues(Exception):
    pass


class NotFinite(WrongValues):
    pass


class NaNOutput(NotFinite):
    pass
