//! How a failure, or a panic, becomes `errno` and the thread's last error.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub(crate) enum Failure {
    Socket(rds_sock::Error),
    Null(&'static str),
    Argument(c_int, String),
    Panic(String),
}

impl From<rds_sock::Error> for Failure {
    fn from(error: rds_sock::Error) -> Self {
        Self::Socket(error)
    }
}

impl Failure {
    pub(crate) fn invalid(what: String) -> Self {
        Self::Argument(libc::EINVAL, what)
    }

    fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let text = (payload.downcast_ref::<&str>().copied())
            .or(payload.downcast_ref::<String>().map(String::as_str));
        Self::Panic(text.unwrap_or("a panic").into())
    }

    fn errno(&self) -> c_int {
        match self {
            Self::Socket(error) => error.errno(),
            Self::Null(_) => libc::EINVAL,
            Self::Argument(errno, _) => *errno,
            Self::Panic(_) => libc::ENOTRECOVERABLE,
        }
    }

    fn text(&self) -> CString {
        let text = match self {
            Self::Socket(error) => error.to_string(),
            Self::Null(name) => format!("`{name}` is NULL"),
            Self::Argument(_, what) => what.clone(),
            Self::Panic(what) => format!("a bug in librds: {what}"),
        };
        CString::new(text.replace('\0', "\\0")).unwrap_or_default()
    }
}

/// The text is made only when asked for, so that `EAGAIN` allocates nothing.
#[derive(Default)]
struct LastError {
    unworded: Option<Failure>,
    text: CString,
}

static NO_TEXT: [c_char; 1] = [0];

thread_local! {
    static LAST_ERROR: RefCell<LastError> = RefCell::default();
}

/// Runs the body of an exported function, and returns `failed` if it fails or panics.
#[inline]
pub(crate) fn guard<T>(failed: T, body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => return value,
        Ok(Err(failure)) => record(failure),
        Err(payload) => record(Failure::from_panic(&*payload)),
    }
    failed
}

/// [`guard`], for a function that returns 0 or -1.
pub(crate) fn status(body: impl FnOnce() -> Result<()>) -> c_int {
    guard(-1, || body().map(|()| 0))
}

#[cold]
fn record(failure: Failure) {
    let errno = failure.errno();
    // A thread that is exiting may have lost its storage, and then gets `errno` alone.
    let _ = LAST_ERROR.try_with(|last| last.borrow_mut().unworded = Some(failure));
    set_errno(errno);
}

fn set_errno(errno: c_int) {
    // SAFETY: libc gives the address of this thread's own `errno`.
    unsafe { *libc::__errno_location() = errno };
}

/// Why this thread's last failed call failed, and what to try; empty if none has. Never NULL.
/// The text lasts until the thread's next failure. errno is left as it is.
#[unsafe(no_mangle)]
pub extern "C" fn rds_last_error() -> *const c_char {
    let errno = std::io::Error::last_os_error().raw_os_error();
    let text = guard(None, || {
        let worded = LAST_ERROR.try_with(|last| {
            let mut last = last.borrow_mut();
            if let Some(failure) = last.unworded.take() {
                last.text = failure.text();
            }
            last.text.as_ptr()
        });
        Ok(worded.ok())
    });
    set_errno(errno.unwrap_or(0));
    text.unwrap_or(NO_TEXT.as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(status(|| panic!("index {} is\0bad", 7)), -1);
        // SAFETY: the text is terminated, and nothing fails on this thread while it is read.
        let text = unsafe { CStr::from_ptr(rds_last_error()) };
        assert_eq!(
            std::io::Error::last_os_error().raw_os_error(),
            Some(libc::ENOTRECOVERABLE)
        );
        assert_eq!(text, c"a bug in librds: index 7 is\\0bad");
    }
}
