//! How long the subnet manager waits for things.

use std::time::Duration;

use super::limits::MAX_STANDBYS;

/// Every patience, as a number of beats. A node polls its master once a beat.
#[derive(Clone, Copy, Debug)]
pub(super) struct Timing {
    pub beat: Duration,
}

impl Timing {
    pub fn new(down_after: Duration) -> Self {
        let beat = (down_after / 6).max(Duration::from_millis(1));
        Self { beat }
    }

    pub fn beats(self, count: usize) -> Duration {
        self.beat * count as u32
    }

    /// The silence that ends a channel, and after which a node is down.
    pub fn down_after(self) -> Duration {
        self.beats(6)
    }

    /// How long a new master waits for the nodes that it expects.
    pub fn grace(self) -> Duration {
        self.beats(5)
    }

    /// How long a node that is no standby looks for a master before it becomes one.
    pub fn search(self) -> Duration {
        self.beats(MAX_STANDBYS + 2)
    }
}
