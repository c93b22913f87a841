//! The RoCE adapter on links in memory and in simulated time: against itself, and against a script.

mod delivery;
mod handshake;
mod host;
mod network;
mod requester;
mod responder;
mod script;
