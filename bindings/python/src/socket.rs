//! The socket's calls. With a timeout of 0 none waits, which is how asyncio uses them.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyTuple};
use rds_sock::Awaited::{Input, Progress};
use rds_sock::{MAX_DATAGRAM_BYTES, Pending, RdsSocket, Received, SendOptions, SocketId};

use crate::destination::{self, Destination, Hosted, Parsed, with_destination};
use crate::errors::NeedsLookup;
use crate::handle::{Handle, aside, duration, lock};
use crate::values::{self, Address, address};

type Object<'py> = Bound<'py, PyAny>;
type Timeout = Option<f64>;

thread_local! {
    /// Where a datagram is received, which may be without the GIL. Untouched pages cost nothing.
    static LANDING: RefCell<Vec<u8>> = RefCell::new(vec![0; MAX_DATAGRAM_BYTES]);
}

/// Must directly follow the receive: any Python code between them might receive again.
fn landed(py: Python<'_>, len: usize) -> Bound<'_, PyBytes> {
    LANDING.with_borrow(|landing| PyBytes::new(py, &landing[..len]))
}

/// Other buffers are copied, since they could change while a send waits.
fn payload<'py>(data: &Object<'py>) -> PyResult<Bound<'py, PyBytes>> {
    match data.cast::<PyBytes>() {
        Ok(bytes) => Ok(bytes.clone()),
        Err(_) => Ok((PyMemoryView::from(data)?.call_method0("tobytes")?).cast_into()?),
    }
}

/// A call that has begun, for `Core.finish`.
#[pyclass(module = "rds._native")]
pub struct Call(Pending);

#[pyclass(frozen, module = "rds._native")]
pub struct Core {
    handle: Handle,
    /// If not, a host's name raises `NeedsLookup`.
    may_look_up: bool,
    /// Making the tuple would be the dearest part of a receive.
    last_sender: Mutex<Option<(SocketAddr, Py<PyTuple>)>>,
}

impl Core {
    fn destination(&self, destination: &Object<'_>) -> PyResult<Destination> {
        match destination::parse(destination)? {
            Parsed::Ready(ready) => Ok(ready),
            Parsed::Hosted(hosted) if self.may_look_up => self.find_host(destination.py(), hosted),
            Parsed::Hosted(_) => Err(NeedsLookup::new_err(())),
        }
    }

    fn find_host(&self, py: Python<'_>, hosted: Hosted) -> PyResult<Destination> {
        let socket = self.handle.get()?;
        aside(py, move || hosted.look_up(&socket))
    }

    fn address_of(&self, destination: &Object<'_>, timeout: Timeout) -> PyResult<SocketAddr> {
        let to = self.destination(destination)?;
        (self.handle).retry(destination.py(), Progress, timeout, |socket| {
            with_destination!(&to, |to| socket.try_resolve(to))
        })
    }

    fn sender<'py>(&self, py: Python<'py>, from: SocketAddr) -> PyResult<Bound<'py, PyTuple>> {
        if let Some((last, tuple)) = &*lock(&self.last_sender)
            && *last == from
        {
            return Ok(tuple.bind(py).clone());
        }
        let tuple = address(from).into_pyobject(py)?;
        *lock(&self.last_sender) = Some((from, tuple.clone().unbind()));
        Ok(tuple)
    }
}

