"""What a socket gives back."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

Address: TypeAlias = tuple[str, int]

# (host, port), "HOST:PORT", "service/NAME", "service/NAME@HOST" or "group/NAME".
Destination: TypeAlias = Address | tuple[str, int, int, int] | str

Data: TypeAlias = bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class Datagram:
    """A datagram, with its sender's address and id, and the MGID of the group it was sent to."""

    data: bytes
    address: Address
    socket_id: int
    group: str | None


class DatagramId(NamedTuple):
    """Names a datagram that was sent. `id in report` says whether a report is about it."""

    destination: Address
    sequence: int


class Fate(Enum):
    """UNKNOWN is delivered once or not at all. Every other fate is never delivered."""

    UNKNOWN = auto()
    REFUSED = auto()
    CANCELLED = auto()
    EXPIRED = auto()
    SKIPPED = auto()


@dataclass(frozen=True, slots=True)
class Report:
    """The fate of datagrams in a row to one destination, or to one `member` host of a group."""

    destination: Address
    sequences: range
    fate: Fate
    member: str | None
    _text: str = field(repr=False, compare=False)

    def __contains__(self, sent: DatagramId) -> bool:
        return sent.destination == self.destination and sent.sequence in self.sequences

    def __str__(self) -> str:
        return self._text


class EventKind(Enum):
    """Later versions may add kinds."""

    PEER_UP = auto()  # `host` answers.
    PEER_DOWN = auto()  # `host` is silent: a suspicion, by which nothing is lost.
    PEER_RESTARTED = auto()  # `host` lost its state, and its sockets with it.
    SOCKET_CLOSED = auto()  # The socket `socket_id` at `address` is gone.
    MISSED = auto()  # Events were left out here.
    NODE_UP = auto()  # `host` is in the cluster.
    NODE_DOWN = auto()  # The master has lost touch with `host`.
    GROUP_CREATED = auto()  # The group `name` has its first member.
    GROUP_DELETED = auto()  # The group `name` has lost its last member.
    SERVICE_LOST = auto()  # This socket no longer has the service `name`.
    GAP = auto()  # Datagrams from `host` for the group whose MGID is `name` may have been missed.
    GROUP_LOST = auto()  # This socket is no longer in the group `name`.


@dataclass(frozen=True, slots=True)
class Event:
    """News of something that the socket watches or holds. Its kind says which fields are set."""

    kind: EventKind
    host: str | None = None
    address: Address | None = None
    socket_id: int | None = None
    name: str | None = None
