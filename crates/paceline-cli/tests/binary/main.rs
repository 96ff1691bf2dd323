//! The real binary, end to end, against servers on loopback.

mod commands;
mod enforce;
mod harness;
mod lifecycle;
mod pace;
mod proxy;
mod sandbox;
mod tls;
