//! Reliable Datagram Sockets for applications.
