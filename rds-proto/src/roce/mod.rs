//! RoCEv2 packets.
