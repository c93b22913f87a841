//! The requests of connections that have no socket, and the answers to them.

use std::os::fd::{AsFd, AsRawFd};

use mio::unix::SourceFd;
use mio::{Interest, Token};
use rds_ib::Time;
use rds_ib::subnet::limits::MAX_QUERIES;
use rds_proto::local::capture::Selection;
use rds_proto::local::{Denial, FrameError, Reply, Request, plain};

use super::{Clients, Service, clock};
use crate::limits::MAX_UNSENT_REPLY_BYTES;
use crate::policy::{Act, Credentials};
use crate::quota::{Item, Shortage};
use crate::server::RealNode;
use crate::server::binding::Binding;
use crate::server::client::Reading;

impl Clients {
    /// Serves a client that has no socket. It is not read while a reply to it is owed or unsent.
    pub(super) fn converse(&mut self, key: usize, service: &mut Service<'_>) -> Reading {
        if self.table[key].awaiting || !self.flush(key, None) {
            return Reading::Drained;
        }
        let client = &mut self.table[key];
        match client.next_request() {
            Ok(Some(Request::Capture(selection))) => self.begin_capture(key, selection, service),
            Ok(Some(request)) => {
                let reply = match self.check_quota(key, &request, service) {
                    Ok(()) => self.answer(key, &request, service),
                    Err(denial) => Some(Reply::Denied(denial)),
                };
                self.table[key].take_descriptor();
                if let Some(reply) = reply {
                    self.flush(key, Some(&reply));
                }
                Reading::More
            }
            Ok(None) => match client.read() {
                Reading::Ended => self.remove(key, service.node),
                Reading::Drained if !client.has_whole_frame() => Reading::Drained,
                _ => Reading::More,
            },
            Err(FrameError::Version {
                theirs: plain::MAGIC,
            }) => {
                self.plain.admit(key, client.take_incoming());
                Reading::More
            }
            Err(error) => {
                if matches!(error, FrameError::Version { .. }) {
                    client.ring();
                }
                let Credentials { uid, pid, .. } = client.credentials;
                if service.node.may_log(service.now, uid) {
                    tracing::warn!(uid, pid, "dropping a client: {error}");
                }
                self.remove(key, service.node)
            }
        }
    }

    /// Hands the connection over to the captures, which have a limit of their own.
    fn begin_capture(
        &mut self,
        key: usize,
        wanted: Selection,
        service: &mut Service<'_>,
    ) -> Reading {
        let client = &mut self.table[key];
        client.take_descriptor();
        let permitted = (service.node).permit(service.now, &client.credentials, Act::Administer);
        if let Err(denial) = permitted.and_then(|()| service.captures.check_room()) {
            self.flush(key, Some(&Reply::Denied(denial)));
            return Reading::More;
        }
        let client = self.table.remove(key);
        service.node.accounts().close_tab(client.tab);
        (service.captures).start(client.stream, client.credentials, wanted, service.registry);
        Reading::Ended
    }

