//! The adapter that gives each peer to the carrier that its rule names.

use std::fmt::Debug;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use rds_proto::cluster::PathEntry;
use rds_proto::roce;

use crate::prefix::Screened;
use crate::subnet;
use crate::tap::{Observer, Tapped};
use crate::time::earlier;
use crate::{
    AllowList, Carrier, ChannelId, ChannelStats, Endpoint, Entropy, Event, Hca, Inquirer, KeyFault,
    Keyring, LookupData, LookupId, MtuProbes, OpenError, PathInfo, PeerRules, PrivateData, RoceHca,
    SendStatus, ServiceId, SoftHca, TcpHca, Time, UdpLink, VerbsError, VerbsHca,
};

/// Why a carrier could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("cannot bind {protocol} {address}: {cause}")]
    Port {
        /// "UDP" or "TCP".
        protocol: &'static str,
        address: SocketAddr,
        cause: io::Error,
    },
    #[error(transparent)]
    Verbs(#[from] VerbsError),
}

/// A carrier that asks for a turn through one descriptor.
trait Adapter: Hca + Screened + Tapped + AsRawFd + Debug + Send {}

impl<T: Hca + Screened + Tapped + AsRawFd + Debug + Send> Adapter for T {}

/// An [`Hca`] over every carrier that the rules use, and no other.
///
/// It keeps no table: a peer's carrier follows from the rules, and a channel's from its id. So an
/// address is either always under the cluster key or never.
#[derive(Debug)]
pub struct RoutingHca {
    rules: PeerRules,
    keys: Option<Keyring>,
    allowed: AllowList,
    /// Apart, so that the default's turn needs no dynamic dispatch.
    udp: Option<SoftHca<UdpLink>>,
    others: Vec<(Carrier, Box<dyn Adapter>)>,
}

impl RoutingHca {
    /// Opens the carriers that `rules` call for. `locals` and `seed` are as in
    /// [`SoftHca::with_ports`], and only UDP uses more than the first address.
    pub fn bind(
        locals: &[SocketAddr],
        rules: PeerRules,
        keys: Option<Keyring>,
        seed: u64,
    ) -> Result<Self, BindError> {
        let failed = |protocol| {
            move |(address, cause)| BindError::Port {
                protocol,
                address,
                cause,
            }
        };
        let mut udp = None;
        let mut others: Vec<(Carrier, Box<dyn Adapter>)> = Vec::new();
        if rules.needs(Carrier::Udp) {
            let link = UdpLink::bind_ports(locals).map_err(failed("UDP"))?;
            let soft = SoftHca::with_ports(link, locals, seed)
                .with_secrets(keys.clone(), Entropy::system());
            udp.insert(soft).set_rules(rules.clone());
        }
        if rules.needs(Carrier::Tcp) {
            let mut tcp = TcpHca::bind(locals[0], rules.clone()).map_err(failed("TCP"))?;
            if let Some(keys) = &keys {
                tcp.set_keys(keys.clone());
            }
            others.push((Carrier::Tcp, Box::new(tcp)));
        }
        if rules.needs(Carrier::Roce) {
            let address = SocketAddr::new(locals[0].ip(), roce::UDP_PORT);
            let roce = RoceHca::bind(address.ip(), rules.clone(), seed)
                .map_err(|cause| failed("UDP")((address, cause)))?;
            others.push((Carrier::Roce, Box::new(roce)));
        }
        if rules.needs(Carrier::Verbs) {
            let verbs = VerbsHca::open(locals[0].ip(), rules.clone())?;
            others.push((Carrier::Verbs, Box::new(verbs)));
        }
        Ok(Self {
            rules,
            keys,
            allowed: AllowList::default(),
            udp,
            others,
        })
    }

    /// Replaces the keys of an adapter that was given some. See [`SoftHca::set_keys`].
    pub fn set_keys(&mut self, keys: &Keyring) {
        let Some(held) = &mut self.keys else {
            return;
        };
        held.clone_from(keys);
        if let Some(udp) = &mut self.udp {
            udp.set_keys(keys.clone());
        }
        for (_, hca) in &mut self.others {
            hca.replace_keys(keys);
        }
    }

    pub fn keys(&self) -> Option<&Keyring> {
        self.keys.as_ref()
    }

