//! Buffers in which sessions gather a run that spans messages. They are shared, so that an idle
//! session holds none.

use rds_proto::session::MAX_RUN_BYTES;

const MAX_SPARE: usize = 64;

#[derive(Debug, Default)]
pub struct RunBuffers(Vec<Vec<u8>>);

impl RunBuffers {
    /// An empty buffer with room for any run.
    pub fn take(&mut self) -> Vec<u8> {
        self.0
            .pop()
            .unwrap_or_else(|| Vec::with_capacity(MAX_RUN_BYTES))
    }

    pub fn give_back(&mut self, mut buffer: Vec<u8>) {
        if self.0.len() < MAX_SPARE {
            buffer.clear();
            self.0.push(buffer);
        }
    }
}
