//! Short programs that use Reliable Datagram Sockets.
