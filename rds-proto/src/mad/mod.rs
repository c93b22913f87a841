//! Management datagrams.
