//! The logic of the five fuzz targets, apart from libFuzzer so that the ordinary tests keep it working.
//! `docs/fuzzing.md` says what each feeds and checks.
//!
//! Each module has `run`, which panics on a finding, `seeds`, its first corpus, and `mutate`.

pub mod cm;
pub mod parsers;
pub mod recovery;
pub mod ring;
pub mod session;

mod script;
mod world;

#[path = "../../rds-daemon/tests/state_format/forgery.rs"]
mod forgery;
#[allow(dead_code, unused_imports, reason = "the simulator uses the rest")]
#[path = "../../sim-tests/src/memory/mod.rs"]
mod memory;

/// Each counter of each host at the end of a run, which shows how far the input got.
pub type Counters = Vec<(String, u64)>;

#[derive(Debug)]
pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]) -> Counters,
    pub mutate: fn(&[u8], u64) -> Vec<u8>,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($name:ident),*) => {
        [$(Target { name: stringify!($name), run: $name::run, mutate: $name::mutate, seeds: $name::seeds }),*]
    };
}

pub const TARGETS: [Target; 5] = targets![parsers, cm, session, ring, recovery];
