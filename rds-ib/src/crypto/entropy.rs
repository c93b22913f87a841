//! Where secrets come from. An adapter is handed its source, so that a simulation can replay.

use ring::rand::{SecureRandom, SystemRandom};

/// A source of random bytes.
#[derive(Debug)]
pub struct Entropy(Source);

#[derive(Debug)]
enum Source {
    System(SystemRandom),
    Seeded(fastrand::Rng),
}

impl Entropy {
    /// The kernel's. Nothing is buffered, so this process's memory tells nothing of earlier secrets.
    pub fn system() -> Self {
        Self(Source::System(SystemRandom::new()))
    }

    /// For tests alone: what it gives is no secret.
    pub fn predictable(seed: u64) -> Self {
        Self(Source::Seeded(fastrand::Rng::with_seed(seed)))
    }

    pub(crate) fn draw<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        match &mut self.0 {
            Source::System(system) => (system.fill(&mut bytes))
                .expect("getrandom worked at the start, and has no way to fail later"),
            Source::Seeded(random) => random.fill(&mut bytes),
        }
        bytes
    }
}
