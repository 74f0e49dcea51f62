"""The exceptions that shardpipes raises."""


class PipeOrderError(ValueError):
    """The stages are chained in an order that would lose, repeat or badly mix samples."""


class StateError(ValueError):
    """A saved state does not fit this loader, or the ranks disagree about the epoch."""


class DataError(ValueError):
    """A file is missing, damaged, or not in the format that its reader expects."""
