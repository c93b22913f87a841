//! The measured loops, which are the same code for every contender.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Result;
use rds_sock::RdsSocket;

use super::Control;
use super::protocol::{Outcome, Percentiles};
use crate::contender::Socket;
use crate::payload::{Checker, Generator};
use crate::stats::percentile;

pub fn send(
    socket: &mut impl Socket,
    size: usize,
    flow: u16,
    control: &Control,
) -> Result<Outcome> {
    let mut generator = Generator::new(size, flow);
    let outcome = repeat(control, || {
        socket.send(generator.current())?;
        generator.advance();
        Ok(())
    })?;
    socket.flush()?;
    Ok(outcome)
}

/// The outcome is what each of `servers` was sent. Only rds has a socket that can do this.
pub fn scatter(
    socket: &RdsSocket,
    servers: &[SocketAddr],
    size: usize,
    flow: u16,
    control: &Control,
) -> Result<Outcome> {
    let mut generator = Generator::new(size, flow);
    repeat(control, || {
        for &server in servers {
            socket.send_to(generator.current(), server)?;
        }
        generator.advance();
        Ok(())
    })
}

pub fn receive(
    socket: &mut impl Socket,
    size: usize,
    flows: u16,
    control: &Control,
) -> Result<Outcome> {
    let mut checker = Checker::new(size, flows);
    consume(socket, control, |datagram| checker.check(datagram))
}

/// The outcome is how often each of `hosts` answered.
pub fn probe(socket: &RdsSocket, hosts: &[IpAddr], control: &Control) -> Result<Outcome> {
    repeat(control, || {
        for &host in hosts {
            socket.send_to(&[], SocketAddr::new(host, 0))?;
        }
        for _ in hosts {
            socket.recv_from(&mut [])?;
        }
        Ok(())
    })
}

/// Sends a datagram, and times the wait for its answer.
pub fn ping(socket: &mut impl Socket, size: usize, control: &Control) -> Result<Outcome> {
    let (mut generator, mut checker) = (Generator::new(size, 0), Checker::new(size, 1));
    let mut times_ns = Vec::with_capacity(1 << 20);
    let mut outcome = repeat(control, || {
        let recording = control.recording.load(Relaxed);
        let start = Instant::now();
        socket.send(generator.current())?;
        let answer = socket.recv()?;
        if recording {
            times_ns.push(start.elapsed().as_nanos().try_into()?);
        }
        generator.advance();
        checker.check(answer)
    })?;
    outcome.times = summarize(&mut times_ns);
    Ok(outcome)
}

/// Answers each datagram with an equal one.
pub fn echo(socket: &mut impl Socket, size: usize, control: &Control) -> Result<Outcome> {
    let (mut generator, mut checker) = (Generator::new(size, 0), Checker::new(size, 1));
    repeat(control, || {
        checker.check(socket.recv()?)?;
        socket.send(generator.current())?;
        generator.advance();
        Ok(())
    })
}

#[inline]
pub fn repeat(control: &Control, mut step: impl FnMut() -> Result<()>) -> Result<Outcome> {
    count(control, || step().map(|()| 1))
}

#[inline]
pub fn consume(
    socket: &mut impl Socket,
    control: &Control,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Outcome> {
    count(control, || socket.deliver(&mut each))
}

#[inline]
fn count(control: &Control, mut step: impl FnMut() -> Result<u64>) -> Result<Outcome> {
    let mut datagrams = 0;
    while control.wants_more_than(datagrams) {
        datagrams += step()?;
        control.done.store(datagrams, Relaxed);
    }
    Ok(Outcome {
        datagrams,
        times: None,
    })
}

pub fn summarize(times_ns: &mut [u64]) -> Option<Percentiles> {
    times_ns.sort_unstable();
    Some(Percentiles {
        p50_ns: percentile(times_ns, 500)?,
        p99_ns: percentile(times_ns, 990)?,
        p999_ns: percentile(times_ns, 999)?,
    })
}

#[cfg(test)]
pub mod tests {
    use std::collections::VecDeque;

    use anyhow::Context;

    use super::*;
    use crate::contender::Setup;

    /// A socket that receives what it sent, and whose queue a test can damage.
    #[derive(Default)]
    pub struct Loop {
        queue: VecDeque<Vec<u8>>,
        lent: Vec<u8>,
    }

    impl Socket for Loop {
        fn listen(_: &Setup) -> Result<Self> {
            Ok(Self::default())
        }

        fn connect(setup: &Setup) -> Result<Self> {
            Self::listen(setup)
        }

        fn send(&mut self, datagram: &[u8]) -> Result<()> {
            self.queue.push_back(datagram.to_vec());
            Ok(())
        }

        fn recv(&mut self) -> Result<&[u8]> {
            self.lent = self.queue.pop_front().context("the queue is empty")?;
            Ok(&self.lent)
        }
    }

    /// Streams ten datagrams past `fault`, and returns how many were counted and the verdict.
    fn stream(fault: impl FnOnce(&mut VecDeque<Vec<u8>>)) -> (u64, Result<(), String>) {
        let mut socket = Loop::default();
        send(&mut socket, 64, 0, &Control::new(Some(10))).unwrap();
        fault(&mut socket.queue);
        let control = Control::new(Some(10));
        let verdict = receive(&mut socket, 64, 1, &control);
        let counted = control.progress().datagrams;
        (counted, verdict.map(drop).map_err(|e| e.to_string()))
    }

    #[test]
    fn a_sound_stream_is_counted_in_full() {
        assert_eq!(stream(|_| ()), (10, Ok(())));
    }

    #[test]
    fn a_corrupted_missing_or_repeated_datagram_ends_the_receiver() {
        for (fault, (counted, verdict)) in [
            ("corrupted", stream(|queue| queue[4][63] ^= 1)),
            ("missing", stream(|queue| drop(queue.remove(4)))),
            ("repeated", stream(|q| q.insert(4, q[3].clone()))),
        ] {
            assert_eq!(counted, 4, "{fault}");
            assert!(verdict.unwrap_err().contains(fault));
        }
    }

    #[test]
    fn round_trips_of_the_warm_up_are_left_out() {
        let control = Control::new(Some(5));
        let run = || ping(&mut Loop::default(), 64, &control).unwrap();
        assert!(run().times.is_none());
        control.recording.store(true, Relaxed);
        assert!(run().times.is_some());
    }
}