    /// None means that the reply comes later: to a query, or to a client that is now a socket.
    fn answer(
        &mut self,
        key: usize,
        request: &Request,
        service: &mut Service<'_>,
    ) -> Option<Reply> {
        let sharers = match request {
            Request::Reattach { id, .. } => self.by_socket.get(id).map_or(&[][..], Vec::as_slice),
            _ => &[],
        };
        let is_closing = sharers.iter().any(|&other| self.table[other].has_ended);
        let client = &mut self.table[key];
        let (now, who) = (service.now, &client.credentials);
        if let Some(answer) =
            (service.operator).answer(now, service.node, service.hca, who, request)
        {
            return Some(answer.unwrap_or_else(Reply::Denied));
        }
        if matches!(request, Request::Query(_) | Request::Examine(_))
            && let Err(denial) = service.node.permit(now, who, Act::Attach)
        {
            return Some(Reply::Denied(denial));
        }
        let binding = Binding {
            now: service.now,
            node: service.node,
            claims: service.claims,
            lifeline: service.lifeline,
            client,
        };
        let bound = match *request {
            Request::Capture(_)
            | Request::Info
            | Request::Page(_)
            | Request::Reset(_)
            | Request::LogLevel(_) => {
                return None;
            }
            Request::Query(query) => match service.node.query(query) {
                Ok(ticket) => {
                    client.awaiting = true;
                    self.queries.insert(ticket, key);
                    return None;
                }
                Err(denial) => Err(denial),
            },
            Request::Examine(host) => {
                let asker = (key, &client.credentials);
                let begun = self.examiner.begin(now, service.node, asker, host);
                client.awaiting = begun.is_ok();
                return begun.err().map(Reply::Denied);
            }
            Request::Bind { port, layout } => binding.bind(port, layout).map(|socket| {
                let id = socket.id;
                self.unannounced.push((key, socket));
                id
            }),
            // Its next try finds the socket closed.
            Request::Reattach { .. } if is_closing => {
                Err(Denial::Exhausted("the socket is being closed".into()))
            }
            Request::Reattach { id, token, layout } if !sharers.is_empty() => {
                binding.join(id, token, layout, sharers.len())
            }
            Request::Reattach { id, token, layout } => binding.reattach(id, token, layout),
            Request::Adopt { addr, layout } => binding.adopt(addr, layout),
        };
        let id = match bound {
            Ok(id) => id,
            Err(denial) => return Some(Reply::Denied(denial)),
        };
        client.socket = Some(id);
        // From here on it is only rung, so room to write is no news.
        let _ = service.registry.reregister(
            &mut SourceFd(&client.stream.as_fd().as_raw_fd()),
            Token(key),
            Interest::READABLE,
        );
        self.by_socket.entry(id).or_default().push(key);
        None
    }

    pub(super) fn reply_late(
        &mut self,
        key: usize,
        reply: Result<Reply, Denial>,
        node: &mut RealNode,
    ) {
        self.table[key].awaiting = false;
        let reply = self.check_reply(key, clock(), node).and(reply);
        self.flush(key, Some(&reply.unwrap_or_else(Reply::Denied)));
        self.recount(key, node);
        self.mark_ready(key, false);
    }

    /// Whether a client may have a reply of any size. Others' replies do not hold root's up.
    fn check_reply(&self, key: usize, now: Time, node: &mut RealNode) -> Result<(), Denial> {
        let client = &self.table[key];
        let account = &node.accounts()[&client.tab];
        let own_bytes = account.used[Item::Replies];
        if own_bytes >= account.allotment.reply_bytes {
            let uid = client.credentials.uid;
            return Err(node.refuse(now, uid, Shortage::Replies(uid)));
        }
        let is_spared =
            account.allotment.is_privileged && own_bytes <= MAX_UNSENT_REPLY_BYTES as u64;
        if self.unsent_bytes > MAX_UNSENT_REPLY_BYTES && !is_spared {
            return Err(Denial::Exhausted(
                "too many of its replies are unread".into(),
            ));
        }
        Ok(())
    }

    /// Refuses a request that would take its user past a quota. The node does so for a bind.
    fn check_quota(
        &self,
        key: usize,
        request: &Request,
        service: &mut Service<'_>,
    ) -> Result<(), Denial> {
        let client = &self.table[key];
        let (uid, accounts) = (client.credentials.uid, service.node.accounts());
        let account = &accounts[&client.tab];
        let share = account.allotment.sharer.share_of(MAX_QUERIES);
        let checked = match request {
            Request::Query(_)
                if share < MAX_QUERIES && account.used[Item::Queries] >= share as u64 =>
            {
                Err(Shortage::Queries(uid))
            }
            Request::Info | Request::Page(_) | Request::Query(_) => {
                return self.check_reply(key, service.now, service.node);
            }
            Request::Reattach { id, .. } if self.by_socket.contains_key(id) => {
                accounts.check_socket(uid)
            }
            _ => Ok(()),
        };
        checked.map_err(|shortage| service.node.refuse(service.now, uid, shortage))
    }
}
