//! Control messages.

use libc::{MSG_CTRUNC, SOL_SOCKET};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::{Input, SOL_RDS, Socket};
use crate::Result;

const WORD_BYTES: usize = size_of::<usize>();

/// A `cmsghdr`: the length, then the level and the type.
const HEADER_BYTES: usize = WORD_BYTES + 8;

const RDMA_ARGS: i32 = 1;
const RDMA_MAP: i32 = 3;
const CONG_UPDATE: i32 = 5;
const ATOMIC_FADD: i32 = 6;
const MASKED_ATOMIC_CSWP: i32 = 9;

fn field<const N: usize>(bytes: &[u8], at: usize) -> Result<[u8; N]> {
    let rest = bytes.get(at..).ok_or(Errno::INVAL)?;
    rest.first_chunk().copied().ok_or(Errno::INVAL)
}

/// Every message that RDS knows asks for RDMA, which Linux refuses over TCP. Other levels are skipped.
pub fn refuse_operations(mut control: &[u8]) -> Result<()> {
    while control.len() >= HEADER_BYTES {
        let len = usize::from_ne_bytes(field(control, 0)?);
        let data = control.get(HEADER_BYTES..len).ok_or(Errno::INVAL)?;
        if i32::from_ne_bytes(field(control, WORD_BYTES)?) == SOL_RDS {
            let number = |at| field(data, at).map(u64::from_ne_bytes);
            return Err(match i32::from_ne_bytes(field(control, WORD_BYTES + 4)?) {
                RDMA_ARGS if data.len() >= 56 => match number(32)? {
                    0 => Errno::INVAL,
                    1..=1024 => Errno::OPNOTSUPP,
                    _ => Errno::MSGSIZE,
                },
                RDMA_MAP if data.len() >= 32 => Errno::OPNOTSUPP,
                ATOMIC_FADD..=MASKED_ATOMIC_CSWP if data.len() >= 72 => match number(8)? {
                    local if local == 0 || local % 8 != 0 => Errno::FAULT,
                    _ => Errno::OPNOTSUPP,
                },
                _ => Errno::INVAL,
            });
        }
        control = control
            .get(len.next_multiple_of(WORD_BYTES)..)
            .unwrap_or(&[]);
    }
    Ok(())
}

/// Writes one message as far as it fits. Returns the bytes used, and the flag if it was cut.
fn put(buffer: &mut [u8], level: i32, kind: i32, data: &[u8]) -> (usize, i32) {
    let whole = HEADER_BYTES + data.len();
    if buffer.len() < HEADER_BYTES {
        return (0, MSG_CTRUNC);
    }
    let len = whole.min(buffer.len());
    let parts: [&[u8]; 4] = [
        &len.to_ne_bytes(),
        &level.to_ne_bytes(),
        &kind.to_ne_bytes(),
        data,
    ];
    for (to, from) in buffer.iter_mut().zip(parts.into_iter().flatten()) {
        *to = *from;
    }
    let used = whole.next_multiple_of(WORD_BYTES).min(buffer.len());
    (used, if len < whole { MSG_CTRUNC } else { 0 })
}

impl Socket {
    /// Writes what comes with `input`. Returns the bytes used, and flags for the caller.
    #[inline]
    pub fn write_control(&self, input: Input, buffer: &mut [u8]) -> (usize, i32) {
        match (input, self.settings.load().timestamps) {
            (Input::ClearedPorts(ports), _) => {
                put(buffer, SOL_RDS, CONG_UPDATE, &ports.to_ne_bytes())
            }
            (Input::Datagram { .. }, Some(kind)) => {
                let now = clock_gettime(ClockId::Realtime);
                let time = [now.tv_sec, now.tv_nsec / 1000].map(i64::to_ne_bytes);
                put(buffer, SOL_SOCKET, kind, time.as_flattened())
            }
            _ => (0, 0),
        }
    }
}
