//! C: `rds_sendto` and `rds_recvfrom` in the shared library, called as a C program calls them.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;

use anyhow::{Result, ensure};
use libloading::Library;
use socket2::SockAddr;

use crate::contender::{Setup, Socket};

type Handle = *mut c_void;
/// Room for an `rds_addr`.
type Addr = [u32; 7];
type Bind = unsafe extern "C" fn(u16) -> Handle;
type SendTo = unsafe extern "C" fn(Handle, *const u8, usize, *const c_void, u32) -> isize;
type RecvFrom = unsafe extern "C" fn(Handle, *mut u8, usize, *mut Addr) -> isize;

pub struct Librds {
    socket: Handle,
    send_to: SendTo,
    recv_from: RecvFrom,
    server: SockAddr,
    buffer: Vec<u8>,
}

impl Librds {
    fn open(setup: &Setup, port: u16) -> Result<Self> {
        // SAFETY: the types are those of rds.h, and the library is never unloaded.
        let (socket, send_to, recv_from) = unsafe {
            let library = Box::leak(Box::new(Library::new("librds.so")?));
            let socket = library.get::<Bind>("rds_bind")?(port);
            ensure!(!socket.is_null(), io::Error::last_os_error());
            let send_to = *library.get("rds_sendto")?;
            (socket, send_to, *library.get("rds_recvfrom")?)
        };
        Ok(Self {
            socket,
            send_to,
            recv_from,
            server: setup.server.into(),
            buffer: vec![0; setup.size],
        })
    }
}

impl Socket for Librds {
    fn listen(setup: &Setup) -> Result<Self> {
        Self::open(setup, setup.server.port())
    }

    fn connect(setup: &Setup) -> Result<Self> {
        Self::open(setup, 0)
    }

    #[inline]
    fn send(&mut self, datagram: &[u8]) -> Result<()> {
        let (buf, len) = (datagram.as_ptr(), datagram.len());
        let (to, to_len) = (self.server.as_ptr().cast(), self.server.len());
        // SAFETY: the socket is open, and each pointer comes with its length.
        let sent = unsafe { (self.send_to)(self.socket, buf, len, to, to_len) };
        ensure!(sent >= 0, io::Error::last_os_error());
        Ok(())
    }

    #[inline]
    fn recv(&mut self) -> Result<&[u8]> {
        let (buf, capacity) = (self.buffer.as_mut_ptr(), self.buffer.len());
        // SAFETY: as for `send`.
        let len = unsafe { (self.recv_from)(self.socket, buf, capacity, &mut Addr::default()) };
        ensure!(len >= 0, io::Error::last_os_error());
        Ok(&self.buffer[..len.cast_unsigned()])
    }
}
