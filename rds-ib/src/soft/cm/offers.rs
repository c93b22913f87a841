//! A handshake is tried along every path, and the channel opens on the one that first brings a REP.

use std::net::IpAddr;

use rds_proto::mad::{CmBody, Greeting};

use super::greeting;
use crate::limits::{MAX_WAYS, SAFE_MTU};
use crate::soft::channel::{Offer, State};
use crate::soft::cm::usable_mtu;
use crate::soft::engine::Engine;
use crate::soft::paths::{Way, usable_ports};
use crate::{ChannelId, Routes, Time};

impl Engine {
    /// A greeting, then this node's ports.
    pub(super) fn greeting_with_ports<const N: usize>(&self, mtu: usize) -> [u8; N] {
        let mut private_data = greeting(mtu).to_private_data();
        self.paths
            .local_ports()
            .emit(&mut private_data[Greeting::BYTES..]);
        private_data
    }

    /// The channel's peer has listed its ports.
    pub(super) fn learn_from_peer(&mut self, id: ChannelId, listed: &[IpAddr]) {
        let channel = &self.channels[id];
        // A peer that is known by another address than its own is behind a relay, and its ports are
        // no ways to it.
        let listed = if listed.first() == Some(&channel.node) {
            listed
        } else {
            &[]
        };
        self.paths.learn(channel.node, listed);
        let ports = usable_ports(channel.node, &[&[channel.way.remote.ip()], listed].concat());
        self.channels.set_ports(id, ports);
    }

    /// The peer's REQ came by `way`, where its route has that MTU.
    pub(super) fn note_offer(&mut self, id: ChannelId, way: Way, mtu: usize, routes: &dyn Routes) {
        let channel = &mut self.channels[id];
        let mut offer = Offer::new(way, SAFE_MTU, mtu);
        if channel.offer(way).is_some() || channel.offers.len() >= MAX_WAYS {
            return;
        }
        match channel.state {
            State::Requested(_) => {}
            State::Replied(_) => offer.look_up_mtu(routes),
            _ => return,
        }
        channel.offers.push(offer);
        let ports = channel
            .ports
            .iter()
            .copied()
            .chain([way.remote.ip()])
            .collect();
        self.channels.set_ports(id, ports);
    }

    /// Establishes a channel that has replied, if its peer has now shown by `way` that it has the REP.
    pub fn confirm(&mut self, now: Time, id: ChannelId, way: Way) -> bool {
        let channel = &mut self.channels[id];
        let confirmed = matches!(channel.state, State::Replied(_)) && channel.take_offer(way);
        if confirmed {
            self.establish(now, id);
        }
        confirmed
    }

    /// Sends the channel's last message along every way that it is trying.
    pub(super) fn send_to_all(&mut self, id: ChannelId) {
        self.send_kept(id, self.channels[id].way);
        for index in 0..self.channels[id].offers.len() {
            let way = self.channels[id].offers[index].way;
            if way != self.channels[id].way {
                self.send_kept(id, way);
            }
        }
    }

    /// Sends a channel's REQ for the first time: along one way, and under one key.
    pub(super) fn send_kept_first(&mut self, id: ChannelId) {
        self.post_kept(id, self.channels[id].way, false);
    }

    /// Sends the channel's last message, if it has one.
    pub(super) fn send_kept(&mut self, id: ChannelId, way: Way) {
        self.post_kept(id, way, true);
    }

    /// A greeting has the MTU and the cookie of `way`.
    fn post_kept(&mut self, id: ChannelId, way: Way, is_repeat: bool) {
        let channel = &self.channels[id];
        let Some(mut message) = channel.last_message.as_deref().copied() else {
            return;
        };
        let private_data: Option<&mut [u8]> = match &mut message.body {
            CmBody::Request(request) => Some(&mut request.private_data),
            CmBody::Reply(reply) => Some(&mut reply.private_data),
            _ => None,
        };
        if let Some(private_data) = private_data {
            let Some(offer) = channel.offer(way) else {
                return;
            };
            let Some(head) = private_data.first_chunk_mut::<{ Greeting::BYTES }>() else {
                return;
            };
            *head = Greeting {
                may_detour: Greeting::parse(head).may_detour,
                cookie: offer.cookie,
                ..greeting(offer.local_mtu)
            }
            .to_private_data();
        }
        self.post(id, way, &message, is_repeat);
    }
}

impl Offer {
    /// Without a route the REP is lost like any packet, and repeated.
    pub(super) fn look_up_mtu(&mut self, routes: &dyn Routes) {
        if let Ok(route) = routes.route(self.way.port, self.way.remote) {
            self.local_mtu = usable_mtu(route.mtu);
        }
    }
}
