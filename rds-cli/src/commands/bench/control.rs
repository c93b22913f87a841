//! The datagrams that open and close a run. They share the payloads' socket, so they keep their
//! place in the stream: when `Finish` arrives, everything before it has been counted.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text;

/// No payload starts so: a sequence number never grows this large.
const MAGIC: &[u8; 8] = b"rdsbench";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    /// From the client, answered by `Ready`. With `echo`, each payload is sent back.
    Start {
        size: usize,
        echo: bool,
    },
    Ready,
    /// From the client, answered by `Counted`.
    Finish,
    Counted(Count),
}

/// What the server saw between `Start` and `Finish`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub received: u64,
    /// Of those received, how many were not the payload due in that place.
    pub wrong: u64,
    pub elapsed: Duration,
}

impl Control {
    pub fn encode(self) -> Vec<u8> {
        [MAGIC, text::json(&self).as_bytes()].concat()
    }

    pub fn decode(datagram: &[u8]) -> Option<Self> {
        serde_json::from_slice(datagram.strip_prefix(MAGIC)?).ok()
    }
}