    /// From now on, hosts outside `allowed` are neither heard nor called. The consumer should end
    /// the channels that it has with them.
    pub fn set_allow_list(&mut self, allowed: &AllowList) {
        if let Some(udp) = &mut self.udp {
            udp.set_allow_list(allowed.clone());
        }
        for (_, hca) in &mut self.others {
            hca.set_allow_list(allowed.clone());
        }
        self.allowed = allowed.clone();
    }

    /// Shows every carrier's traffic to `observer` from now on, or to nobody.
    #[doc(hidden)]
    pub fn set_observer(&mut self, observer: Option<Arc<dyn Observer>>) {
        if let Some(udp) = &mut self.udp {
            udp.set_observer(observer.clone());
        }
        for (_, hca) in &mut self.others {
            hca.set_observer(observer.clone());
        }
    }

    /// The UDP carrier, whose descriptors the event loop must watch.
    pub fn udp(&mut self) -> Option<&mut SoftHca<UdpLink>> {
        self.udp.as_mut()
    }

    /// The sizes of the UDP carrier's socket buffers: for receiving, and for sending.
    pub fn udp_buffer_bytes(&self) -> Option<[usize; 2]> {
        self.udp.as_ref()?.link().buffer_bytes().ok()
    }

    /// The other carriers' descriptors. A turn is due when one is reported readable.
    pub fn other_descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.others.iter().map(|(_, hca)| hca.as_raw_fd())
    }

    fn get(&self, carrier: Carrier) -> Option<&dyn Hca> {
        if carrier == Carrier::Udp {
            return Some(self.udp.as_ref()?);
        }
        let (_, hca) = self.others.iter().find(|(kind, _)| *kind == carrier)?;
        Some(hca.as_ref())
    }

    #[inline]
    fn get_mut(&mut self, carrier: Carrier) -> Option<&mut dyn Hca> {
        if carrier == Carrier::Udp {
            return Some(self.udp.as_mut()?);
        }
        let (_, hca) = self.others.iter_mut().find(|(kind, _)| *kind == carrier)?;
        Some(hca.as_mut())
    }

    /// A node with a key leaves the cluster's management to those that prove one.
    fn needs_key(&self, service: ServiceId) -> bool {
        self.keys.is_some() && service == subnet::SERVICE
    }

    /// Only an address of the other IP version can be without a carrier.
    fn for_peer(&mut self, remote: IpAddr) -> Result<&mut dyn Hca, OpenError> {
        if !self.allowed.allows(remote) {
            return Err(OpenError::NotAllowed { remote });
        }
        self.get_mut(self.rules.transport(remote).carrier())
            .ok_or_else(|| OpenError::NoRoute {
                remote,
                cause: io::Error::new(io::ErrorKind::Unsupported, "no transport reaches it"),
            })
    }

    #[inline]
    fn on_channel<T>(
        &mut self,
        channel: ChannelId,
        call: impl FnOnce(&mut dyn Hca) -> T,
    ) -> Option<T> {
        self.get_mut(Carrier::of_channel(channel)).map(call)
    }
}

impl Hca for RoutingHca {
    fn resolve_path(&mut self, now: Time, remote: IpAddr) -> Result<PathInfo, OpenError> {
        self.for_peer(remote)?.resolve_path(now, remote)
    }

    fn learn_ports(&mut self, ports: &[IpAddr]) {
        if let Some(Ok(hca)) = ports.first().map(|&node| self.for_peer(node)) {
            hca.learn_ports(ports);
        }
    }

    fn known_ports(&self, node: IpAddr) -> &[IpAddr] {
        let hca = self.get(self.rules.transport(node).carrier());
        hca.map_or(&[], |hca| hca.known_ports(node))
    }

    fn paths(&mut self, node: IpAddr, channel: Option<ChannelId>) -> Vec<PathEntry> {
        let hca = self.for_peer(node);
        hca.map_or(Vec::new(), |hca| hca.paths(node, channel))
    }

    fn look_up(
        &mut self,
        now: Time,
        remote: IpAddr,
        service: ServiceId,
        data: &LookupData,
    ) -> Result<LookupId, OpenError> {
        self.for_peer(remote)?.look_up(now, remote, service, data)
    }

    fn answer_lookup(&mut self, now: Time, to: Inquirer, qpn: Option<u32>, data: &LookupData) {
        if let Some(hca) = self.get_mut(Carrier::of_inquirer(&to)) {
            hca.answer_lookup(now, to, qpn, data);
        }
    }

