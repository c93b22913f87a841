//! The adapter that gives each peer to the carrier that its rule names.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rds_proto::cluster::PathEntry;

use crate::tcp::{INQUIRER_PORT, is_tcp};
use crate::time::earlier;
use crate::{
    ChannelId, ChannelStats, Endpoint, Event, Hca, Inquirer, LookupData, LookupId, OpenError,
    PathInfo, PeerRules, PrivateData, SendStatus, ServiceId, SoftHca, TcpHca, Time, Transport,
    UdpLink,
};

/// A port that could not be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot bind {protocol} {address}: {cause}")]
pub struct BindError {
    /// "UDP" or "TCP".
    pub protocol: &'static str,
    pub address: SocketAddr,
    pub cause: io::Error,
}

/// An [`Hca`] over every carrier that the rules use, and no other.
///
/// It keeps no table: a peer's carrier follows from the rules, and a channel's from its id.
#[derive(Debug)]
pub struct RoutingHca {
    rules: PeerRules,
    udp: Option<SoftHca<UdpLink>>,
    tcp: Option<Box<TcpHca>>,
}

/// Makes a call on one of the carriers, without dynamic dispatch. `None` if it is not there.
macro_rules! on_carrier {
    ($router:ident.$borrow:ident(), $is_tcp:expr, |$hca:ident| $call:expr) => {
        if $is_tcp {
            $router.tcp.$borrow().map(|$hca| $call)
        } else {
            $router.udp.$borrow().map(|$hca| $call)
        }
    };
}

impl RoutingHca {
    /// Opens the ports that `rules` call for. `locals` and `seed` are as in [`SoftHca::with_ports`],
    /// and TCP uses only the first address.
    pub fn bind(locals: &[SocketAddr], rules: PeerRules, seed: u64) -> Result<Self, BindError> {
        let failed = |protocol| {
            move |(address, cause)| BindError {
                protocol,
                address,
                cause,
            }
        };
        let (mut udp, mut tcp) = (None, None);
        if rules.uses(Transport::Udp) {
            let link = UdpLink::bind_ports(locals).map_err(failed("UDP"))?;
            udp.insert(SoftHca::with_ports(link, locals, seed))
                .set_rules(rules.clone());
        }
        if rules.uses(Transport::Tcp) || rules.uses(Transport::LinuxTcp) {
            let carrier = TcpHca::bind(locals[0], rules.clone()).map_err(failed("TCP"))?;
            tcp = Some(Box::new(carrier));
        }
        Ok(Self { rules, udp, tcp })
    }

    /// The UDP carrier, whose descriptors the event loop must watch.
    pub fn udp(&mut self) -> Option<&mut SoftHca<UdpLink>> {
        self.udp.as_mut()
    }

    /// The TCP carrier, whose descriptor the event loop must watch.
    pub fn tcp(&self) -> Option<&TcpHca> {
        self.tcp.as_deref()
    }

    fn is_over_tcp(&self, peer: IpAddr) -> bool {
        self.rules.transport(peer) != Transport::Udp
    }
}

/// Only an address of the other IP version can be without a carrier.
fn no_carrier<T>(remote: IpAddr) -> Result<T, OpenError> {
    let cause = io::Error::new(io::ErrorKind::Unsupported, "no transport reaches it");
    Err(OpenError::NoRoute { remote, cause })
}

impl Hca for RoutingHca {
    fn resolve_path(&mut self, now: Time, remote: IpAddr) -> Result<PathInfo, OpenError> {
        on_carrier!(self.as_mut(), self.is_over_tcp(remote), |hca| hca
            .resolve_path(now, remote))
        .unwrap_or_else(|| no_carrier(remote))
    }

    fn learn_ports(&mut self, ports: &[IpAddr]) {
        if let Some(&node) = ports.first() {
            on_carrier!(self.as_mut(), self.is_over_tcp(node), |hca| hca
                .learn_ports(ports));
        }
    }

    fn known_ports(&self, node: IpAddr) -> &[IpAddr] {
        on_carrier!(self.as_ref(), self.is_over_tcp(node), |hca| hca
            .known_ports(node))
        .unwrap_or_default()
    }

