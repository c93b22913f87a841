//! The system calls that `socket2` lacks. This is the crate's only `unsafe` code.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsRawFd;
use std::{mem, ptr};

use libc::{c_int, cmsghdr, mmsghdr, sockaddr_in, sockaddr_in6, socklen_t};
use socket2::Socket;

use super::Train;
use crate::limits::{MAX_ARRIVALS, MAX_TRAIN_PACKETS};

const MAX_SEND_TRAINS: usize = 32;
const MAX_SEND_PARTS: usize = 2 * MAX_TRAIN_PACKETS;

pub fn set_option(socket: &Socket, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (pointer, length) = ((&raw const value).cast(), size_of::<c_int>() as socklen_t);
    // SAFETY: the pointer and length describe `value`, which outlives the call.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, length) };
    check(result).map(drop)
}

pub fn option(socket: &Socket, level: c_int, name: c_int) -> io::Result<c_int> {
    let mut value: c_int = 0;
    let (pointer, mut length) = ((&raw mut value).cast(), size_of::<c_int>() as socklen_t);
    // SAFETY: the pointer and length describe `value`, and any bytes are a valid `c_int`.
    check(unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, pointer, &mut length) })?;
    Ok(value)
}

pub fn tcp_info(socket: &Socket) -> io::Result<libc::tcp_info> {
    // SAFETY: every field is an integer.
    let mut info: libc::tcp_info = unsafe { mem::zeroed() };
    let (pointer, mut length) = ((&raw mut info).cast(), size_of_val(&info) as socklen_t);
    let (fd, level) = (socket.as_raw_fd(), libc::IPPROTO_TCP);
    // SAFETY: the pointer and length describe `info`, which is valid with any bytes.
    check(unsafe { libc::getsockopt(fd, level, libc::TCP_INFO, pointer, &mut length) })?;
    Ok(info)
}

/// How many arrivals the kernel has dropped at this socket. Packets that it had joined count as one.
pub fn drops(socket: &Socket) -> io::Result<u32> {
    let mut figures = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let (pointer, mut length) = (
        (&raw mut figures).cast(),
        size_of_val(&figures) as socklen_t,
    );
    let (fd, level) = (socket.as_raw_fd(), libc::SOL_SOCKET);
    // SAFETY: the pointer and length describe `figures`, which is valid with any bytes.
    check(unsafe { libc::getsockopt(fd, level, libc::SO_MEMINFO, pointer, &mut length) })?;
    Ok(figures[libc::SK_MEMINFO_DROPS as usize])
}

/// For UDP, the memory of the socket's packets that wait in the host's queues. For TCP, the bytes
/// written and not yet acknowledged.
pub fn queued_bytes(socket: &Socket) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: on a socket this request is `SIOCOUTQ`, which writes one `c_int`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) })?;
    check(bytes)
}

/// Takes the oldest error from the queue of a socket that has `IP_RECVERR` or `IPV6_RECVERR`, and
/// asks for no other control message.
pub fn queued_error(socket: &Socket) -> io::Result<libc::sock_extended_err> {
    #[repr(C)]
    struct Report {
        header: cmsghdr,
        error: libc::sock_extended_err,
        offender: sockaddr_in6,
    }
    // SAFETY: every field of both is an integer or a raw pointer, for which zero is valid.
    let (mut report, mut message): (Report, libc::msghdr) = unsafe { mem::zeroed() };
    message.msg_control = (&raw mut report).cast();
    message.msg_controllen = size_of::<Report>() as _;
    // SAFETY: the one pointer and length describe `report`, which is valid with any bytes.
    let result = unsafe { libc::recvmsg(socket.as_raw_fd(), &raw mut message, libc::MSG_ERRQUEUE) };
    check(result as c_int).map(|_| report.error)
}

