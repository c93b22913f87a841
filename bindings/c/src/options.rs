//! A socket's options, each a number.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::arguments::{required, timeout};
use crate::failure::{Failure, status};
use crate::socket::Socket;

/// Not 0: sends and receives fail with EAGAIN where they would wait.
pub const RDS_OPT_NONBLOCKING: c_int = 1;
/// How long a receive waits before ETIMEDOUT. Negative, the default, is for ever.
pub const RDS_OPT_RECV_TIMEOUT_MS: c_int = 2;
/// How long a send or a call about a name waits before ETIMEDOUT. Negative, the default, is for ever.
pub const RDS_OPT_SEND_TIMEOUT_MS: c_int = 3;
/// How long each later datagram has to be delivered. Negative, the default, is for ever.
pub const RDS_OPT_TIME_TO_LIVE_MS: c_int = 4;
/// How long undelivered datagrams outlive the socket: 60 s by default, and at most a day.
pub const RDS_OPT_LINGER_MS: c_int = 5;
/// Bytes on their way to each destination: 4 MiB by default, from 4 KiB to 64 MiB.
pub const RDS_OPT_SEND_BUFFER: c_int = 6;
/// Unread bytes that hold senders back: 4 MiB by default, from 4 KiB to 64 MiB.
pub const RDS_OPT_RECV_BUFFER: c_int = 7;

fn unknown(option: c_int) -> Failure {
    Failure::Argument(libc::ENOPROTOOPT, format!("there is no option {option}"))
}

/// Sets one of RDS_OPT_*. An unknown one fails with ENOPROTOOPT.
#[unsafe(no_mangle)]
pub extern "C" fn rds_set_option(socket: Option<&Socket>, option: c_int, value: i64) -> c_int {
    status(|| {
        let Socket { core, nonblocking } = required(socket, "socket")?;
        let out_of_range = || Failure::invalid(format!("{value} is out of the option's range"));
        let bytes = || usize::try_from(value).map_err(|_| out_of_range());
        match option {
            RDS_OPT_NONBLOCKING => {
                core.set_nonblocking(value != 0)?;
                nonblocking.store(value != 0, Relaxed);
            }
            RDS_OPT_RECV_TIMEOUT_MS => core.set_read_timeout(timeout(value))?,
            RDS_OPT_SEND_TIMEOUT_MS => core.set_write_timeout(timeout(value))?,
            RDS_OPT_TIME_TO_LIVE_MS => core.set_time_to_live(timeout(value))?,
            RDS_OPT_LINGER_MS => core.set_linger(timeout(value).ok_or_else(out_of_range)?)?,
            RDS_OPT_SEND_BUFFER => core.set_send_buffer_size(bytes()?)?,
            RDS_OPT_RECV_BUFFER => core.set_recv_buffer_size(bytes()?)?,
            _ => return Err(unknown(option)),
        }
        Ok(())
    })
}

/// Gives the value of one of RDS_OPT_*. For ever is -1.
#[unsafe(no_mangle)]
pub extern "C" fn rds_get_option(
    socket: Option<&Socket>,
    option: c_int,
    value: Option<&mut MaybeUninit<i64>>,
) -> c_int {
    status(|| {
        let Socket { core, nonblocking } = required(socket, "socket")?;
        let millis = |time: Option<Duration>| time.map_or(-1, |time| time.as_millis() as i64);
        required(value, "value")?.write(match option {
            RDS_OPT_NONBLOCKING => nonblocking.load(Relaxed).into(),
            RDS_OPT_RECV_TIMEOUT_MS => millis(core.read_timeout()),
            RDS_OPT_SEND_TIMEOUT_MS => millis(core.write_timeout()),
            RDS_OPT_TIME_TO_LIVE_MS => millis(core.time_to_live()),
            RDS_OPT_LINGER_MS => millis(Some(core.linger())),
            RDS_OPT_SEND_BUFFER => core.send_buffer_size()? as i64,
            RDS_OPT_RECV_BUFFER => core.recv_buffer_size()? as i64,
            _ => return Err(unknown(option)),
        });
        Ok(())
    })
}
