//! What the RoCE adapter counts, including every reason that it drops a packet.

use crate::common::counters::counters;

counters! {
    prefix "roce_"
    events {
        packets_sent,
        packets_received,
        acks_sent,
        sequence_naks_sent,
        sequence_naks_received,
        rnr_naks_sent,
        rnr_naks_received,
        prompts_sent,
        kept_out_of_order,
        retransmissions,
        ack_timeouts,
        channels_established,
        channels_timed_out,
        stale_channels,
        half_open_displaced,
        invalid_requests,
        oversized_messages,
        fatal_naks_received,
        mtu_reductions,
        cm_retries,
        answers_withheld,
        rejects_sent,
        lookups_sent,
        lookups_answered,
        lookups_timed_out,
        stray_answers_suppressed,
        receive_errors,
        unsent_socket_full,
        unsent_too_big,
        unsent_socket_error,
    }
    drops {
        /// From outside the allow-list.
        NotAllowed => dropped_not_allowed,
        Malformed => dropped_malformed,
        BadCrc => dropped_bad_crc,
        /// Of another service than RC, such as a congestion notification.
        UnsupportedOpcode => dropped_unsupported_opcode,
        /// From a peer whose rule names another carrier, or for a service of the other dialect.
        OtherTransport => dropped_other_transport,
        UnknownQueuePair => dropped_unknown_queue_pair,
        /// Not from the address of the channel's peer.
        WrongSource => dropped_wrong_source,
        NotEstablished => dropped_not_established,
        Duplicate => dropped_duplicate,
        BeyondWindow => dropped_beyond_window,
        ReorderPoolFull => dropped_reorder_pool_full,
        /// Every receive buffer is in use.
        NotReady => dropped_not_ready,
        /// Acknowledges what was never sent.
        InvalidAck => dropped_invalid_ack,
        /// Says nothing new.
        StaleAck => dropped_stale_ack,
        UnsupportedMad => dropped_unsupported_mad,
        /// A CM message of another class version.
        WrongVersion => dropped_wrong_version,
        UnknownCommunicationId => dropped_unknown_communication_id,
        /// A CM message that is repeated, or late for the channel's state.
        UnexpectedMad => dropped_unexpected_mad,
    }
}