/// Every address of this host's interfaces, and whether its link is up and has a carrier.
pub fn interface_addresses() -> io::Result<Vec<(IpAddr, bool)>> {
    const WORKING: u32 = (libc::IFF_UP | libc::IFF_RUNNING) as u32;
    let mut list = ptr::null_mut();
    // SAFETY: the pointer is to `list`, which outlives the call.
    check(unsafe { libc::getifaddrs(&raw mut list) })?;
    let (mut addresses, mut next) = (Vec::new(), list);
    // SAFETY: each link of the list is null, or valid until `freeifaddrs`.
    while let Some(entry) = unsafe { next.as_ref() } {
        let raw = entry.ifa_addr;
        // SAFETY: the address is null, or a socket address of the family that it starts with.
        let address: Option<IpAddr> = unsafe {
            match raw.as_ref().map(|raw| c_int::from(raw.sa_family)) {
                Some(libc::AF_INET) => {
                    let v4 = raw.cast::<sockaddr_in>().read_unaligned();
                    Some(v4.sin_addr.s_addr.to_ne_bytes().into())
                }
                Some(libc::AF_INET6) => Some(
                    raw.cast::<sockaddr_in6>()
                        .read_unaligned()
                        .sin6_addr
                        .s6_addr
                        .into(),
                ),
                _ => None,
            }
        };
        addresses.extend(address.map(|address| (address, entry.ifa_flags & WORKING == WORKING)));
        next = entry.ifa_next;
    }
    // SAFETY: `list` is from `getifaddrs`, and nothing refers to it any more.
    unsafe { libc::freeifaddrs(list) };
    Ok(addresses)
}

fn check(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// A control message of up to four bytes of data. All that we send or ask for are such, and so
/// have this one size.
#[derive(Clone, Copy)]
#[repr(C)]
struct Control {
    header: cmsghdr,
    data: [u8; 4],
}

impl Control {
    fn set(&mut self, level: c_int, name: c_int, data: &[u8]) {
        self.header.cmsg_level = level;
        self.header.cmsg_type = name;
        self.header.cmsg_len = (size_of::<cmsghdr>() + data.len()) as _;
        self.data[..data.len()].copy_from_slice(data);
    }
}

// SAFETY: `CMSG_SPACE` is arithmetic.
const _: () = assert!(size_of::<Control>() == unsafe { libc::CMSG_SPACE(4) } as usize);

#[derive(Clone, Copy)]
#[repr(C)]
union Address {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

/// What a message header points to, apart from the payload.
#[derive(Clone, Copy)]
struct Envelope {
    address: Address,
    controls: [Control; 2],
}

impl Envelope {
    // SAFETY: every field is an integer or an array of them.
    const EMPTY: Self = unsafe { mem::zeroed() };

    fn set_address(&mut self, address: SocketAddr) {
        match address {
            SocketAddr::V4(address) => {
                self.address.v4.sin_family = libc::AF_INET as _;
                self.address.v4.sin_port = address.port().to_be();
                self.address.v4.sin_addr.s_addr = address.ip().to_bits().to_be();
            }
            SocketAddr::V6(address) => {
                self.address.v6.sin6_family = libc::AF_INET6 as _;
                self.address.v6.sin6_port = address.port().to_be();
                self.address.v6.sin6_addr.s6_addr = address.ip().octets();
                self.address.v6.sin6_scope_id = address.scope_id();
            }
        }
    }

    fn address(&self) -> SocketAddr {
        // SAFETY: both variants are plain integers, and `EMPTY` initialised all their bytes.
        let (v4, v6) = unsafe { (self.address.v4, self.address.v6) };
        if c_int::from(v4.sin_family) == libc::AF_INET {
            let ip = Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr));
            (ip, u16::from_be(v4.sin_port)).into()
        } else {
            let ip = Ipv6Addr::from(v6.sin6_addr.s6_addr);
            SocketAddrV6::new(ip, u16::from_be(v6.sin6_port), 0, v6.sin6_scope_id).into()
        }
    }

    fn header(&mut self, controls: usize, parts: *mut libc::iovec, count: usize) -> mmsghdr {
        // SAFETY: the fields are integers and raw pointers, for which zero is valid.
        let mut header: mmsghdr = unsafe { mem::zeroed() };
        header.msg_hdr.msg_name = (&raw mut self.address).cast();
        header.msg_hdr.msg_namelen = size_of::<Address>() as _;
        header.msg_hdr.msg_control = (&raw mut self.controls).cast();
        header.msg_hdr.msg_controllen = (controls * size_of::<Control>()) as _;
        header.msg_hdr.msg_iov = parts;
        header.msg_hdr.msg_iovlen = count as _;
        header
    }
}

