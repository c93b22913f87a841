//! The soft HCA, with a way to break a channel under the node.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_ib::{
    ChannelId, ChannelStats, CloseReason, Endpoint, Entropy, Event, Hca, Inquirer, Keyring,
    LookupData, LookupId, MemoryLink, OpenError, PathInfo, PrivateData, SendStatus, ServiceId,
    SoftHca, Time,
};
use rds_proto::cluster::PathEntry;

#[derive(Debug)]
pub struct Adapter {
    hca: SoftHca<MemoryLink>,
    established: Vec<ChannelId>,
    /// Broken, and the node has yet to hear of it.
    broken: Vec<ChannelId>,
}

impl Adapter {
    pub fn new(addrs: &[SocketAddr], mtu: u32, keys: Option<Keyring>, seed: u64) -> Self {
        let hca = SoftHca::with_ports(MemoryLink::with_ports(addrs, mtu), addrs, seed);
        Self {
            hca: hca.with_secrets(keys, Entropy::predictable(!seed)),
            established: Vec::new(),
            broken: Vec::new(),
        }
    }

    pub fn link(&mut self) -> &mut MemoryLink {
        self.hca.link_mut()
    }

    pub fn set_keys(&mut self, keys: Keyring) {
        self.hca.set_keys(keys);
    }

    /// The host tells of a link's state, and its routes go with it.
    pub fn set_port_up(&mut self, now: Time, port: usize, up: bool) {
        self.link().set_port_routes(port, up);
        self.hca.set_port_up(now, port, up);
    }

    /// Breaks one of the established channels, and returns whether there was any.
    pub fn break_channel(&mut self, now: Time, random: &mut fastrand::Rng) -> bool {
        let Some(&channel) = random.choice(&self.established) else {
            return false;
        };
        self.disconnect(now, channel);
        self.broken.push(channel);
        true
    }
}

impl Hca for Adapter {
    fn next_event(&mut self, now: Time) -> Option<Event<'_>> {
        if let Some(channel) = self.broken.pop() {
            return Some(Event::Closed(channel, CloseReason::RetriesExceeded));
        }
        let event = self.hca.next_event(now)?;
        match event {
            Event::Established(channel) => self.established.push(channel),
            Event::Closed(channel, _) => self.established.retain(|&open| open != channel),
            _ => {}
        }
        Some(event)
    }

    fn disconnect(&mut self, now: Time, channel: ChannelId) {
        self.established.retain(|&open| open != channel);
        self.hca.disconnect(now, channel);
    }

    fn next_deadline(&self) -> Option<Time> {
        if self.broken.is_empty() {
            self.hca.next_deadline()
        } else {
            Some(Time::ZERO)
        }
    }

    fn resolve_path(&mut self, now: Time, remote: IpAddr) -> Result<PathInfo, OpenError> {
        self.hca.resolve_path(now, remote)
    }

    fn learn_ports(&mut self, ports: &[IpAddr]) {
        self.hca.learn_ports(ports);
    }

    fn known_ports(&self, node: IpAddr) -> &[IpAddr] {
        self.hca.known_ports(node)
    }

    fn paths(&mut self, node: IpAddr, channel: Option<ChannelId>) -> Vec<PathEntry> {
        self.hca.paths(node, channel)
    }

    fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        self.hca.look_up(now, remote, service, data)
    }

    fn answer_lookup(&mut self, now: Time, to: Inquirer, qpn: Option<u32>, data: &LookupData) {
        self.hca.answer_lookup(now, to, qpn, data);
    }

    fn listen(&mut self, service: ServiceId) {
        self.hca.listen(service);
    }

    fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError> {
        self.hca.connect(now, endpoint, path)
    }

    fn accept(&mut self, now: Time, channel: ChannelId) {
        self.hca.accept(now, channel);
    }

    fn defer(&mut self, now: Time, channel: ChannelId, wait: Duration) {
        self.hca.defer(now, channel, wait);
    }

    fn reject(&mut self, now: Time, channel: ChannelId, private_data: &PrivateData) {
        self.hca.reject(now, channel, private_data);
    }

    fn send(
        &mut self,
        now: Time,
        channel: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        self.hca.send(now, channel, fill)
    }

    fn poll(&mut self, now: Time) {
        self.hca.poll(now);
    }

    fn flush(&mut self, now: Time) {
        self.hca.flush(now);
    }

    fn channel_stats(&self, channel: ChannelId) -> Option<ChannelStats> {
        self.hca.channel_stats(channel)
    }

    fn counters(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        self.hca.counters(visit);
    }

    fn gauges(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        self.hca.gauges(visit);
    }
}
