"""The exceptions. The extension finds them here by name."""


class Error(Exception):
    """The base of all that multirail raises."""


class BadArgument(Error, ValueError):
    """An argument or an environment variable is wrong."""


class BadTensor(BadArgument):
    """An object's memory cannot be used in place."""


class BadAddress(BadArgument):
    """Bytes are not an agent's address."""


class BadDescriptor(BadArgument):
    """Bytes are not the descriptor of one of that peer's regions."""


class OutOfBounds(BadArgument):
    """A page, a range or a counter lies outside its region."""


class DeviceError(Error):
    """There is no such device, or its NICs failed."""


class RegistrationFailed(Error):
    """The device refused the memory."""


class RegionWithdrawn(Error):
    """The region has been withdrawn, here or at the peer."""


class PeerLost(Error, ConnectionError):
    """The peer has died or closed, or no rail reaches it."""


class Cancelled(Error):
    """The transfer was cancelled, or its peer was removed or replaced."""


class TimedOut(Error, TimeoutError):
    """A timeout has passed."""


class Closed(Error):
    """The agent has been closed, or belongs to the parent of this process."""
