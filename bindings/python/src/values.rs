//! Addresses, reports and events as Python's values.

use std::net::SocketAddr;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rds_sock::{Event, Fate, Report};

pub type Address = (String, u16);

pub fn address(addr: SocketAddr) -> Address {
    (addr.ip().to_string(), addr.port())
}

fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("rds._values")?.getattr(name)
}

pub fn report<'py>(py: Python<'py>, report: &Report) -> PyResult<Bound<'py, PyAny>> {
    let fate = class(py, "Fate")?.getattr(match report.fate() {
        Fate::Refused(_) => "REFUSED",
        Fate::Cancelled => "CANCELLED",
        Fate::Expired => "EXPIRED",
        Fate::Skipped => "SKIPPED",
        _ => "UNKNOWN",
    })?;
    let first = report.ids().next().map_or(0, |id| id.sequence());
    let range = py.import("builtins")?.getattr("range")?;
    class(py, "Report")?.call1((
        address(report.destination()),
        range.call1((first, first + report.count()))?,
        fate,
        report.member().map(|member| member.to_string()),
        report.to_string(),
    ))
}

pub fn event(py: Python<'_>, event: Event) -> PyResult<Bound<'_, PyAny>> {
    let fields = PyDict::new(py);
    let set = |field, value: &dyn ToString| fields.set_item(field, value.to_string());
    let kind = match event {
        Event::PeerUp(host) => set("host", &host).and(Ok("PEER_UP")),
        Event::PeerDown(host) => set("host", &host).and(Ok("PEER_DOWN")),
        Event::PeerRestarted(host) => set("host", &host).and(Ok("PEER_RESTARTED")),
        Event::NodeUp(host) => set("host", &host).and(Ok("NODE_UP")),
        Event::NodeDown(host) => set("host", &host).and(Ok("NODE_DOWN")),
        Event::GroupCreated(group) => set("name", &group).and(Ok("GROUP_CREATED")),
        Event::GroupDeleted(group) => set("name", &group).and(Ok("GROUP_DELETED")),
        Event::GroupLost(group) => set("name", &group).and(Ok("GROUP_LOST")),
        Event::ServiceLost(name) => set("name", &name).and(Ok("SERVICE_LOST")),
        Event::Gap { group, from } => set("name", &group).and(set("host", &from)).and(Ok("GAP")),
        Event::SocketClosed { addr, id } => {
            fields.set_item("address", address(addr))?;
            fields.set_item("socket_id", id.to_bits())?;
            Ok("SOCKET_CLOSED")
        }
        _ => Ok("MISSED"),
    }?;
    class(py, "Event")?.call((class(py, "EventKind")?.getattr(kind)?,), Some(&fields))
}
