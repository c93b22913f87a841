//! What the verbs adapter counts.

crate::common::counters::counters! {
    prefix "verbs_"
    events {
        messages_sent,
        messages_received,
        bytes_sent,
        bytes_received,
        channels_established,
        established_by_data,
        handshakes_timed_out,
        retries_exceeded,
        oversized_messages,
        queue_pair_errors,
        refused_not_allowed,
        refused_other_transport,
        refused_over_limit,
        listen_errors,
        lookups_sent,
        lookups_answered,
        lookups_timed_out,
        port_failures,
        device_failures,
        device_reopens,
    }
}
