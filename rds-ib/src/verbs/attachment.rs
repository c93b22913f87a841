//! The adapter's hold on its device: opening it, hearing from it, letting it go, and opening it again.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, mem};

use mio::unix::SourceFd;
use mio::{Interest, Poll, Token};

use super::sys::{Alarm, CmEvent, CmId, Fault, Library, Manager, News, Queues, Space};
use super::{VerbsError, VerbsHca};
use crate::limits::{VERBS_REOPEN_INTERVAL, VERBS_STEPS_PER_TURN};
use crate::{Carrier, ChannelId, CloseReason, LookupId, Time};

const COMPLETIONS: Token = Token(0);
const ALARMS: Token = Token(1);
const MANAGER: Token = Token(2);
/// The tag that no serial number has.
pub(super) const ANCHOR: u64 = 0;

/// The descriptors that have not been read to their ends.
#[derive(Default)]
pub(super) struct Readiness {
    alarms: bool,
    manager: bool,
}

impl Readiness {
    pub fn any(&self) -> bool {
        self.alarms || self.manager
    }
}

#[derive(Default)]
pub(super) struct Attachment {
    pub queues: Option<Queues>,
    /// Bound to the address, so that the device's removal is heard of even with the queues closed.
    anchor: Option<CmId>,
    /// Either has everything freed, once the consumer has taken its events.
    is_broken: bool,
    is_removed: bool,
    /// Calls and disconnections wait meanwhile. They would be lost, and after one that it cannot
    /// send, Linux 6.1's rxe sends no more for any program.
    pub port_is_down: bool,
    /// The last reason logged for not reopening.
    obstacle: String,
}

impl Attachment {
    pub fn has_failed(&self) -> bool {
        self.is_broken || self.is_removed
    }

    pub fn is_working(&self) -> bool {
        self.queues.is_some() && !self.has_failed()
    }

    pub fn can_call(&self) -> bool {
        self.is_working() && !self.port_is_down
    }
}

/// Returns the connection manager, and an epoll set that watches it.
pub(super) fn open_manager() -> Result<(Arc<Manager>, Poll), VerbsError> {
    let library = Library::load()?;
    if library.device_names().is_empty() {
        let devices = kernel_devices();
        return Err(match devices.is_empty() {
            true => VerbsError::NoDevice,
            false => VerbsError::NoProvider { devices },
        });
    }
    let manager =
        Manager::open(library).map_err(|cause| VerbsError::NoConnectionManager { cause })?;
    let poll = Poll::new().map_err(cannot_watch)?;
    watch(&poll, manager.descriptor(), MANAGER)?;
    Ok((manager, poll))
}

fn kernel_devices() -> Vec<String> {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten();
    let names = entries.flatten().map(|entry| entry.file_name());
    let mut names = Vec::from_iter(names.map(|name| name.to_string_lossy().into_owned()));
    names.sort();
    names
}

fn watch(poll: &Poll, fd: RawFd, token: Token) -> Result<(), VerbsError> {
    (poll.registry())
        .register(&mut SourceFd(&fd), token, Interest::READABLE)
        .map_err(cannot_watch)
}

fn cannot_watch(cause: io::Error) -> VerbsError {
    let action = "watch the RDMA device";
    VerbsError::Device { action, cause }
}

impl VerbsHca {
    pub(super) fn bind_id(&self, space: Space, port: u16, tag: u64) -> io::Result<CmId> {
        let mut id = self.manager.create_id(space, tag)?;
        id.bind(SocketAddr::new(self.local, port))?;
        Ok(id)
    }

    pub(super) fn attach(&mut self) -> Result<(), VerbsError> {
        let anchor =
            self.bind_id(Space::Channels, 0, ANCHOR)
                .map_err(|cause| match kernel_devices() {
                    devices if devices.is_empty() => VerbsError::NoDevice,
                    devices => VerbsError::NoDeviceForAddress {
                        address: self.local,
                        devices,
                        cause,
                    },
                })?;
        let queues = Queues::open(self.attachment.anchor.insert(anchor))?;
        for (fd, token) in queues.descriptors().into_iter().zip([COMPLETIONS, ALARMS]) {
            watch(&self.poll, fd, token)?;
        }
        self.attachment.queues = Some(queues);
        Ok(())
    }

