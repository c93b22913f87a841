//! One rds socket that sends to two hosts in turn. The other contenders have no such socket.

use std::io::ErrorKind;
use std::net::SocketAddr;

use anyhow::Result;
use rds_sock::RdsSocket;
use rustix::event::{PollFd, PollFlags, poll};

use super::Control;
use super::protocol::Outcome;
use crate::contender::{Setup, rds};
use crate::payload::Generator;

pub fn open(setup: &Setup) -> Result<RdsSocket> {
    let socket = rds::bind(setup, 0)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// Skips a destination that has no room, and sleeps when neither has. The outcome is the first's.
pub fn send(
    socket: &RdsSocket,
    destinations: [SocketAddr; 2],
    size: usize,
    control: &Control,
) -> Result<Outcome> {
    let mut flows = destinations.map(|destination| (destination, Generator::new(size, 0), 0));
    while control.wants_more_than(flows[0].2) {
        let mut all_full = true;
        for (destination, generator, sent) in &mut flows {
            match socket.send_to(generator.current(), *destination) {
                Ok(_) => {
                    generator.advance();
                    *sent += 1;
                    all_full = false;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
        }
        if all_full {
            // The descriptor turns readable for any news, room included.
            poll(&mut [PollFd::new(socket, PollFlags::IN)], None)?;
        }
    }
    Ok(Outcome {
        datagrams: flows[0].2,
        times: None,
    })
}
