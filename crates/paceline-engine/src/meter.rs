//! This module settles a reservation by its response, without buffering or delaying the response.
//!
//! The parts of a claim that the response's head decides are settled at once. For the other parts, a [`Meter`] scans
//! each chunk of the body as the chunk streams past, and settles after the last chunk. A body that was not read to its
//! end never lowers a charge.

use std::io::{self, Write};
use std::sync::Arc;

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http::{HeaderMap, HeaderValue, StatusCode};
use paceline_core::answer::{AnswerHead, BodyScanner};
use paceline_core::claim::{Claim, LimitSet};

use crate::BodyObserver;

/// The compressions that a meter can read.
const READABLE_CODINGS: [&str; 2] = ["gzip", "deflate"];

/// A charge whose parts can be changed to their true cost.
pub trait Amend: Send + Sync {
    /// Sets the charge for the claim's part at index `part` to `units`.
    fn amend(&mut self, part: usize, units: u32);
}

impl<T: Amend> Amend for &mut T {
    fn amend(&mut self, part: usize, units: u32) {
        T::amend(self, part, units);
    }
}

/// Narrows a request's `Accept-Encoding` to the codings that a meter can decode, if any quota of `claim` is settled by
/// the response's body.
pub fn negotiate_encoding(claim: &Claim, headers: &mut HeaderMap) {
    let mut rules = claim.parts.iter().filter_map(|part| part.limit_set.settle_rule.as_ref());
    if !rules.any(|rule| rule.reads_bodies()) || !headers.contains_key(ACCEPT_ENCODING) {
        return;
    }
    let is_readable = |item: &&str| {
        let coding = item.split(';').next().unwrap_or_default().trim();
        READABLE_CODINGS.iter().any(|known| coding.eq_ignore_ascii_case(known))
    };
    let lines = headers.get_all(ACCEPT_ENCODING).iter().filter_map(|line| line.to_str().ok());
    let readable: Vec<&str> = lines.flat_map(|line| line.split(',')).map(str::trim).filter(is_readable).collect();
    let value = HeaderValue::try_from(readable.join(", ")).ok().filter(|value| !value.is_empty());
    headers.insert(ACCEPT_ENCODING, value.unwrap_or(HeaderValue::from_static("identity")));
}

/// Settles a charge by a response. A meter that is dropped before the body's end settles by the bytes seen so far, and
/// never for less than was reserved.
pub struct Meter<T: Amend> {
    charge: T,
    /// The parts that still wait for the body, or `None` once every part is settled.
    pending: Option<Box<PendingSettlement>>,
}

/// The parts of a claim that wait for the body, with the response's head and the state of the scan.
struct PendingSettlement {
    status: StatusCode,
    headers: HeaderMap,
    parts: Vec<PendingPart>,
    decoder: Decoder,
    /// Whether the body's coding is unknown or corrupt, so that some of the body was not scanned.
    is_unreadable: bool,
}

/// A part of a claim whose true cost depends on the body.
struct PendingPart {
    /// The part's index in its claim.
    index: usize,
    limit_set: Arc<LimitSet>,
    reserved: u32,
}

impl<T: Amend> Meter<T> {
    /// Settles the parts of `claim` that the response's `head` decides, and calls `on_settled` with the index and the
    /// units of each such part.
    pub fn new(mut charge: T, claim: &Claim, head: AnswerHead, mut on_settled: impl FnMut(usize, u32)) -> Self {
        let mut parts = Vec::new();
        let mut pointers = Vec::new();
        for (index, part) in claim.parts.iter().enumerate() {
            let Some(rule) = &part.limit_set.settle_rule else { continue };
            let needed = rule.pointers(head);
            if needed.is_empty() {
                let units = rule.units(part.cost, head, &BodyScanner::new([], false), true);
                charge.amend(index, units);
                on_settled(index, units);
            } else {
                pointers.extend(needed);
                parts.push(PendingPart { index, limit_set: part.limit_set.clone(), reserved: part.cost });
            }
        }
        let pending =
            if parts.is_empty() { None } else { Some(Box::new(PendingSettlement::new(head, parts, pointers))) };
        Self { charge, pending }
    }

    /// Whether any part waits for the body.
    pub fn needs_body(&self) -> bool {
        self.pending.is_some()
    }

    /// Settles the pending parts. Only the first call has an effect.
    fn finish(&mut self, has_ended: bool) {
        let Some(pending) = self.pending.take() else { return };
        let head = AnswerHead { status: pending.status, headers: &pending.headers };
        let is_complete = has_ended && !pending.is_unreadable;
        for PendingPart { index, limit_set, reserved } in &pending.parts {
            if let Some(rule) = &limit_set.settle_rule {
                self.charge.amend(*index, rule.units(*reserved, head, pending.decoder.scanner(), is_complete));
            }
        }
    }
}

impl<T: Amend> BodyObserver for Meter<T> {
    fn on_data(&mut self, data: &[u8]) {
        if let Some(pending) = self.pending.as_mut().filter(|pending| !pending.is_unreadable) {
            pending.is_unreadable = pending.decoder.feed(data).is_err();
            if pending.decoder.scanner().has_announced_end() {
                self.finish(true);
            }
        }
    }

    fn on_end(&mut self) {
        self.finish(true);
    }
}

impl<T: Amend> Drop for Meter<T> {
    fn drop(&mut self) {
        self.finish(false);
    }
}

impl PendingSettlement {
    fn new(head: AnswerHead, parts: Vec<PendingPart>, pointers: Vec<&str>) -> Self {
        let sink = ScannerSink(BodyScanner::new(pointers, head.is_event_stream()));
        let coding = head.headers.get(CONTENT_ENCODING).map(|value| value.as_bytes().trim_ascii().to_ascii_lowercase());
        let mut is_unreadable = false;
        let decoder = match coding.as_deref() {
            None | Some(b"identity" | b"") => Decoder::Identity(sink),
            Some(b"gzip" | b"x-gzip") => Decoder::Gzip(MultiGzDecoder::new(sink)),
            Some(b"deflate") => Decoder::Deflate(ZlibDecoder::new(sink)),
            Some(_) => {
                tracing::warn!("an answer has a Content-Encoding that was not asked for, so its reservation stands");
                is_unreadable = true;
                Decoder::Identity(sink)
            }
        };
        Self { status: head.status, headers: head.headers.clone(), parts, decoder, is_unreadable }
    }
}

/// A streaming decompressor that feeds a body to a scanner.
enum Decoder {
    Identity(ScannerSink),
    Gzip(MultiGzDecoder<ScannerSink>),
    Deflate(ZlibDecoder<ScannerSink>),
}

impl Decoder {
    fn feed(&mut self, data: &[u8]) -> io::Result<()> {
        let writer: &mut dyn Write = match self {
            Self::Identity(sink) => sink,
            Self::Gzip(decoder) => decoder,
            Self::Deflate(decoder) => decoder,
        };
        writer.write_all(data)?;
        writer.flush()
    }

    fn scanner(&self) -> &BodyScanner {
        match self {
            Self::Identity(sink) => &sink.0,
            Self::Gzip(decoder) => &decoder.get_ref().0,
            Self::Deflate(decoder) => &decoder.get_ref().0,
        }
    }
}

/// An adapter that lets a decompressor write into a [`BodyScanner`].
struct ScannerSink(BodyScanner);

impl Write for ScannerSink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.feed(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
