//! The rdsd daemon and its command line.
