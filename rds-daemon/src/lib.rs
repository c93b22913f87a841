//! The Reliable Datagram Sockets daemon, as a library.
