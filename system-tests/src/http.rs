//! A client for the daemon's HTTP port, and for Prometheus's.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::PATIENCE;

/// The status and the body of the answer to these bytes. None if nothing listens.
pub fn http_exchange(addr: SocketAddr, request: &[u8]) -> Option<(u16, String)> {
    let mut stream = TcpStream::connect(addr).ok()?;
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(request).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    Some((head[9..12].parse().unwrap(), body.into()))
}

pub fn http_get(addr: SocketAddr, path: &str) -> Option<(u16, String)> {
    http_exchange(addr, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
}
