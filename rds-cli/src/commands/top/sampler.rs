//! Asking the daemon for its state, again and again. All that can block happens here.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use rds_sock::DaemonClient;

use crate::commands::info::view::Node;
use crate::failure::{Failure, Result};
use crate::owners::Owners;

#[derive(Debug)]
pub struct Sample {
    pub taken: Instant,
    pub node: Node,
}

/// Goes on for as long as `deliver` says that somebody is listening.
pub fn run(
    daemon: Option<&Path>,
    interval: Duration,
    deliver: impl Fn(Result<Box<Sample>>) -> bool,
) {
    let mut owners = Owners::default();
    loop {
        // A connection for each sample finds a new daemon, and holds none of the user's quota between.
        let info = DaemonClient::connect(daemon).and_then(|mut client| {
            owners.meet(client.daemon_pid());
            client.info()
        });
        let taken = Instant::now();
        let sample = info.map_err(Failure::from).map(|info| {
            let node = Node::new(info, &mut owners);
            Box::new(Sample { taken, node })
        });
        if !deliver(sample) {
            return;
        }
        thread::sleep(interval.saturating_sub(taken.elapsed()));
    }
}
