//! What is wrong with the host, in a few words each.

use super::model::{HostRates, Model, Row};
use crate::commands::info::view::State;
use crate::text::printable;
use crate::units::{counted, rough_count};

/// From here on the daemon holds its largest senders back.
const STORE_WARNING_PERCENT: u64 = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Datagrams are held up, or have failed.
    Fault,
    /// They still flow.
    Warning,
}

pub fn store_percent(model: &Model) -> u64 {
    model.node.store_used_bytes * 100 / model.node.store_capacity_bytes.max(1)
}

/// The gravest first.
pub fn of(model: &Model) -> Vec<(Severity, String)> {
    use Severity::{Fault, Warning};
    let peers = || model.peers.iter().map(|row| &row.item);
    let peers_in = |state| peers().filter(|peer| peer.state == state).count();
    let congested = (model.sockets.iter()).filter(|row| row.item.state == State::Congested);
    let blocked = model.peers.iter().filter_map(Row::stuck_port);
    let waiting = model.node.users.iter().filter(|user| user.waiting);
    let rerouted = peers().filter(|peer| peer.alternate_path().is_some());
    let counts = [
        (Fault, peers_in(State::Down), "peer", "down"),
        (Fault, blocked.count(), "peer", "blocked"),
        (Fault, congested.count(), "port", "congested"),
        (Fault, waiting.count(), "user", "at quota"),
        (Warning, peers_in(State::Connecting), "peer", "connecting"),
        (Warning, rerouted.count(), "peer", "rerouted"),
        (
            Warning,
            model.node.missing_seeds.len(),
            "host",
            "to join missing",
        ),
    ];
    let mut found = Vec::new();
    for (severity, count, noun, what) in counts.into_iter().filter(|it| it.1 > 0) {
        found.push((severity, format!("{} {what}", counted(count as u64, noun))));
    }
    if let percent @ STORE_WARNING_PERCENT.. = store_percent(model) {
        found.push((Fault, format!("store {percent}% full")));
    }
    if model.node.master.is_none() {
        found.push((Warning, "no master".into()));
    }
    found.extend(model.rates.iter().flat_map(losses));
    found.sort_by_key(|&(severity, _)| severity);
    found
}

fn losses(rates: &HostRates) -> impl Iterator<Item = (Severity, String)> {
    use Severity::{Fault, Warning};
    let drops = &rates.drops_per_s;
    let commonest = drops.iter().max_by(|a, b| a.1.total_cmp(b.1));
    let reason = commonest.map_or(String::new(), |(name, _)| name.replace("dropped_", ""));
    let dropped = format!("dropped/s ({})", printable(&reason));
    let losses = [
        (Fault, rates.datagrams_failed_per_s, "undelivered/s".into()),
        (
            Warning,
            rates.network.retransmissions_per_s,
            "resent/s".into(),
        ),
        (Warning, drops.values().sum(), dropped),
    ];
    (losses.into_iter().filter(|it| it.1 > 0.0))
        .map(|(severity, rate, what)| (severity, format!("{} {what}", rough_count(rate))))
}
