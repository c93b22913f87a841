//! The ways in which a daemon outside meets the guest's kernel.

use system_tests::{Family, Lab, Node, Side, Stack, Station, Turn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    LinuxTcp,
    LinuxRoce,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub transport: Transport,
    /// Of the daemon's address. Over TCP the lower one dials, and the higher one knocks.
    side: Side,
    /// Whether the daemon makes first contact. Over RoCE the caller sets the peer's retries.
    pub turn: Turn,
}

impl Case {
    pub const TCP_LOWER: Self = Self::new(Transport::LinuxTcp, Side::Lower, Turn::Second);
    pub const TCP_HIGHER: Self = Self::new(Transport::LinuxTcp, Side::Higher, Turn::First);
    pub const ROCE_DAEMON_FIRST: Self = Self::new(Transport::LinuxRoce, Side::Higher, Turn::First);
    pub const ROCE_KERNEL_FIRST: Self = Self::new(Transport::LinuxRoce, Side::Lower, Turn::Second);

    const fn new(transport: Transport, side: Side, turn: Turn) -> Self {
        Self {
            transport,
            side,
            turn,
        }
    }

    pub fn with_other_turn(self) -> Self {
        Self::new(self.transport, self.side, self.turn.other())
    }

    /// A new daemon, which the kernel has not heard of.
    pub fn start(self, lab: &Lab, family: Family) -> Pair {
        let (transport, stack) = match self.transport {
            Transport::LinuxTcp => ("linux-tcp", Stack::RdsTcp),
            Transport::LinuxRoce => ("linux-roce", Stack::RdsRdma),
        };
        let kernel = lab.kernel.station(family, stack);
        let addr = lab.unused_address(family, self.side);
        let node = lab.start_node(addr, kernel.addr, transport);
        Pair { node, kernel }
    }

    /// A new daemon on IPv4, after first contact.
    pub fn connect(self, lab: &Lab) -> Pair {
        let pair = self.start(lab, Family::V4);
        pair.kernel.exchange(&pair.node.bind(), self.turn, &[1]);
        pair
    }
}

pub struct Pair {
    pub node: Node,
    pub kernel: Station,
}
