//! Counts of what the node did.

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
    /// Other hosts' trials, for `doctor`, that were ended to make room for newer ones.
    trials_displaced,
    peer_protocol_errors,
    /// Calls that were refused for their cluster's name.
    peers_of_other_clusters,
    client_protocol_errors,
    /// What clients asked for, and the local policy does not allow.
    requests_forbidden,
    /// Connections and sockets that the daemon had no room for, whoever asked.
    clients_turned_away,
    /// Sockets, names, groups and requests that were refused for their user's quota or share.
    quota_refusals,
    /// Times that a socket began to wait at its user's quota.
    quota_waits,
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
