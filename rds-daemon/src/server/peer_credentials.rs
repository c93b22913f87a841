//! Who a client is.

use std::io;
use std::os::fd::BorrowedFd;

use rds_sock::os::peer;

use crate::limits::MAX_USER_GROUPS;
use crate::policy::Credentials;

pub(super) fn peer_credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
    let found = peer::credentials(socket)?;
    let mut room = [0; MAX_USER_GROUPS];
    let others = peer::groups(socket, &mut room).map_err(|cause| match cause.raw_os_error() {
        Some(libc::ERANGE) => io::Error::other(format!(
            "the process is in over {MAX_USER_GROUPS} groups, which is the limit"
        )),
        _ => cause,
    })?;
    let groups = others.iter().copied().chain([found.gid]);
    Ok(Credentials::new(found.uid, found.pid, groups))
}
