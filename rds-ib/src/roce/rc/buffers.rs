//! The buffers in which messages are put together. All channels share them, as with a shared receive queue.

use crate::RDMA_MESSAGE_BYTES;
use crate::limits::{ROCE_RECEIVE_BUFFERS, ROCE_SPARE_BUFFERS};

#[derive(Debug, Default)]
pub struct ReceiveBuffers {
    spare: Vec<Vec<u8>>,
    in_use: usize,
}

impl ReceiveBuffers {
    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// A message of one packet always gets one, as it gives it back before the next packet is read.
    pub fn take(&mut self, is_brief: bool) -> Option<Vec<u8>> {
        (is_brief || self.in_use < ROCE_RECEIVE_BUFFERS).then(|| {
            self.in_use += 1;
            (self.spare.pop()).unwrap_or_else(|| Vec::with_capacity(RDMA_MESSAGE_BYTES))
        })
    }

    pub fn give_back(&mut self, buffer: Option<Vec<u8>>) {
        if let Some(mut buffer) = buffer {
            self.in_use -= 1;
            if self.spare.len() < ROCE_SPARE_BUFFERS {
                buffer.clear();
                self.spare.push(buffer);
            }
        }
    }
}
