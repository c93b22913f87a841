//! Safe wrappers of libibverbs and librdmacm. All of the adapter's `unsafe` is in here.

#![allow(unsafe_code)]

mod abi;
mod cm;
mod device;
mod library;
mod pool;
mod queues;

use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;

pub use self::cm::{CmEvent, CmId, Manager, News, Space};
pub use self::device::Alarm;
pub use self::library::Library;
pub use self::queues::{Arrival, Completion, Fault, QueuePair, Queues};

/// An object of the libraries, which `destroy` frees when this is dropped.
struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: both libraries may be called from any thread, and lock what their objects share.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of a call that returns null and sets `errno` on failure.
    ///
    /// # Safety
    /// `object` is null, or new and of the kind that `destroy` frees. Whatever it was made from
    /// must outlive the result.
    unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destroy })
    }

    fn get(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new` was promised this, and events are acknowledged as they are taken, so the
        // call waits for none. If it fails the device is gone, and the kernel has freed its part.
        unsafe { (self.destroy)(self.get()) };
    }
}

/// The result of a call that returns an error's number, or -1 and sets `errno`.
fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(result)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn set_nonblocking(fd: RawFd) -> io::Result<()> {
    // SAFETY: this request takes an integer, and touches no memory.
    check(unsafe { libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK) })
}