/// Sends as many of `trains` as fit one `sendmmsg`. An error is the first train's.
pub fn send<'a>(
    socket: &Socket,
    trains: impl Iterator<Item = Train<impl Iterator<Item = &'a [u8]>>>,
) -> io::Result<usize> {
    let mut envelopes = [const { MaybeUninit::<Envelope>::uninit() }; MAX_SEND_TRAINS];
    let mut headers = [const { MaybeUninit::<mmsghdr>::uninit() }; MAX_SEND_TRAINS];
    let mut slices = [const { MaybeUninit::<IoSlice<'a>>::uninit() }; MAX_SEND_PARTS];
    let mut unused = &mut slices[..];
    let mut count = 0;
    for ((envelope, header), train) in envelopes.iter_mut().zip(&mut headers).zip(trains) {
        // A train has at most one part for each packet.
        if unused.len() < train.packets {
            break;
        }
        let written = unused.iter_mut().zip(train.parts);
        let part_count = written.fold(0, |count, (slot, part)| {
            slot.write(IoSlice::new(part));
            count + 1
        });
        let (parts, rest) = unused.split_at_mut(part_count);
        unused = rest;

        let envelope = envelope.write(Envelope::EMPTY);
        envelope.set_address(train.to);
        let mut controls = 0;
        if train.packets > 1 {
            let size = (train.packet_bytes as u16).to_ne_bytes();
            envelope.controls[controls].set(libc::SOL_UDP, libc::UDP_SEGMENT, &size);
            controls += 1;
        }
        // The socket's own traffic class is ECN-capable.
        if !train.ecn_capable {
            let (level, name) = match train.to {
                SocketAddr::V4(_) => (libc::IPPROTO_IP, libc::IP_TOS),
                SocketAddr::V6(_) => (libc::IPPROTO_IPV6, libc::IPV6_TCLASS),
            };
            envelope.controls[controls].set(level, name, &[0; size_of::<c_int>()]);
            controls += 1;
        }
        header.write(envelope.header(controls, parts.as_mut_ptr().cast(), part_count));
        count += 1;
    }
    let headers = headers.as_mut_ptr().cast();
    // SAFETY: the first `count` headers are initialised. Each points to an initialised envelope and
    // to initialised `IoSlice`s, which have `iovec`'s layout; these and their bytes outlive the call.
    check(unsafe { libc::sendmmsg(socket.as_raw_fd(), headers, count, 0) })
}

/// What came with the bytes in one receive buffer.
#[derive(Clone, Copy, Debug)]
pub struct Received {
    pub port: u8,
    pub from: SocketAddr,
    pub bytes: usize,
    /// The length of each packet, if the kernel joined several.
    pub packet_bytes: Option<usize>,
    pub traffic_class: u8,
}

/// Receives into `buffers` with one `recvmmsg`, and appends a record for each that was filled.
pub fn receive<'a>(
    socket: &Socket,
    port: u8,
    buffers: impl Iterator<Item = &'a mut [u8]>,
    received: &mut Vec<Received>,
) -> io::Result<()> {
    let mut envelopes = [const { MaybeUninit::<Envelope>::uninit() }; MAX_ARRIVALS];
    let mut slices = [const { MaybeUninit::<libc::iovec>::uninit() }; MAX_ARRIVALS];
    let mut headers = [const { MaybeUninit::<mmsghdr>::uninit() }; MAX_ARRIVALS];
    let mut count = 0;
    let slots = envelopes.iter_mut().zip(&mut slices).zip(&mut headers);
    for (((envelope, slice), header), buffer) in slots.zip(buffers) {
        let slice = slice.write(libc::iovec {
            iov_len: buffer.len(),
            iov_base: buffer.as_mut_ptr().cast(),
        });
        header.write(envelope.write(Envelope::EMPTY).header(2, slice, 1));
        count += 1;
    }
    let (fd, first) = (socket.as_raw_fd(), headers.as_mut_ptr().cast());
    // SAFETY: the first `count` headers are initialised. Each points to an envelope and a buffer of
    // the stated lengths, which are borrowed exclusively for the call and valid with any bytes.
    let filled = check(unsafe { libc::recvmmsg(fd, first, count, 0, ptr::null_mut()) })?;

    for (header, envelope) in headers.iter().zip(&envelopes).take(filled) {
        // SAFETY: the kernel fills no more than the `count` of each that were initialised.
        let (header, envelope) = unsafe { (header.assume_init_ref(), envelope.assume_init_ref()) };
        let mut record = Received {
            port,
            from: envelope.address(),
            bytes: header.msg_len as usize,
            packet_bytes: None,
            traffic_class: 0,
        };
        // A control message that the kernel did not write is still zero, and matches nothing.
        for Control { header, data } in envelope.controls {
            let number = c_int::from_ne_bytes(data);
            match (header.cmsg_level, header.cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => record.packet_bytes = number.try_into().ok(),
                (libc::IPPROTO_IP, libc::IP_TOS) => record.traffic_class = data[0],
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => record.traffic_class = number as u8,
                _ => {}
            }
        }
        received.push(record);
    }
    Ok(())
}
