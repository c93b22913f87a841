//! How a call waits: without the GIL, and so that a signal or a close can end it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{process, thread};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use rds_sock::{Awaited, Error, RdsSocket, Result};

use crate::errors::{closed, exception};

/// A wait looks up this often, for a close or for a signal that went to another thread.
const SLICE: Duration = Duration::from_millis(100);

pub fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| PyValueError::new_err(format!("{seconds} is not a time in seconds")))
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs work that cannot be interrupted on a thread, which finishes it even after Ctrl-C.
pub fn aside<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SLICE)) {
            Ok(outcome) => return outcome.map_err(|error| exception(py, error)),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("a bug in rds: a thread panicked"));
            }
        }
    }
}

/// A non-blocking socket, until it is closed.
pub struct Handle {
    /// Locked only with the GIL held, so never at a fork.
    socket: Mutex<Option<Arc<RdsSocket>>>,
    process: u32,
}

impl Handle {
    pub fn new(socket: RdsSocket) -> Self {
        Self {
            socket: Mutex::new(Some(Arc::new(socket))),
            process: process::id(),
        }
    }

    /// No Python code may run while the result is held: it might close the socket, and wait for ever.
    pub fn get(&self) -> PyResult<Arc<RdsSocket>> {
        lock(&self.socket).clone().ok_or_else(closed)
    }

    /// Makes a call that never waits.
    pub fn now<T>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&RdsSocket) -> Result<T>,
    ) -> PyResult<T> {
        let outcome = call(&*self.get()?);
        outcome.map_err(|error| exception(py, error))
    }

    /// Repeats `attempt` until it would not block, for `timeout` as Python's sockets mean it. The
    /// first try keeps the GIL, which costs more to give up than a datagram does to send.
    pub fn retry<T: Send>(
        &self,
        py: Python<'_>,
        awaited: Awaited,
        timeout: Option<f64>,
        mut attempt: impl FnMut(&RdsSocket) -> Result<T> + Send,
    ) -> PyResult<T> {
        let timeout = timeout.map(duration).transpose()?;
        let first = attempt(&*self.get()?);
        let may_wait = timeout != Some(Duration::ZERO);
        match first {
            Err(Error::WouldBlock | Error::Congested(_)) if may_wait => {}
            // So soon, this answers a call that gave up, perhaps long ago. The question is put again.
            Err(
                Error::UnknownService { .. }
                | Error::EmptyGroup(_)
                | Error::HostSilent(_)
                | Error::NoMaster(_)
                | Error::TooManyNames,
            ) if may_wait => {}
            done => return done.map_err(|error| exception(py, error)),
        }
        let started = Instant::now();
        let left = || timeout.map_or(SLICE, |timeout| timeout.saturating_sub(started.elapsed()));
        loop {
            py.check_signals()?;
            let (socket, slice, attempt) = (self.get()?, left().min(SLICE), &mut attempt);
            match py.detach(move || socket.retry_for(awaited, slice, || attempt(&socket))) {
                Err(Error::Interrupted) => {}
                Err(Error::TimedOut(_)) if !left().is_zero() => {}
                done => return done.map_err(|error| exception(py, error)),
            }
        }
    }

    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        let taken = lock(&self.socket).take();
        // A forked child only lets go: the socket is its parent's.
        let Some(mut shared) = taken.filter(|_| self.process == process::id()) else {
            return Ok(());
        };
        aside(py, move || {
            loop {
                // Other threads let go at the end of their slice.
                match Arc::try_unwrap(shared) {
                    Ok(socket) => return socket.close(),
                    Err(still_shared) => shared = still_shared,
                }
                thread::sleep(SLICE / 20);
            }
        })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let Some(socket) = lock(&self.socket).take() {
            Python::attach(|py| py.detach(|| drop(socket)));
        }
    }
}
