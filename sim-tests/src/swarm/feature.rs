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
    Split,
    DarkLink,
    SendError,
    Pause,
    Kill,
    Crash,
    Reboot,
    Wipe,
    Break,
    FullDisk,
    Rotation,
    Stall,
    Cancel,
    Flush,
    Watch,
    Ping,
    Close,
    Die,
    Vandal,
    SmallStore,
    SmallQuotas,
    SmallBuffers,
    Deadlines,
    Pins,
    ShortLinger,
    LateReturn,
    UnboundPorts,
    ManyDestinations,
    Groups,
    Services,
    Notices,
}

use Feature::*;

/// What can make a host seem silent.
const SILENCERS: &[Feature] = &[
    Loss, Reordering, Corruption, Delay, Bottleneck, BlackHole, Partition, Split, DarkLink,
    SendError, Pause, Kill, Crash, Reboot, Wipe,
];

/// What else befalls hosts and the network.
const OTHER_TROUBLE: &[Feature] = &[Duplication, Break, FullDisk];

/// What, in small doses, puts no hosts out of touch.
const MILD_TROUBLE: &[Feature] = &[Loss, Reordering, Duplication, Kill, Crash, Break];

/// What applications do with the directory, each as often as it is here.
const USAGES: &[Feature] = &[Groups, Groups, Groups, Services, Services, Notices];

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
    SmallQuotas,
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
    /// Empty unless the hosts make one cluster.
    pub usages: Vec<Feature>,
    /// See `Setup::calm`.
    pub is_calm: bool,
    pub is_keyed: bool,
    habits: Vec<Feature>,
}

impl Features {
    pub fn choose(random: &mut fastrand::Rng) -> Self {
        let trouble_percent = super::pick(random, [10, 25, 50]);
        let is_joined = random.bool();
        let is_calm = is_joined && random.u8(..3) == 0;
        let is_keyed = random.u8(..4) == 0;
        let is_rotating = is_keyed && random.bool();
        let mut some = |features: &[Feature], percent| -> Vec<_> {
            let chosen = features.iter().filter(|_| random.u8(..100) < percent);
            chosen.copied().collect()
        };
        let mut features = Self {
            troubles: match is_calm {
                true => some(MILD_TROUBLE, 60),
                false => some(&[SILENCERS, OTHER_TROUBLE].concat(), trouble_percent),
            },
            usages: some(USAGES, if is_joined { 70 } else { 0 }),
            is_calm,
            is_keyed,
            deeds: some(DEEDS, 40),
            habits: some(HABITS, 45),
        };
        features.troubles.extend(is_rotating.then_some(Rotation));
        features.is_calm &= features.is_joined();
        (features.habits).retain(|&habit| !(is_calm && habit == SmallStore));
        features
    }

    pub fn is_joined(&self) -> bool {
        !self.usages.is_empty()
    }

    pub fn has(&self, habit: Feature) -> bool {
        self.habits.contains(&habit)
    }

    pub fn can_silence_a_host(&self) -> bool {
        self.troubles.iter().any(|one| SILENCERS.contains(one))
    }
}
