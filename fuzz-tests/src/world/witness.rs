//! An honest application, whose streams must stay whole whatever the others do.

use std::net::SocketAddr;

use rds_proto::datagram::SocketId;
use rds_proto::local::record::Terms;
use rds_sock::shared::{Input, Receiver, Sender, SharedMemory};

use super::{ADDRS, Mapping};

pub const SENDER_PORT: u16 = 100;
/// Scripted clients send here too.
pub const RECEIVER_PORT: u16 = 101;

#[derive(Debug)]
pub struct Socket {
    pub host: usize,
    pub id: SocketId,
    pub memory: Mapping,
}

#[derive(Debug)]
struct Stream {
    to: Socket,
    receiver: Receiver,
    sent: u64,
    received: u64,
}

#[derive(Debug)]
pub struct Witness {
    from: Socket,
    sender: Sender,
    streams: Vec<Stream>,
}

fn payload(number: u64) -> Vec<u8> {
    number.to_be_bytes().repeat(1 + number as usize % 5 * 20)
}

impl Witness {
    pub fn new(from: Socket, receivers: Vec<Socket>) -> Self {
        let stream = |to| Stream {
            to,
            receiver: Receiver::default(),
            sent: 0,
            received: 0,
        };
        Self {
            from,
            sender: Sender::default(),
            streams: receivers.into_iter().map(stream).collect(),
        }
    }

    pub fn sockets(&self) -> impl Iterator<Item = &Socket> {
        (self.streams.iter().map(|stream| &stream.to)).chain([&self.from])
    }

    /// The sockets whose doorbells must be rung.
    pub fn take_doorbells(&mut self) -> impl Iterator<Item = &Socket> {
        let streams = self.streams.iter_mut();
        (streams.filter_map(|stream| stream.receiver.take_doorbell().then_some(&stream.to)))
            .chain(self.sender.take_doorbell().then_some(&self.from))
    }

    pub fn send(&mut self) {
        let (sender, memory) = (&mut self.sender, &self.from.memory);
        for stream in &mut self.streams {
            let (to, payload) = ((ADDRS[stream.to.host], RECEIVER_PORT), payload(stream.sent));
            let permit = sender.reserve(memory, to.into(), payload.len(), Terms::NONE);
            let permit = permit.expect("it sends far less than its buffer");
            memory.write(permit.offset, &payload);
            sender.commit(memory, permit);
            sender.publish(memory);
            stream.sent += 1;
        }
    }

    /// Checks what has come, and returns whether that is all.
    pub fn read(&mut self) -> bool {
        let report = self.sender.take_report(&self.from.memory, None);
        assert!(report.is_none(), "an honest sender is told {report:?}");
        let source = SocketAddr::new(ADDRS[self.from.host], SENDER_PORT);
        for stream in &mut self.streams {
            let (receiver, memory) = (&mut stream.receiver, &stream.to.memory);
            while let Some(&input) = receiver.peek(memory).expect("an honest ring is sound") {
                if let Input::Datagram(datagram) = input
                    && datagram.from == source
                {
                    let mut bytes = vec![0; datagram.len];
                    memory.read(datagram.offset, &mut bytes);
                    assert_eq!(bytes, payload(stream.received), "an honest stream broke");
                    stream.received += 1;
                }
                receiver.consume(memory);
            }
        }
        (self.streams.iter()).all(|stream| stream.received == stream.sent)
    }
}
