//! The things that a seed may or may not do.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    Loss,
    Duplication,
    Reordering,
    Corruption,
    Delay,
    Bottleneck,
    BlackHole,
    Partition,
    SendError,
    Pause,
    Kill,
    Crash,
    Reboot,
    Wipe,
    Break,
    FullDisk,
    Stall,
    Cancel,
    Flush,
    Watch,
    Ping,
    Close,
    Die,
    Vandal,
    SmallStore,
    SmallBuffers,
    Deadlines,
    Pins,
    ShortLinger,
    LateReturn,
    UnboundPorts,
    ManyDestinations,
}

use Feature::*;

/// What can make a host seem silent.
const SILENCERS: &[Feature] = &[
    Loss, Reordering, Corruption, Delay, Bottleneck, BlackHole, Partition, SendError, Pause, Kill,
    Crash, Reboot, Wipe,
];

/// What else befalls hosts and the network.
const OTHER_TROUBLE: &[Feature] = &[Duplication, Break, FullDisk];

/// What applications do besides binding and sending.
const DEEDS: &[Feature] = &[
    Stall,
    Cancel,
    Flush,
    Watch,
    Ping,
    Close,
    Die,
    Vandal,
    ManyDestinations,
];

/// What colours a whole run.
const HABITS: &[Feature] = &[
    SmallStore,
    SmallBuffers,
    Deadlines,
    Pins,
    ShortLinger,
    LateReturn,
    UnboundPorts,
];

#[derive(Debug)]
pub struct Features {
    pub troubles: Vec<Feature>,
    pub deeds: Vec<Feature>,
    habits: Vec<Feature>,
}

impl Features {
    pub fn choose(random: &mut fastrand::Rng) -> Self {
        let trouble_percent = super::pick(random, [10, 25, 50]);
        let mut some = |features: &[Feature], percent| -> Vec<_> {
            let chosen = features.iter().filter(|_| random.u8(..100) < percent);
            chosen.copied().collect()
        };
        Self {
            troubles: some(&[SILENCERS, OTHER_TROUBLE].concat(), trouble_percent),
            deeds: some(DEEDS, 40),
            habits: some(HABITS, 45),
        }
    }

    pub fn has(&self, habit: Feature) -> bool {
        self.habits.contains(&habit)
    }

    pub fn can_silence_a_host(&self) -> bool {
        self.troubles.iter().any(|one| SILENCERS.contains(one))
    }
}
