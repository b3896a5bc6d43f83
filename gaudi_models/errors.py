"""Errors whose message is written for the user, and is shown without a traceback."""


class GaudiModelsError(Exception):
    """The work could not be done; the message names the cause."""


class CheckpointError(GaudiModelsError):
    """A checkpoint is missing, broken, or asks for something that is not supported."""


class OptionError(GaudiModelsError):
    """Options contradict each other, or cannot be honoured."""


class DeviceError(GaudiModelsError):
    """The device, or that many of it, is not there."""


class UnavailableError(GaudiModelsError):
    """A model or a dataset could not be fetched."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