    fn listen(&mut self, service: ServiceId) {
        if let Some(udp) = (self.udp.as_mut()).filter(|_| service != ServiceId::LINUX) {
            udp.listen(service);
        }
        let needs_key = self.needs_key(service);
        for (carrier, hca) in &mut self.others {
            // The TCP carrier's raw channels, which have no key, are only ever for Linux's service.
            if !needs_key || *carrier == Carrier::Tcp {
                hca.listen(service);
            }
        }
    }

    fn connect(
        &mut self,
        now: Time,
        endpoint: &Endpoint,
        path: &PathInfo,
    ) -> Result<ChannelId, OpenError> {
        let (remote, transport) = (path.remote, self.rules.transport(path.remote));
        (self.rules).check(remote, transport.carrier(), endpoint.service)?;
        if self.needs_key(endpoint.service) && !transport.carries_key() {
            return Err(OpenError::Unauthenticated { remote, transport });
        }
        self.for_peer(remote)?.connect(now, endpoint, path)
    }

    fn accept(&mut self, now: Time, channel: ChannelId) {
        self.on_channel(channel, |hca| hca.accept(now, channel));
    }

    fn accept_with(&mut self, now: Time, channel: ChannelId, reply: &PrivateData) {
        self.on_channel(channel, |hca| hca.accept_with(now, channel, reply));
    }

    fn defer(&mut self, now: Time, channel: ChannelId, wait: Duration) {
        self.on_channel(channel, |hca| hca.defer(now, channel, wait));
    }

    fn reject(&mut self, now: Time, channel: ChannelId, private_data: &PrivateData) {
        self.on_channel(channel, |hca| hca.reject(now, channel, private_data));
    }

    fn disconnect(&mut self, now: Time, channel: ChannelId) {
        self.on_channel(channel, |hca| hca.disconnect(now, channel));
    }

    #[inline]
    fn send(
        &mut self,
        now: Time,
        channel: ChannelId,
        fill: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> SendStatus {
        self.on_channel(channel, |hca| hca.send(now, channel, fill))
            .unwrap_or(SendStatus::Blocked)
    }

    fn hold(&mut self, channel: ChannelId, held: bool) {
        self.on_channel(channel, |hca| hca.hold(channel, held));
    }

    #[inline]
    fn poll(&mut self, now: Time) {
        if let Some(udp) = &mut self.udp {
            udp.poll(now);
        }
        for (_, hca) in &mut self.others {
            hca.poll(now);
        }
    }

    #[inline]
    fn next_event(&mut self, now: Time) -> Option<Event<'_>> {
        let event = self.udp.as_mut().and_then(|udp| udp.next_event(now));
        event.or_else(|| (self.others.iter_mut()).find_map(|(_, hca)| hca.next_event(now)))
    }

    #[inline]
    fn flush(&mut self, now: Time) {
        if let Some(udp) = &mut self.udp {
            udp.flush(now);
        }
        for (_, hca) in &mut self.others {
            hca.flush(now);
        }
    }

    #[inline]
    fn next_deadline(&self) -> Option<Time> {
        let udp = self.udp.as_ref().and_then(|udp| udp.next_deadline());
        let others = self.others.iter().map(|(_, hca)| hca.next_deadline());
        others.fold(udp, earlier)
    }

    fn channel_stats(&self, channel: ChannelId) -> Option<ChannelStats> {
        self.get(Carrier::of_channel(channel))?
            .channel_stats(channel)
    }

    fn probe_mtu(&mut self, now: Time, channel: ChannelId, mtu: u32) {
        self.on_channel(channel, |hca| hca.probe_mtu(now, channel, mtu));
    }

    fn mtu_probes(&self, channel: ChannelId) -> Option<MtuProbes> {
        self.get(Carrier::of_channel(channel))?.mtu_probes(channel)
    }

    fn key_hint(&self, channel: ChannelId) -> Option<KeyFault> {
        self.get(Carrier::of_channel(channel))?.key_hint(channel)
    }

    fn counters(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        if let Some(udp) = &self.udp {
            udp.counters(visit);
        }
        for (_, hca) in &self.others {
            hca.counters(visit);
        }
    }

    fn gauges(&self, visit: &mut dyn FnMut(&'static str, u64)) {
        if let Some(udp) = &self.udp {
            udp.gauges(visit);
        }
        for (_, hca) in &self.others {
            hca.gauges(visit);
        }
    }
}
