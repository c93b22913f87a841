//! The library's errors as Python's exceptions.

use pyo3::exceptions::{PyOSError, socket::gaierror};
use pyo3::import_exception;
use pyo3::prelude::*;
use rds_sock::Error;

use crate::values;

import_exception!(rds._errors, BufferTooSmall);
import_exception!(rds._errors, Congested);
import_exception!(rds._errors, NeedsLookup);
import_exception!(rds._errors, NoDaemon);
import_exception!(rds._errors, Refused);
import_exception!(rds._errors, Undelivered);
import_exception!(rds._errors, UnknownName);

pub fn closed() -> PyErr {
    PyOSError::new_err((libc::EBADF, "the socket is closed"))
}

pub fn exception(py: Python<'_>, error: Error) -> PyErr {
    with_details(py, error).unwrap_or_else(|failure| failure)
}

fn with_details(py: Python<'_>, error: Error) -> PyResult<PyErr> {
    let arguments = (error.errno(), error.to_string());
    let raised = match &error {
        Error::NoDaemon { .. } if error.errno() != libc::EACCES => NoDaemon::new_err(arguments),
        Error::UnknownService { .. } | Error::EmptyGroup(_) => UnknownName::new_err(arguments),
        Error::Unresolved { .. } => gaierror::new_err((libc::EAI_NONAME, arguments.1)),
        Error::BufferTooSmall { needed, .. } => {
            let raised = BufferTooSmall::new_err(arguments);
            raised.value(py).setattr("needed", needed)?;
            raised
        }
        Error::Congested(to) => {
            let raised = Congested::new_err(arguments);
            (raised.value(py)).setattr("destination", values::address(*to))?;
            raised
        }
        Error::Undelivered(reports) => {
            let raised = match error.errno() {
                libc::ECONNREFUSED => Refused::new_err(arguments),
                _ => Undelivered::new_err(arguments),
            };
            let reports = reports.iter().map(|report| values::report(py, report));
            (raised.value(py)).setattr("reports", reports.collect::<PyResult<Vec<_>>>()?)?;
            raised
        }
        // OSError picks the subclass that goes with the number.
        _ => PyOSError::new_err(arguments),
    };
    Ok(raised)
}
