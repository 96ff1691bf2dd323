//! This module wraps a streaming body so that each frame counts as progress.
//!
//! A long upload or download must not time out while it is still moving. Each frame restarts the idle timeout of the
//! client's connection, and each frame of an upload also extends the wait for the upstream's response.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Version;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::sync::mpsc;

use super::ConnectionState;
use crate::wake_filter;

/// A request or response body that reports its progress.
pub(crate) struct TrackedBody {
    source: FrameSource,
    connection_state: Option<Rc<ConnectionState>>,
    /// The number of frames so far, once [`Self::count_frames`] has been called.
    frames: Option<Rc<Cell<u64>>>,
}

enum FrameSource {
    Http1(Incoming),
    Http2(Incoming),
    /// Another task reads the body, and sends its frames through this channel.
    Relay(mpsc::Receiver<hyper::Result<Frame<Bytes>>>),
}

impl TrackedBody {
    pub fn new(body: Incoming, version: Version, connection_state: Option<&Rc<ConnectionState>>) -> Self {
        let source = if version < Version::HTTP_2 { FrameSource::Http1(body) } else { FrameSource::Http2(body) };
        Self { source, connection_state: connection_state.cloned(), frames: None }
    }

    pub fn relayed(frames: mpsc::Receiver<hyper::Result<Frame<Bytes>>>) -> Self {
        Self { source: FrameSource::Relay(frames), connection_state: None, frames: None }
    }

    fn incoming(&self) -> Option<&Incoming> {
        match &self.source {
            FrameSource::Http1(body) | FrameSource::Http2(body) => Some(body),
            FrameSource::Relay(_) => None,
        }
    }

    /// Starts to count frames, and returns the counter.
    pub fn count_frames(&mut self) -> Rc<Cell<u64>> {
        self.frames.get_or_insert_default().clone()
    }
}

impl Body for TrackedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = std::task::ready!(match &mut self.source {
            FrameSource::Http1(body) => wake_filter::poll_frame(body, cx),
            FrameSource::Http2(body) => Pin::new(body).poll_frame(cx),
            FrameSource::Relay(frames) => frames.poll_recv(cx),
        });
        if let Some(connection_state) = &self.connection_state {
            connection_state.note_progress();
        }
        if let Some(frames) = &self.frames {
            frames.update(|frames| frames + 1);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming().is_some_and(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming().map(Incoming::size_hint).unwrap_or_default()
    }
}
