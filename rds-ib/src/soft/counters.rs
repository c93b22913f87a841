//! What the soft HCA counts, including every reason that it drops a packet.

use crate::common::counters::counters;

counters! {
    prefix ""
    events {
        packets_sent,
        packets_received,
        send_calls,
        receive_calls,
        acks_sent,
        retransmissions,
        spurious_retransmissions,
        tail_loss_probes,
        congestion_events,
        congestion_marks_received,
        ecn_pauses,
        mtu_probes_sent,
        mtu_reductions,
        channels_established,
        channels_timed_out,
        channels_revoked,
        rekeys,
        challenges_sent,
        half_open_displaced,
        cm_retries,
        rejects_sent,
        lookups_sent,
        lookups_answered,
        lookups_timed_out,
        resets_sent,
        resets_received,
        stray_answers_suppressed,
        ports_went_down,
        path_loads_sent,
        path_loads_refused,
        paths_loaded,
        path_searches,
        path_probes_sent,
        migrations_on_silence,
        migrations_on_link_event,
        migrations_followed,
        migrations_back,
        paths_failed_unarmed,
        send_pool_waits,
        socket_full,
        receive_errors,
        offload_failures,
        unsent_too_big,
        unsent_socket_error,
        unsent_backlog,
    }
    drops {
        /// From outside the allow-list.
        NotAllowed => dropped_not_allowed,
        Malformed => dropped_malformed,
        /// Damaged, or of an earlier channel with the same queue pair number.
        BadCrc => dropped_bad_crc,
        /// Changed on its way, or made without the key.
        BadTag => dropped_bad_tag,
        /// Seen before, or overtaken by too many to tell.
        Replayed => dropped_replayed,
        /// A CM message for an open channel, from one who lacks its keys.
        Unconfirmed => dropped_unconfirmed,
        /// Under a cluster key that this host does not have.
        UnknownKey => dropped_unknown_key,
        /// Plain, where this host has a cluster key. A callee's notice that it lacks that key is one.
        NotEncrypted => dropped_not_encrypted,
        UnknownQueuePair => dropped_unknown_queue_pair,
        /// Not from the address of the channel's peer.
        WrongSource => dropped_wrong_source,
        /// MigReq along a path that is not loaded or on an old packet, or an echo of no probe.
        BadMigration => dropped_bad_migration,
        /// Meant for another node, which may once have had this address.
        WrongNode => dropped_wrong_node,
        /// A request or a lookup from a peer whose rule names another transport.
        OtherTransport => dropped_other_transport,
        NotEstablished => dropped_not_established,
        Duplicate => dropped_duplicate,
        BeyondWindow => dropped_beyond_window,
        ReorderPoolFull => dropped_reorder_pool_full,
        /// Acknowledges what was never sent.
        InvalidAck => dropped_invalid_ack,
        /// Quotes no packet of an open channel.
        StaleReset => dropped_stale_reset,
        UnsupportedMad => dropped_unsupported_mad,
        WrongVersion => dropped_wrong_version,
        UnknownCommunicationId => dropped_unknown_communication_id,
        /// A CM message that is repeated, or late for the channel's state.
        UnexpectedMad => dropped_unexpected_mad,
    }
}

impl DropReason {
    /// Whether a CM message was for no channel here, which its sender may be told.
    ///
    /// Any other answer would speak for a live channel, to whoever had replayed the message.
    pub fn finds_no_channel(self) -> bool {
        self == Self::UnknownCommunicationId
    }
}
