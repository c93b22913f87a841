//! A whole run from one seed.
//!
//! Each seed enables a random subset of the [`Feature`]s, since with all of them at once the rare
//! ones drown, and the checks that hold only in their absence never apply.

mod coverage;
mod directory;
mod feature;
mod trouble;
mod workload;

use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::time::Duration;

pub use self::coverage::never_fired;
use self::feature::{Feature, Features};
use self::trouble::Repair;
use crate::{Cluster, Setup, Tally};

/// A seed that broke a promise.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub seed: u64,
    pub message: String,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { seed, message } = self;
        writeln!(f, "seed {seed} failed: {message}")?;
        write!(f, "  replay: cargo run -p sim-tests -- {seed} --trace")
    }
}

/// Runs one seed, and returns what happened in it.
pub fn run_seed(seed: u64) -> Result<Tally, Failure> {
    catch_unwind(|| Run::new(seed).play()).map_err(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or(panic.downcast_ref::<&str>().copied());
        Failure {
            seed,
            message: message.unwrap_or("a panic with no message").into(),
        }
    })
}

/// Runs `seeds` until they are done or `max_failures` have failed. The failures come in order.
pub fn run_seeds(seeds: Range<u64>, threads: usize, max_failures: usize) -> (Tally, Vec<Failure>) {
    let shared = Mutex::new((seeds, Tally::default(), Vec::new()));
    let lock = || shared.lock().expect("a seed's panic is caught");
    let next_seed = || {
        let (seeds, _, failures) = &mut *lock();
        seeds.next().filter(|_| failures.len() < max_failures)
    };
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    match run_seed(seed) {
                        Ok(tally) => lock().1.merge(&tally),
                        Err(failure) => lock().2.push(failure),
                    }
                }
            });
        }
    });
    let (_, tally, mut failures) = std::mem::take(&mut *lock());
    failures.sort_by_key(|failure| failure.seed);
    (tally, failures)
}

#[derive(Debug)]
struct Run {
    cluster: Cluster,
    hosts: usize,
    networks: usize,
    features: Features,
    /// The largest datagram, and how many more bytes may be sent: these keep a seed cheap.
    max_len: usize,
    bytes_left: usize,
    /// Faults that last, oldest first.
    repairs: Vec<Repair>,
    random: fastrand::Rng,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let features = Features::choose(&mut random);
        let micros = Duration::from_micros;
        let hosts = match random.u32(..200) {
            0 => random.usize(17..=50),
            1..8 => random.usize(6..=16),
            8..50 => random.usize(4..=5),
            _ => random.usize(2..=3),
        };
        let setup = Setup {
            seed: random.u64(..),
            hosts,
            joined: features.is_joined(),
            networks: pick(&mut random, [1, 1, 2]),
            calm: features.is_calm,
            linux: false,
            keyed: features.is_keyed,
            ipv6: random.u8(..4) == 0,
            mtu: pick(&mut random, [1280, 1500, 1500, 9000]),
            store_bytes: if features.has(Feature::SmallStore) {
                8 << 20
            } else {
                64 << 20
            },
            memory_quota: (features.has(Feature::SmallQuotas))
                .then(|| pick(&mut random, [256 << 10, 256 << 10, 1 << 20, 4 << 20])),
            latency: micros(pick(&mut random, [5, 100, 100, 2000])),
            wake_time: micros(pick(&mut random, [10, 50, 500])),
            patience: micros(pick(&mut random, [0, 0, 50])),
        };
        let (max_len, bytes_left) = match random.u32(..100) {
            0..2 => (1 << 20, 8 << 20),
            2..35 => (150 << 10, 1500 << 10),
            _ => (6 << 10, 250 << 10),
        };
        tracing::debug!("{setup:?} {features:?}, datagrams up to {max_len}");
        let priorities = Vec::from_iter((0..hosts).map(|_| random.u8(..3)));
        Self {
            cluster: Cluster::configured(setup, |host, config| {
                config.subnet.priority = priorities[host]
            }),
            networks: setup.networks,
            hosts,
            features,
            max_len,
            bytes_left,
            repairs: Vec::new(),
            random,
        }
    }

    fn play(mut self) -> Tally {
        // In the others the faults begin while the cluster is still forming.
        if self.features.is_calm || self.features.is_joined() && self.random.u8(..4) > 0 {
            self.cluster.await_one_view();
        } else if self.features.is_joined() && self.features.can_silence_a_host() {
            self.start_without_master();
        }
        for host in 0..self.hosts {
            self.bind(host);
        }
        for round in 0..self.random.usize(20..100) + 4 * self.hosts {
            match self.random.u8(..10) {
                0..2 => self.make_trouble(),
                2 => self.repair(),
                _ => self.work(),
            }
            // Mostly so short that the next thing happens in the middle of the last.
            let pause = match self.random.u8(..40) {
                0 => self.duration(100_000..4_000_000),
                // Long enough for a host to be called down, or a master to be replaced.
                1 if self.features.is_joined() => self.duration(1_000_000..7_000_000),
                1..6 => self.duration(2_000..100_000),
                6..24 => self.duration(10..2_000),
                _ => continue,
            };
            self.cluster.run_for(pause);
            if round % 8 == 0 {
                self.cluster.check_memory();
            }
        }

        // At its limit a store holds up everyone, as P5 allows, and a quota all of its user's sockets.
        let has_room =
            !self.features.has(Feature::SmallStore) && !self.features.has(Feature::SmallQuotas);
        if has_room && !self.features.is_calm && self.random.bool() {
            let dead = Vec::from_iter((0..self.hosts).filter(|_| self.random.u8(..4) == 0));
            tracing::debug!("the faults end, but hosts {dead:?} are cut off");
            self.cluster.check_isolation(&dead);
            self.note("isolation_checked");
        }
        tracing::debug!("the faults end");
        self.cluster.finish();

        let mut tally = self.cluster.tally();
        if !self.features.can_silence_a_host() && tally.get("isolation_checked") == 0 {
            assert_eq!(tally.get("peers_down"), 0, "a healthy peer was called down");
        }
        tally.count("seeds");
        tally.add("seeds_calm", self.features.is_calm.into());
        tally.add("seeds_with_over_16_hosts", (self.hosts > 16).into());
        tally
    }

    fn note(&mut self, what: &str) {
        tracing::debug!("{what}");
        self.cluster.tally.count(what);
    }

    /// A number in `range`, with each order of magnitude about as likely as the next.
    fn spread(&mut self, range: Range<u64>) -> u64 {
        let bits = self
            .random
            .u32(range.start.max(1).ilog2()..=range.end.ilog2());
        let number = self.random.u64(1 << bits..2 << bits);
        number.clamp(range.start, range.end - 1)
    }

    fn duration(&mut self, micros: Range<u64>) -> Duration {
        Duration::from_micros(self.spread(micros))
    }
}

fn pick<T: Copy, const N: usize>(random: &mut fastrand::Rng, choices: [T; N]) -> T {
    choices[random.usize(..N)]
}
