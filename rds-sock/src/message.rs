//! Typed messages, with the feature `serde`: a datagram that holds one value, as CBOR (RFC 8949).
//!
//! Both sockets have `send_message` and `recv_message`. The functions here serve the other calls,
//! such as `send_with` and `receive`.
//!
//! CBOR names its fields and variants, so a value of the wrong type is refused and not misread, a
//! struct can gain optional fields, and other languages can take part. Decoding trusts no length
//! that a datagram claims, and follows at most 256 levels of nesting.

use std::net::SocketAddr;

use cbor4ii::core::dec::Read;
use cbor4ii::core::utils::SliceReader;
use cbor4ii::serde::{DecodeError, Deserializer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{DatagramId, Error, MAX_DATAGRAM_BYTES, RdsSocket, Result, SendOptions, ToDestination};

/// A decoder's complaint may quote the datagram, so it is cut to this many characters.
const MAX_CAUSE_CHARS: usize = 200;

/// The datagram for `message`. It fails with [`Error::TooLarge`] or [`Error::Unencodable`].
///
/// ```
/// assert_eq!(rds_sock::message::encode(&("page", 17))?, b"\x82\x64page\x11");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn encode<T: Serialize + ?Sized>(message: &T) -> Result<Vec<u8>> {
    let payload = cbor4ii::serde::to_vec(Vec::with_capacity(128), &message)
        .map_err(|cause| Error::Unencodable(cause.to_string()))?;
    if payload.len() > MAX_DATAGRAM_BYTES {
        return Err(Error::TooLarge(payload.len()));
    }
    Ok(payload)
}

/// The message in `payload`, which must hold nothing else. `from` is the sender, for
/// [`Error::Undecodable`] to name.
///
/// ```
/// # let from = "192.0.2.7:4000".parse()?;
/// let (kind, number): (&str, u32) = rds_sock::message::decode(b"\x82\x64page\x11", from)?;
/// assert_eq!((kind, number), ("page", 17));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn decode<'a, T: Deserialize<'a>>(payload: &'a [u8], from: SocketAddr) -> Result<T> {
    let mut decoder = Deserializer::new(SliceReader::new(payload));
    let cause = match T::deserialize(&mut decoder) {
        Ok(message) if is_spent(decoder.into_inner()) => return Ok(message),
        Ok(_) => "more bytes follow the value".into(),
        Err(DecodeError::Custom(cause)) => cause.to_string(),
        Err(DecodeError::Core(cause)) => explain(&cause),
    };
    Err(Error::Undecodable {
        from,
        len: payload.len(),
        expected: std::any::type_name::<T>(),
        cause: cause
            .chars()
            .take(MAX_CAUSE_CHARS)
            .collect::<String>()
            .escape_debug()
            .collect(),
    })
}

fn is_spent(mut reader: SliceReader<'_>) -> bool {
    reader.fill(1).is_ok_and(|rest| rest.as_ref().is_empty())
}

fn explain<E: std::fmt::Debug>(cause: &cbor4ii::core::dec::Error<E>) -> String {
    use cbor4ii::core::dec::Error::{CastOverflow, DepthOverflow, Eof, Mismatch, Unsupported};
    match cause {
        Eof { .. } => "it ends too soon".into(),
        DepthOverflow { .. } => "it is nested too deeply".into(),
        CastOverflow { name } => format!("a number does not fit in {name}"),
        Mismatch { name, found } | Unsupported { name, found } => {
            format!("the byte {found:#04x} cannot start a value of the kind {name}")
        }
        other => format!("{other:?}"),
    }
}

impl RdsSocket {
    /// Sends a [typed message](crate::message), as [`send_with`](Self::send_with) would its bytes.
    ///
    /// ```
    /// # use rds_sock::RdsSocket;
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// #[derive(serde::Serialize)]
    /// struct Debit { account: u32, cents: u64 }
    ///
    /// socket.send_message(&Debit { account: 7, cents: 4000 }, addr)?;
    /// # assert_eq!(socket.recv(&mut [0; 64])?, 19);
    /// # Ok(()) });
    /// ```
    pub fn send_message<T: Serialize + ?Sized>(
        &self,
        message: &T,
        destination: impl ToDestination,
    ) -> Result<DatagramId> {
        self.send_with(&encode(message)?, destination, SendOptions::new())
    }

    /// Waits for a datagram, and returns the [typed message](crate::message) in it, and its sender.
    ///
    /// A datagram that is no `T` gives [`Error::Undecodable`], and **is taken**, so the next call
    /// gets the next one.
    ///
    /// ```
    /// # use rds_sock::{Error, RdsSocket};
    /// # test_daemon::run(|| {
    /// # let socket = RdsSocket::bind(4000)?;
    /// # let addr = socket.local_addr();
    /// socket.send_message("no number", addr)?;
    /// socket.send_message(&17, addr)?;
    /// let outcome = socket.recv_message::<u32>();
    /// assert!(matches!(outcome, Err(Error::Undecodable { from, .. }) if from == addr));
    /// assert_eq!(socket.recv_message::<u32>()?, (17, addr));
    /// # Ok(()) });
    /// ```
    pub fn recv_message<T: DeserializeOwned>(&self) -> Result<(T, SocketAddr)> {
        self.recv_in_place(|payload, from| Ok((decode(payload, from)?, from)))?
    }
}

#[cfg(feature = "tokio")]
impl crate::tokio::RdsSocket {
    /// Sends a [typed message](crate::message), as [`send_with`](Self::send_with) would its bytes.
    ///
    /// ```
    /// # use rds_sock::tokio::RdsSocket;
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// #[derive(serde::Serialize)]
    /// struct Debit { account: u32, cents: u64 }
    ///
    /// socket.send_message(&Debit { account: 7, cents: 4000 }, addr).await?;
    /// # assert_eq!(socket.recv(&mut [0; 64]).await?, 19);
    /// # Ok(()) });
    /// ```
    pub async fn send_message<T: Serialize + ?Sized>(
        &self,
        message: &T,
        destination: impl ToDestination,
    ) -> Result<DatagramId> {
        let payload = encode(message)?;
        self.send_with(&payload, destination, SendOptions::new())
            .await
    }

    /// Waits for a datagram, and returns the [typed message](crate::message) in it, and its sender.
    ///
    /// A datagram that is no `T` gives [`Error::Undecodable`], and **is taken**, so the next call
    /// gets the next one.
    ///
    /// ```
    /// # use rds_sock::{Error, tokio::RdsSocket};
    /// # test_daemon::run_async(async {
    /// # let socket = RdsSocket::bind(4000).await?;
    /// # let addr = socket.local_addr();
    /// socket.send_message("no number", addr).await?;
    /// socket.send_message(&17, addr).await?;
    /// let outcome = socket.recv_message::<u32>().await;
    /// assert!(matches!(outcome, Err(Error::Undecodable { from, .. }) if from == addr));
    /// assert_eq!(socket.recv_message::<u32>().await?, (17, addr));
    /// # Ok(()) });
    /// ```
    pub async fn recv_message<T: DeserializeOwned>(&self) -> Result<(T, SocketAddr)> {
        self.recv_in_place(|payload, from| Ok((decode(payload, from)?, from)))
            .await?
    }
}