    pub(super) fn reattach(&mut self, now: Time) {
        if self.attachment.queues.is_some() || self.attachment.has_failed() {
            return;
        }
        match self.attach() {
            Ok(()) => {
                tracing::info!(addr = %self.local, "the RDMA device is open again");
                self.counters.device_reopens += 1;
                self.attachment.obstacle.clear();
            }
            Err(error) => {
                let obstacle = error.to_string();
                if obstacle != self.attachment.obstacle {
                    tracing::warn!(%error, "waiting for the RDMA device");
                    self.attachment.obstacle = obstacle;
                }
                self.wake_at(now + VERBS_REOPEN_INTERVAL);
            }
        }
    }

    /// Ends every channel, and has the device closed.
    pub(super) fn fail_device(&mut self, how: &'static str) {
        if !mem::replace(&mut self.attachment.is_broken, true) {
            tracing::warn!(addr = %self.local, "closing the RDMA device: {how}");
            self.counters.device_failures += 1;
            self.end_all(CloseReason::Device(how));
        }
    }

    /// Frees all that was made on the device. Its descriptors leave the epoll set as they close.
    pub(super) fn detach(&mut self, now: Time) {
        self.channels.clear();
        self.by_queue_pair.clear();
        self.due_channels.clear();
        self.writers.clear();
        self.blocked.clear();
        self.stop_attempts();
        self.stop_listeners();
        let attachment = &mut self.attachment;
        attachment.queues = None;
        (attachment.is_broken, attachment.port_is_down) = (false, false);
        if mem::take(&mut attachment.is_removed)
            && let Some(Err(error)) = attachment.anchor.take().map(CmId::release_removed_device)
        {
            tracing::warn!(%error, "the RDMA device's removal may wait until this process ends");
        }
        self.wake_at(now + VERBS_REOPEN_INTERVAL);
    }

    pub(super) fn check_descriptors(&mut self) {
        // With no time to wait, the call cannot be interrupted.
        let _ = self.poll.poll(&mut self.ready, Some(Duration::ZERO));
        let is_ready = |token| self.ready.iter().any(|event| event.token() == token);
        self.readiness.alarms |= is_ready(ALARMS);
        self.readiness.manager |= is_ready(MANAGER);
        // The queue is emptied after this, so no completion falls between two notices.
        if is_ready(COMPLETIONS)
            && let Some(Err(_)) = self.attachment.queues.as_mut().map(Queues::rearm)
        {
            self.fail_device("the completion queue failed");
        }
    }

    pub(super) fn take_alarms(&mut self, now: Time) {
        for _ in 0..VERBS_STEPS_PER_TURN {
            let queues = (self.attachment.queues.as_mut()).filter(|_| self.readiness.alarms);
            let Some(alarm) = queues.and_then(Queues::next_alarm) else {
                self.readiness.alarms = false;
                return;
            };
            self.take_completions(now);
            match alarm {
                Alarm::QueuePairFailed(number) => {
                    if let Some(&id) = self.by_queue_pair.get(&number) {
                        self.fail_channel(id, Fault::Other);
                    }
                }
                // The queues outlast this, and serve new channels once the port is up.
                Alarm::PortDown => {
                    tracing::warn!(addr = %self.local, "the RDMA port went down");
                    self.counters.port_failures += 1;
                    self.attachment.port_is_down = true;
                    self.end_all(CloseReason::Device("the port went down"));
                }
                Alarm::PortUp => {
                    tracing::info!(addr = %self.local, "the RDMA port is up");
                    self.attachment.port_is_down = false;
                }
                Alarm::Fatal(how) => self.fail_device(how),
                Alarm::Other => {}
            }
        }
    }

    pub(super) fn take_cm_events(&mut self, now: Time) {
        for _ in 0..VERBS_STEPS_PER_TURN {
            if !self.readiness.manager {
                return;
            }
            match self.manager.next_event() {
                Ok(event) => self.on_cm_event(now, event),
                Err(_) => self.readiness.manager = false,
            }
        }
    }

    fn on_cm_event(&mut self, now: Time, CmEvent { tag, news, data }: CmEvent) {
        // Messages that came before the event are told before it.
        self.take_completions(now);
        let marked = Carrier::Verbs.mark(tag);
        match news {
            // Other ids hear of it too.
            News::DeviceRemoved if tag == ANCHOR => {
                self.attachment.is_removed = true;
                self.fail_device("the device was removed");
            }
            News::AddressMoved => self.fail_device("the address moved to another port"),
            News::Request(id) => self.on_request(now, tag, id, &data),
            _ if self.lookups.contains_key(&LookupId(marked)) => {
                self.on_lookup_news(LookupId(marked), news, &data);
            }
            _ => self.on_channel_news(ChannelId(marked), news, &data),
        }
    }
}
