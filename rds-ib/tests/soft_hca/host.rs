//! A consumer that sends numbered messages, and checks every one that it receives.

use std::collections::BTreeMap;
use std::net::IpAddr;

use rds_ib::{
    ChannelId, CloseReason, Endpoint, Event, Hca, Link, LookupData, LookupId, PrivateData,
    SendStatus, ServiceId, SoftHca, Time, rds_open_rc_channel,
};

pub const SERVICE: ServiceId = ServiceId(0x0200_0000_0000_0007);
pub const HELLO: PrivateData = [0x5a; 56];
/// As a message size: whatever the buffer holds.
pub const FULL: usize = usize::MAX;

pub type Answer = (Option<u32>, LookupData);

#[derive(Debug, Default)]
pub struct Stream {
    pub established: bool,
    pub closed: Option<CloseReason>,
    pub received: u64,
    pub received_bytes: u64,
    pub written: u64,
    /// Answers each message with one of the same size.
    pub echo: bool,
    queued: u64,
    message_bytes: usize,
    blocked: bool,
}

pub struct Host<L: Link> {
    pub hca: SoftHca<L>,
    pub streams: BTreeMap<ChannelId, Stream>,
    pub requests: Vec<(ChannelId, IpAddr, PrivateData)>,
    pub accepts: bool,
    /// The queue pair that lookups are told of, with their own data reversed.
    pub served_qpn: Option<u32>,
    pub answers: Vec<(LookupId, Option<Answer>)>,
}

impl<L: Link> Host<L> {
    pub fn new(mut hca: SoftHca<L>) -> Self {
        hca.listen(SERVICE);
        Self {
            hca,
            streams: BTreeMap::new(),
            requests: Vec::new(),
            accepts: true,
            served_qpn: None,
            answers: Vec::new(),
        }
    }

    pub fn open(&mut self, now: Time, remote: IpAddr, service: ServiceId) -> ChannelId {
        let path = self.hca.resolve_path(now, remote).unwrap();
        let endpoint = Endpoint {
            service,
            private_data: HELLO,
        };
        let channel = rds_open_rc_channel(&mut self.hca, now, &endpoint, &path).unwrap();
        self.streams.insert(channel, Stream::default());
        channel
    }

    pub fn stream(&mut self, channel: ChannelId) -> &mut Stream {
        self.streams.get_mut(&channel).unwrap()
    }

    pub fn queue(&mut self, channel: ChannelId, count: u64, message_bytes: usize) {
        let stream = self.stream(channel);
        stream.queued += count;
        stream.message_bytes = message_bytes;
    }

    pub fn counter(&self, wanted: &str) -> u64 {
        let mut found = None;
        let mut look = |name: &str, value| found = found.or((name == wanted).then_some(value));
        self.hca.counters(&mut look);
        self.hca.gauges(&mut look);
        found.expect("no such counter")
    }

    pub fn turn(&mut self, now: Time) {
        self.hca.poll(now);
        while let Some(event) = self.hca.next_event(now) {
            match event {
                Event::Request {
                    channel,
                    remote,
                    private_data,
                    ..
                } => {
                    self.streams.insert(channel, Stream::default());
                    self.requests.push((channel, remote, private_data));
                    if self.accepts {
                        self.hca.accept(now, channel);
                    }
                }
                Event::Established(channel) => {
                    let stream = self.stream(channel);
                    assert!(!stream.established && stream.closed.is_none());
                    stream.established = true;
                }
                Event::Message(channel, message) => {
                    self.streams.get_mut(&channel).unwrap().receive(message)
                }
                Event::Lookup { from, mut data, .. } => {
                    data.reverse();
                    self.hca.answer_lookup(now, from, self.served_qpn, &data);
                }
                Event::LookedUp(id, answer) => self.answers.push((id, answer)),
                Event::Writable(channel) => self.stream(channel).blocked = false,
                Event::Acknowledged(..) | Event::Replied(..) => unreachable!("no peer is a kernel"),
                Event::Closed(channel, reason) => {
                    assert_eq!(self.stream(channel).closed.replace(reason), None);
                }
            }
        }
        // A blocked stream waits for `Writable`, so a lost wake-up stalls the test.
        for (&channel, stream) in &mut self.streams {
            if stream.established && !stream.blocked && stream.queued > 0 {
                let status = self
                    .hca
                    .send(now, channel, &mut |buffer| stream.fill(buffer));
                stream.blocked = status == SendStatus::Blocked;
            }
        }
        self.hca.flush(now);
    }
}

impl Stream {
    fn fill(&mut self, buffer: &mut [u8]) -> usize {
        if self.queued == 0 {
            return 0;
        }
        let length = self.message_bytes.min(buffer.len());
        buffer[..length].fill(self.written as u8);
        let numbered = length.min(8);
        buffer[..numbered].copy_from_slice(&self.written.to_le_bytes()[..numbered]);
        self.queued -= 1;
        self.written += 1;
        length
    }

    fn receive(&mut self, message: &[u8]) {
        assert!(self.established && self.closed.is_none());
        let (number, body) = message.split_at(message.len().min(8));
        assert_eq!(
            number,
            &self.received.to_le_bytes()[..number.len()],
            "out of order"
        );
        assert_eq!(
            body.iter()
                .fold(0, |wrong, byte| wrong | (byte ^ self.received as u8)),
            0,
            "damaged"
        );
        self.received += 1;
        self.received_bytes += message.len() as u64;
        if self.echo {
            self.queued += 1;
            self.message_bytes = message.len();
        }
    }
}
