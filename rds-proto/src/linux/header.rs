//! The header of every message, and over InfiniBand of every fragment.

use super::{MAP_BYTES, PROBE_PORT};
use crate::codec::Field;
use crate::field_struct;

/// The extension that says "one path": type 5, and a count in two bytes. The kernel adds no second
/// extension to a header, and nor do we.
const ONE_PATH: [u8; 16] = [5, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// The sizes of the extensions of types 1 to 8, which carry no length of their own.
const EXTENSION_BYTES: [usize; 8] = [4, 4, 8, 8, 2, 4, 4, 1];
const GENERATION: u8 = 6;

field_struct! {
    /// What precedes each message. Over TCP the acknowledgement, credit and checksum are zero.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Header {
        /// From 1, in each direction. Gaps are normal. A congestion map has none.
        pub sequence: u64,
        /// The last message that the sender has had on this connection.
 pub acknowledged: u64,
        pub payload_bytes: u32,
        pub source_port: u16,
        pub destination_port: u16,
        pub flags: u8,
        pub credit: u8,
        pub padding: u32,
        pub checksum: u16,
        pub extensions: [u8; 16],
    }
}

impl Header {
    pub const CONGESTION_MAP: u8 = 0x01;
    pub const ACK_REQUIRED: u8 = 0x02;
    pub const RETRANSMITTED: u8 = 0x04;
    /// Kernels after 6.1 set it on a header with several extensions.
    pub const MORE_EXTENSIONS: u8 = 0x20;

    pub fn of_map() -> Self {
        Self {
            payload_bytes: MAP_BYTES as u32,
            flags: Self::CONGESTION_MAP,
            ..Self::default()
        }
    }

    /// A probe or its answer also says that we use one path.
    pub fn of_message(
        sequence: u64,
        source_port: u16,
        destination_port: u16,
        payload_bytes: u32,
    ) -> Self {
        let is_handshake = matches!(
            (source_port, destination_port),
            (PROBE_PORT, 0) | (0, PROBE_PORT)
        );
        Self {
            sequence,
            payload_bytes,
            source_port,
            destination_port,
            extensions: if is_handshake { ONE_PATH } else { [0; 16] },
            ..Self::default()
        }
    }

    pub fn is_map(&self) -> bool {
        self.flags == Self::CONGESTION_MAP
    }

    pub fn is_retransmitted(&self) -> bool {
        self.flags & Self::RETRANSMITTED != 0
    }

    /// Over InfiniBand: it carries only an acknowledgement, and may come between two fragments.
    pub fn is_bare(&self) -> bool {
        (self.source_port, self.destination_port, self.payload_bytes) == (0, 0, 0)
    }

    /// Whether two fragments are of one message.
    pub fn is_same_message(&self, other: &Self) -> bool {
        let key = |it: &Self| {
            (
                it.sequence,
                it.payload_bytes,
                it.source_port,
                it.destination_port,
            )
        };
        key(self) == key(other)
    }

    /// With the checksum that InfiniBand wants: the Internet one, of the header alone.
    pub fn sealed(self) -> Self {
        let bytes = Self {
            checksum: 0,
            ..self
        }
        .to_bytes::<{ Self::BYTES }>();
        let (words, _) = bytes.as_chunks();
        let sum = words.iter().fold(0, |sum: u16, &word| {
            let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(word));
            sum + u16::from(carry)
        });
        Self {
            checksum: !sum,
            ..self
        }
    }

    /// Zero stands for no checksum.
    pub fn has_sound_checksum(&self) -> bool {
        [0, self.sealed().checksum].contains(&self.checksum)
    }

    /// Why no kernel can have sent this header, if none can. A stream has nothing else to show that
    /// its framing is lost.
    pub fn fault(&self) -> Option<&'static str> {
        let known = Self::ACK_REQUIRED | Self::RETRANSMITTED | Self::MORE_EXTENSIONS;
        if self.is_map() {
            (self.payload_bytes as usize != MAP_BYTES)
                .then_some("its congestion map is not of 8,192 bytes")
        } else if self.payload_bytes as usize > crate::datagram::MAX_DATAGRAM_BYTES {
            Some("it sent a message of over 1 MiB")
        } else if self.flags & !known != 0 {
            Some("its header has flags that are not known")
        } else {
            (self.sequence == 0).then_some("its message has no sequence number")
        }
    }

    /// The number that tells one load of the sender's module from the next, if the header has it.
    pub fn generation(&self) -> Option<u32> {
        let mut rest = &self.extensions[..];
        loop {
            let (&kind, after) = rest.split_first()?;
            let len = *EXTENSION_BYTES.get(usize::from(kind).checked_sub(1)?)?;
            let (body, next) = after.split_at_checked(len)?;
            if kind == GENERATION {
                return Some(u32::from_be_bytes(body.try_into().ok()?))
                    .filter(|&number| number != 0);
            }
            rest = next;
        }
    }
}
