//! A socket of the kernel's `AF_RDS`.

use std::io::IoSlice;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use libc::{AF_RDS, c_int};
use rds_sock::MAX_DATAGRAM_BYTES;
use rustix::net::{RecvFlags, recvfrom, sockopt};
use socket2::{Domain, MsgHdr, SockAddr, Socket, Type};
use system_tests::Datagrams;

// From <linux/rds.h>.
const SOL_RDS: c_int = 276;
const SO_RDS_TRANSPORT: c_int = 8;
const RDS_CMSG_RDMA_ARGS: c_int = 1;
const RDS_RDMA_READWRITE: u64 = 1;
pub const RDS_TRANS_IB: c_int = 0;
pub const RDS_TRANS_TCP: c_int = 2;

#[derive(Debug)]
pub struct KernelSocket(Socket);

impl KernelSocket {
    pub fn bind(local: SocketAddr, transport: c_int, receive_buffer_bytes: usize) -> Self {
        let socket = Socket::new(Domain::from(AF_RDS), Type::SEQPACKET, None).unwrap();
        // SAFETY: the descriptor is open, and the pointer and length are those of `transport`.
        #[expect(unsafe_code, reason = "no crate wraps this option")]
        let result = unsafe {
            libc::setsockopt(
                socket.as_raw_fd(),
                SOL_RDS,
                SO_RDS_TRANSPORT,
                (&raw const transport).cast(),
                size_of::<c_int>() as libc::socklen_t,
            )
        };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
        sockopt::set_socket_send_buffer_size_force(&socket, MAX_DATAGRAM_BYTES).unwrap();
        sockopt::set_socket_recv_buffer_size_force(&socket, receive_buffer_bytes).unwrap();
        socket.bind(&local.into()).unwrap();
        Self(socket)
    }

    pub fn try_send(&self, payload: &[u8], to: SocketAddr) -> std::io::Result<usize> {
        self.0
            .send_to_with_flags(payload, &to.into(), libc::MSG_DONTWAIT)
    }

    /// Asks for an RDMA WRITE to memory that the peer never offered. The peer's queue pair refuses
    /// it and fails, and the kernel does not send it again.
    pub fn write_to_unoffered_memory(&self, to: SocketAddr) {
        // The kernel reads these later, so they must last.
        static BYTES: [u8; 8] = [1; 8];
        let len = BYTES.len() as u64;
        let local = [BYTES.as_ptr() as u64, len];
        // `struct rds_rdma_args`: key, remote address and length, local vector and count, flags, token.
        let args = [
            0xbad,
            0,
            len,
            local.as_ptr() as u64,
            1,
            RDS_RDMA_READWRITE,
            0,
        ];
        let mut control = Vec::new();
        control.extend((size_of::<libc::cmsghdr>() + size_of_val(&args)).to_ne_bytes());
        control.extend(SOL_RDS.to_ne_bytes());
        control.extend(RDS_CMSG_RDMA_ARGS.to_ne_bytes());
        control.extend(args.iter().flat_map(|word| word.to_ne_bytes()));
        let (to, payload) = (SockAddr::from(to), [IoSlice::new(&[])]);
        let message = MsgHdr::new()
            .with_addr(&to)
            .with_buffers(&payload)
            .with_control(&control);
        self.0.sendmsg(&message, 0).unwrap();
    }
}

impl Datagrams for KernelSocket {
    fn send_datagram(&self, payload: &[u8], to: SocketAddr) {
        self.0.send_to(payload, &to.into()).unwrap();
    }

    fn receive_datagram(&self, buffer: &mut [u8]) -> (usize, SocketAddr) {
        let (len, _, from) = recvfrom(&self.0, buffer, RecvFlags::empty()).unwrap();
        (len, from.unwrap().try_into().unwrap())
    }
}