#[pymethods]
impl Core {
    #[new]
    fn new(py: Python<'_>, port: u16, path: Option<PathBuf>, may_look_up: bool) -> PyResult<Self> {
        let socket = aside(py, move || {
            let socket = match path {
                Some(path) => RdsSocket::bind_at(path, port),
                None => RdsSocket::bind(port),
            }?;
            socket.set_nonblocking(true)?;
            Ok(socket)
        })?;
        Ok(Self {
            handle: Handle::new(socket),
            may_look_up,
            last_sender: Mutex::default(),
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.close(py)
    }

    fn local_addr(&self) -> PyResult<Address> {
        Ok(address(self.handle.get()?.local_addr()))
    }

    fn id(&self) -> PyResult<u64> {
        Ok(self.handle.get()?.id().to_bits())
    }

    fn fileno(&self) -> i32 {
        self.handle.get().map_or(-1, |socket| socket.as_raw_fd())
    }

    fn bell(&self) -> PyResult<i32> {
        Ok(self.handle.get()?.bell().as_raw_fd())
    }

    fn arm_bell(&self, for_input: bool) -> PyResult<()> {
        let awaited = if for_input { Input } else { Progress };
        self.handle.get().map(|socket| socket.arm_bell(awaited))
    }

    fn answer_bell(&self) -> PyResult<()> {
        self.handle.get().map(|socket| socket.answer_bell())
    }

    fn look_up(&self, destination: &Object<'_>) -> PyResult<String> {
        let found = match destination::parse(destination)? {
            Parsed::Ready(ready) => ready,
            Parsed::Hosted(hosted) => self.find_host(destination.py(), hosted)?,
        };
        Ok(with_destination!(found, |found| found.to_string()))
    }

    fn resolve(&self, destination: &Object<'_>, timeout: Timeout) -> PyResult<Address> {
        self.address_of(destination, timeout).map(address)
    }

    fn connect(&self, py: Python<'_>, destination: &Object<'_>) -> PyResult<()> {
        let to = self.destination(destination)?;
        (self.handle).now(py, |socket| with_destination!(to, |to| socket.connect(to)))
    }

    fn peer_addr(&self, py: Python<'_>, timeout: Timeout) -> PyResult<Address> {
        let peer = (self.handle).retry(py, Progress, timeout, RdsSocket::try_peer_addr);
        peer.map(address)
    }

    fn send(&self, py: Python<'_>, data: &Object<'_>, timeout: Timeout) -> PyResult<usize> {
        let data = payload(data)?;
        let data = data.as_bytes();
        (self.handle).retry(py, Progress, timeout, |socket| socket.send(data))
    }

    fn send_to(&self, to: &Object<'_>, data: &Object<'_>, timeout: Timeout) -> PyResult<usize> {
        let (py, to, data) = (to.py(), self.destination(to)?, payload(data)?);
        let data = data.as_bytes();
        self.handle.retry(py, Progress, timeout, |socket| {
            with_destination!(&to, |to| socket.send_to(data, to))
        })
    }

    fn send_with(
        &self,
        to: &Object<'_>,
        data: &Object<'_>,
        time_to_live: Option<f64>,
        pinned_to: Option<u64>,
        timeout: Timeout,
    ) -> PyResult<(Address, u64)> {
        let (py, to, data) = (to.py(), self.destination(to)?, payload(data)?);
        let (data, mut options) = (data.as_bytes(), SendOptions::new());
        if let Some(seconds) = time_to_live {
            options = options.time_to_live(duration(seconds)?);
        }
        if let Some(id) = pinned_to {
            options = options.pinned_to(SocketId::from_bits(id));
        }
        let id = self.handle.retry(py, Progress, timeout, |socket| {
            with_destination!(&to, |to| socket.send_with(data, to, options))
        })?;
        Ok((address(id.destination()), id.sequence()))
    }

    fn recv_from<'py>(
        &self,
        py: Python<'py>,
        capacity: usize,
        peek: bool,
        timeout: Timeout,
    ) -> PyResult<(Bound<'py, PyBytes>, Bound<'py, PyTuple>)> {
        let (len, from) = self.handle.retry(py, Input, timeout, |socket| {
            LANDING.with_borrow_mut(|landing| {
                let room = &mut landing[..capacity.min(MAX_DATAGRAM_BYTES)];
                match peek {
                    true => socket.peek_from(room),
                    false => socket.recv_from(room),
                }
            })
        })?;
        Ok((landed(py, len), self.sender(py, from)?))
    }

    /// An `Event`, or the fields of a `Datagram`.
    fn receive<'py>(&self, py: Python<'py>, timeout: Timeout) -> PyResult<Object<'py>> {
        let received = self.handle.retry(py, Input, timeout, |socket| {
            LANDING.with_borrow_mut(|landing| socket.receive(landing))
        })?;
        match received {
            Received::Event(event) => values::event(py, event),
            Received::Datagram {
                len,
                from,
                sender,
                group,
                ..
            } => {
                let (data, group) = (landed(py, len), group.map(|group| group.to_string()));
                let fields = (data, self.sender(py, from)?, sender.to_bits(), group);
                Ok(fields.into_pyobject(py)?.into_any())
            }
        }
    }

    fn take_event<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let event = self.handle.now(py, RdsSocket::take_event)?;
        event.map(|event| values::event(py, event)).transpose()
    }

    fn take_report<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let report = self.handle.now(py, RdsSocket::take_report)?;
        report.map(|report| values::report(py, &report)).transpose()
    }

    fn take_room(&self, py: Python<'_>) -> PyResult<Option<Address>> {
        Ok(self.handle.now(py, RdsSocket::take_room)?.map(address))
    }

    fn watch_peer(&self, host: &Object<'_>, wanted: bool, timeout: Timeout) -> PyResult<()> {
        let peer = self.address_of(host, timeout)?.ip();
        self.handle.retry(host.py(), Progress, timeout, |socket| {
            socket.try_watch_peer(peer, wanted)
        })
    }

    fn watch_all_peers(&self, py: Python<'_>, wanted: bool, timeout: Timeout) -> PyResult<()> {
        self.handle.retry(py, Progress, timeout, |socket| {
            socket.try_watch_all_peers(wanted)
        })
    }

    fn watch_socket(
        &self,
        at: &Object<'_>,
        id: u64,
        wanted: bool,
        timeout: Timeout,
    ) -> PyResult<()> {
        let addr = self.address_of(at, timeout)?;
        self.handle.retry(at.py(), Progress, timeout, |socket| {
            socket.try_watch_socket(addr, SocketId::from_bits(id), wanted)
        })
    }

    fn begin_flush(&self, py: Python<'_>, only: Option<&Object<'_>>) -> PyResult<Call> {
        let only = only.map(|to| self.address_of(to, Some(0.0))).transpose()?;
        (self.handle.now(py, |socket| socket.begin_flush(only))).map(Call)
    }

    fn begin_cancel(&self, py: Python<'_>, to: &Object<'_>) -> PyResult<Call> {
        let to = self.address_of(to, Some(0.0))?;
        (self.handle.now(py, |socket| socket.begin_cancel(to))).map(Call)
    }

    fn begin_service(&self, py: Python<'_>, name: &str, wanted: bool) -> PyResult<Call> {
        let begin = |socket: &RdsSocket| socket.begin_service(name, wanted);
        self.handle.now(py, begin).map(Call)
    }

    fn begin_membership(&self, py: Python<'_>, group: &str, wanted: bool) -> PyResult<Call> {
        let begin = |socket: &RdsSocket| socket.begin_membership(group, wanted);
        self.handle.now(py, begin).map(|(_, pending)| Call(pending))
    }

    fn begin_watch_cluster(&self, py: Python<'_>, wanted: bool) -> PyResult<Call> {
        let begin = |socket: &RdsSocket| socket.begin_watch_cluster(wanted);
        self.handle.now(py, begin).map(Call)
    }

    fn finish(&self, py: Python<'_>, call: &mut Call, timeout: Timeout) -> PyResult<()> {
        (self.handle).retry(py, Progress, timeout, |socket| {
            socket.try_finish(&mut call.0)
        })
    }

    #[getter]
    fn time_to_live(&self) -> PyResult<Option<f64>> {
        let time = self.handle.get()?.time_to_live();
        Ok(time.map(|time| time.as_secs_f64()))
    }

    #[setter]
    fn set_time_to_live(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<()> {
        let time = seconds.map(duration).transpose()?;
        self.handle.now(py, |socket| socket.set_time_to_live(time))
    }

    #[getter]
    fn linger(&self) -> PyResult<f64> {
        Ok(self.handle.get()?.linger().as_secs_f64())
    }

    #[setter]
    fn set_linger(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let time = duration(seconds)?;
        self.handle.now(py, |socket| socket.set_linger(time))
    }

    #[getter]
    fn send_buffer_size(&self, py: Python<'_>) -> PyResult<usize> {
        self.handle.now(py, RdsSocket::send_buffer_size)
    }

    #[setter]
    fn set_send_buffer_size(&self, py: Python<'_>, size: usize) -> PyResult<()> {
        (self.handle).now(py, |socket| socket.set_send_buffer_size(size))
    }

    #[getter]
    fn recv_buffer_size(&self, py: Python<'_>) -> PyResult<usize> {
        self.handle.now(py, RdsSocket::recv_buffer_size)
    }

    #[setter]
    fn set_recv_buffer_size(&self, py: Python<'_>, size: usize) -> PyResult<()> {
        (self.handle).now(py, |socket| socket.set_recv_buffer_size(size))
    }
}
