//! What the TCP carrier counts.

use super::wire::Fault;
use crate::KeyFault;

macro_rules! counters {
    ($($name:ident,)*) => {
        #[derive(Debug, Default)]
        pub struct Counters {
            $(pub $name: u64,)*
        }

        impl Counters {
            pub fn visit(&self, visit: &mut dyn FnMut(&'static str, u64)) {
                $(visit(concat!("tcp_", stringify!($name)), self.$name);)*
            }
        }
    };
}

counters! {
    bytes_sent,
    bytes_received,
    channels_established,
    channels_superseded,
    connections_failed,
    handshakes_timed_out,
    half_open_displaced,
    accept_errors,
    refused_not_allowed,
    refused_other_transport,
    refused_over_limit,
    lookups_sent,
    lookups_answered,
    lookups_timed_out,
    wrong_preambles,
    wrong_versions,
    oversized_frames,
    damaged_frames,
    unexpected_frames,
    bad_tags,
    unknown_keys,
    missing_keys,
    wrong_nodes,
    channels_revoked,
    rekeys,
    ends_without_close,
}

impl Counters {
    pub fn count_fault(&mut self, fault: Fault) {
        *match fault {
            Fault::Preamble => &mut self.wrong_preambles,
            Fault::Version(_) => &mut self.wrong_versions,
            Fault::Oversized => &mut self.oversized_frames,
            Fault::Damaged => &mut self.damaged_frames,
            Fault::Unexpected => &mut self.unexpected_frames,
            Fault::BadTag => &mut self.bad_tags,
            Fault::Key(KeyFault::Unknown) => &mut self.unknown_keys,
            Fault::Key(KeyFault::Required | KeyFault::Absent) => &mut self.missing_keys,
            Fault::Key(KeyFault::OtherHost) => &mut self.wrong_nodes,
            Fault::Key(KeyFault::Removed) => &mut self.channels_revoked,
        } += 1;
    }
}
