//! Which counters count discarded packets, and what each means.

/// Whether the counter is of packets that this host threw away, on their way in or out. TCP has no
/// packets to drop, so there it is of the connections that were ended for what they carried.
pub fn is_drop(counter: &str) -> bool {
    counter.contains("dropped_") || counter.contains("unsent_") || reason(counter).is_some()
}

/// Carriers that drop for the same reason share its words.
pub fn reason(counter: &str) -> Option<&'static str> {
    Some(match super::without_carrier(counter) {
        "dropped_bad_crc" | "damaged_frames" => "damaged on its way",
        "dropped_bad_migration" => "on a path that was not agreed",
        "dropped_bad_tag" | "bad_tags" => "altered, or made without the key",
        "dropped_beyond_window" => "too far ahead of its turn",
        "dropped_duplicate" | "linux_duplicates_dropped" => "received before",
        "dropped_invalid_ack" => "acknowledges what was never sent",
        "dropped_malformed" | "unexpected_frames" => "cannot be parsed, or out of place",
        "dropped_not_allowed" | "refused_not_allowed" => "from a host outside --allow",
        "dropped_not_encrypted" => "its sender has no key, or a wrong one",
        "dropped_not_established" => "ahead of its handshake",
        "dropped_not_ready" => "no receive buffer was free",
        "dropped_other_transport" | "refused_other_transport" => "--peer names another transport",
        "dropped_reorder_pool_full" => "out of order, with no room to wait",
        "dropped_replayed" => "seen before, or too old to tell",
        "dropped_socket_overflow" => "the kernel's UDP buffer was full",
        "dropped_stale_ack" => "acknowledges nothing new",
        "dropped_stale_reset" => "a reset of no open channel",
        "dropped_unconfirmed" => "a handshake without the right keys",
        "dropped_unexpected_mad" => "a repeated or late handshake",
        "dropped_unknown_communication_id" => "for a handshake that is over",
        "dropped_unknown_key" | "unknown_keys" => "under a key that this host lacks",
        "dropped_unknown_queue_pair" => "for a channel that is not open",
        "dropped_unsupported_mad" => "an unknown management message",
        "dropped_unsupported_opcode" => "of an unsupported RoCE service",
        "dropped_wrong_node" | "wrong_nodes" => "meant for another host",
        "dropped_wrong_source" => "not from the channel's peer",
        "dropped_wrong_version" | "wrong_versions" => "of another protocol version",
        "missing_keys" => "only one side has a key",
        "oversized_frames" => "over the size limit",
        "refused_over_limit" => "one connection too many",
        "unsent_backlog" | "unsent_socket_full" => "the network took no more",
        "unsent_socket_error" => "the kernel refused to send it",
        "unsent_too_big" => "larger than the path's MTU",
        "wrong_preambles" => "not from an rdsd",
        _ => return None,
    })
}
