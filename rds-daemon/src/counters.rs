//! Counts of what the node did, and a limit on the log lines that others can cause.

use rds_ib::Time;

use crate::limits::{LOG_BURST, LOG_INTERVAL};

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Debug, Default)]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            pub fn visit(&self, visit: &mut dyn FnMut(&'static str, u64)) {
                $(visit(stringify!($name), self.$name);)*
            }
        }
    };
}

counters! {
    /// Taken from this host's sockets.
    datagrams_accepted,
    /// Put in the queues of this host's sockets.
    datagrams_delivered,
    /// Refused by this host.
    datagrams_turned_away,
    /// Delivered, but still unread when their socket closed.
    datagrams_discarded_unread,
    /// The next five are the fates of datagrams from this host.
    datagrams_refused,
    datagrams_cancelled,
    datagrams_expired,
    datagrams_unknown,
    datagrams_skipped,
    /// Those of the last five whose socket had closed, so that nobody was told.
    datagrams_failed_after_close,
    pings_answered,
    /// Datagrams for groups, counted once for each host that they were queued for.
    group_copies,
    /// Times that a group's members here were told that they may have missed datagrams.
    gaps_announced,
    /// Names that a socket here had, and that another kept when the two met.
    services_lost,
    runs_sent,
    runs_resent,
    runs_voided,
    runs_received,
    /// Large datagrams whose sender withdrew them half way.
    partial_datagrams_dropped,
    credit_grants,
    credit_waits,
    ports_congested,
    connections_opened,
    connections_failed,
    connections_crossed,
    peers_down,
    peers_restarted,
    /// Sessions that started afresh because one side had forgotten the other.
    sessions_reset,
    sessions_evicted,
    peer_protocol_errors,
    /// Calls that were refused for their cluster's name.
    peers_of_other_clusters,
    client_protocol_errors,
    /// What clients asked for, and the local policy does not allow.
    requests_forbidden,
    /// Messages to and from kernels, probes included.
    linux_messages_sent,
    linux_messages_resent,
    linux_messages_received,
    linux_duplicates_dropped,
    linux_maps_sent,
    /// Times that a kernel's connection went unread, for want of room.
    linux_reads_held,
    /// Messages over InfiniBand that were left for the kernel to send again, for want of room.
    linux_messages_put_off,
    events_missed,
    store_full,
    /// Times that this process found that it had been paused.
    pauses,
    log_lines_suppressed,
}

#[derive(Debug, Default)]
pub struct LogLimit {
    /// When the lines so far will have been paid for.
    paid_at: Time,
}

impl LogLimit {
    pub fn admits(&mut self, now: Time) -> bool {
        let admitted = self.paid_at - now < LOG_INTERVAL * LOG_BURST;
        if admitted {
            self.paid_at = self.paid_at.max(now) + LOG_INTERVAL;
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_log_lines_is_cut_to_a_burst_and_then_a_trickle() {
        let mut limit = LogLimit::default();
        let mut flood = |now| (0..1000).filter(|_| limit.admits(now)).count();
        assert_eq!(flood(Time::ZERO), LOG_BURST as usize);
        assert_eq!(flood(Time::ZERO + LOG_INTERVAL * 3), 3);
    }
}
