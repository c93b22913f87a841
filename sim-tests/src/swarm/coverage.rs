//! What a run of many seeds must have exercised for its passing to mean anything.

use crate::Tally;

const REQUIRED: &[&str] = &[
    // Faults of the network.
    "channel_broken",
    "packet_black_holed",
    "packet_corrupted",
    "packet_cut_off",
    "packet_delayed",
    "packet_duplicated",
    "packet_lost",
    "packet_marked",
    "packet_overflowed",
    "packet_reordered",
    "partition_both_ways",
    "partition_one_way",
    // Faults of hosts.
    "crash_between_turns",
    "crash_between_writes",
    "crash_in_recovery",
    "crash_tearing_a_write",
    "disk_filled",
    "start_on_full_disk",
    "state_lost",
    // What clients did and saw.
    "client_adopted",
    "client_closed",
    "client_died",
    "client_displaced",
    "client_flushed",
    "client_reattached",
    "client_stalled_or_resumed",
    "client_vandalised",
    "event_peer_down",
    "event_peer_restarted",
    "event_peer_up",
    "event_socket_closed",
    "owner_gone_at_recovery",
    "refused_by_pin",
    // What nodes did about it.
    "client_protocol_errors",
    "connections_crossed",
    "connections_failed",
    "credit_waits",
    "datagrams_cancelled",
    "datagrams_discarded_unread",
    "datagrams_expired",
    "datagrams_failed_after_close",
    "datagrams_refused",
    "datagrams_unknown",
    "partial_datagrams_dropped",
    "pauses",
    "peers_down",
    "peers_restarted",
    "pings_answered",
    "ports_congested",
    "runs_resent",
    "runs_voided",
    "sessions_reset",
    "store_full",
    // What adapters did about it.
    "channels_timed_out",
    "cm_retries",
    "congestion_marks_received",
    "dropped_bad_crc",
    "dropped_duplicate",
    "mtu_reductions",
    "resets_received",
    "retransmissions",
    "socket_full",
    "tail_loss_probes",
    "unsent_socket_error",
    // The runs themselves.
    "isolation_checked",
    "seeds_with_over_16_hosts",
];

/// The faults and recovery paths that `tally` has no trace of.
pub fn never_fired(tally: &Tally) -> Vec<&'static str> {
    let missing = REQUIRED.iter().filter(|name| tally.get(name) == 0);
    missing.copied().collect()
}