    fn paths(&mut self, node: IpAddr, channel: Option<ChannelId>) -> Vec<PathEntry> {
        on_carrier!(self.as_mut(), self.is_over_tcp(node), |hca| hca
            .paths(node, channel))
        .unwrap_or_default()
    }

    fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        on_carrier!(self.as_mut(), self.is_over_tcp(remote), |hca| hca
            .look_up(now, remote, service, data))
        .unwrap_or_else(|| no_carrier(remote))
    }

    fn answer_lookup(&mut self, now: Time, to: Inquirer, qpn: Option<u32>, data: &LookupData) {
        on_carrier!(self.as_mut(), to.port == INQUIRER_PORT, |hca| hca
            .answer_lookup(now, to, qpn, data));
    }

    fn listen(&mut self, service: ServiceId) {
        if let Some(udp) = (self.udp.as_mut()).filter(|_| service != ServiceId::LINUX_TCP) {
            udp.listen(service);
        }
        if let Some(tcp) = &mut self.tcp {
            tcp.listen(service);
        }
    }

    fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError> {
        let is_over_tcp = self.is_over_tcp(path.remote) || endpoint.service == ServiceId::LINUX_TCP;
        on_carrier!(self.as_mut(), is_over_tcp, |hca| hca
            .connect(now, endpoint, path))
        .unwrap_or_else(|| no_carrier(path.remote))
    }

    fn accept(&mut self, now: Time, channel: ChannelId) {
        on_carrier!(self.as_mut(), is_tcp(channel), |hca| hca
            .accept(now, channel));
    }

    fn defer(&mut self, now: Time, channel: ChannelId, wait: Duration) {
        on_carrier!(self.as_mut(), is_tcp(channel), |hca| hca
            .defer(now, channel, wait));
    }

    fn reject(&mut self, now: Time, channel: ChannelId, private_data: &PrivateData) {
        on_carrier!(self.as_mut(), is_tcp(channel), |hca| hca.reject(
            now,
            channel,
            private_data
        ));
    }

    fn disconnect(&mut self, now: Time, channel: ChannelId) {
        on_carrier!(self.as_mut(), is_tcp(channel), |hca| hca
            .disconnect(now, channel));
    }

    #[inline]
    fn send(
        &mut self,
        now: Time,
        channel: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        on_carrier!(self.as_mut(), is_tcp(channel), |hca| hca
            .send(now, channel, fill))
        .unwrap_or(SendStatus::Blocked)
    }

    fn hold(&mut self, channel: ChannelId, held: bool) {
        on_carrier!(self.as_mut(), is_tcp(channel), |hca| hca
            .hold(channel, held));
    }

    #[inline]
    fn poll(&mut self, now: Time) {
        if let Some(udp) = &mut self.udp {
            udp.poll(now);
        }
        if let Some(tcp) = &mut self.tcp {
            tcp.poll(now);
        }
    }

    #[inline]
    fn next_event(&mut self, now: Time) -> Option<Event<'_>> {
        let event = self.udp.as_mut().and_then(|udp| udp.next_event(now));
        event.or_else(|| self.tcp.as_mut()?.next_event(now))
    }

    #[inline]
    fn flush(&mut self, now: Time) {
        if let Some(udp) = &mut self.udp {
            udp.flush(now);
        }
        if let Some(tcp) = &mut self.tcp {
            tcp.flush(now);
        }
    }

    #[inline]
    fn next_deadline(&self) -> Option<Time> {
        let udp = self.udp.as_ref().and_then(|udp| udp.next_deadline());
        earlier(udp, self.tcp.as_ref().and_then(|tcp| tcp.next_deadline()))
    }

    fn channel_stats(&self, channel: ChannelId) -> Option<ChannelStats> {
        on_carrier!(self.as_ref(), is_tcp(channel), |hca| hca
            .channel_stats(channel))
        .flatten()
    }

    fn counters(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        if let Some(udp) = &self.udp {
            udp.counters(visit);
        }
        if let Some(tcp) = &self.tcp {
            tcp.counters(visit);
        }
    }
}
