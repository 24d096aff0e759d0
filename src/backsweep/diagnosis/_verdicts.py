"""How a mode can end, besides by passing or by the model's own error."""


class NotApplicable(Exception):
    pass


class WrongValues(Exception):
    pass


class NotFinite(WrongValues):
    pass


class NaNOutput(NotFinite):
    pass
