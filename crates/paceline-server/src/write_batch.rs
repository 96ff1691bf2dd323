//! Write batching defers small socket writes until the thread has run its ready tasks, and then makes them together.
//!
//! A write runs a long way through the kernel, and wakes the peer. A write between every two requests would evict our
//! code from the processor's caches, and would wake the peer for each request.
//!
//! A socket's bytes always leave in order: its buffer is drained before any direct write, and before a shutdown.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// The most bytes that one socket buffers. A larger write is not worth the copy.
const MAX_BUFFERED: usize = 4 << 10;

/// The sockets of one thread that have buffered writes.
#[derive(Default)]
struct WriteBatch {
    sockets: Vec<Arc<Mutex<BufferedSocket>>>,
    /// The waker of the task that flushes the batch, once that task has started.
    flush_task: Option<Waker>,
}

impl WriteBatch {
    /// Schedules a flush of `socket`. Returns false if this thread has no flush task.
    fn schedule(&mut self, socket: &Arc<Mutex<BufferedSocket>>) -> bool {
        let Some(flush_task) = &self.flush_task else { return false };
        if self.sockets.is_empty() {
            flush_task.wake_by_ref();
        }
        self.sockets.push(socket.clone());
        true
    }
}

thread_local! {
    static WRITE_BATCH: RefCell<WriteBatch> = RefCell::default();
}

/// Runs this thread's flush task, which never ends. On a thread without the task, every write is direct.
pub(crate) async fn run() {
    let mut sockets = Vec::new();
    poll_fn(|cx| {
        WRITE_BATCH.with_borrow_mut(|write_batch| {
            write_batch.flush_task.get_or_insert_with(|| cx.waker().clone());
            std::mem::swap(&mut write_batch.sockets, &mut sockets);
        });
        for socket in sockets.drain(..) {
            socket.lock().try_flush();
        }
        Poll::Pending
    })
    .await
}

/// A TCP stream whose small writes join the thread's write batch.
///
/// The stream stays on one thread. It uses `Arc` and `Mutex` only because hyper's upgrades require `Send`.
pub(crate) struct BatchedStream(Arc<Mutex<BufferedSocket>>);

/// The part of a stream that its owning task shares with the flush task.
struct BufferedSocket {
    stream: TcpStream,
    buffer: Vec<u8>,
    /// Whether the flush task could not write all of `buffer`. The owning task must then write the rest.
    is_backlogged: bool,
    /// The waker of the task that last buffered a write.
    owner: Waker,
}

impl BatchedStream {
    pub fn new(stream: TcpStream) -> Self {
        Self(Arc::new(Mutex::new(BufferedSocket {
            stream,
            buffer: Vec::new(),
            is_backlogged: false,
            owner: Waker::noop().clone(),
        })))
    }
}

impl BufferedSocket {
    /// Writes as much of the buffer as the kernel takes at once, and wakes the owning task if any bytes remain.
    fn try_flush(&mut self) {
        if self.buffer.is_empty() {
            return;
        }
        // An error can be ignored here, because the owning task meets it again when it writes the rest.
        let written = self.stream.try_write(&self.buffer).unwrap_or(0);
        self.buffer.drain(..written);
        self.is_backlogged = !self.buffer.is_empty();
        if self.is_backlogged {
            self.owner.wake_by_ref();
        }
    }

    /// Writes the whole buffer from the owning task.
    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.buffer.is_empty() {
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, &self.buffer))?;
            self.buffer.drain(..written);
        }
        self.is_backlogged = false;
        Poll::Ready(Ok(()))
    }
}

impl Drop for BatchedStream {
    fn drop(&mut self) {
        self.0.lock().try_flush();
    }
}

impl AsyncRead for BatchedStream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let socket = &mut *self.0.lock();
        // The owning task believes that its bytes were flushed, and may now poll only for the reply. So a read must
        // also write the backlog. If that write fails, the read reports the broken connection.
        if socket.is_backlogged {
            _ = socket.poll_drain(cx);
        }
        Pin::new(&mut socket.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for BatchedStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let socket = &mut *self.0.lock();
        let may_buffer = socket.buffer.len() + bytes.len() <= MAX_BUFFERED && !socket.is_backlogged;
        if may_buffer && WRITE_BATCH.with_borrow_mut(|write_batch| write_batch.schedule(&self.0)) {
            socket.buffer.extend_from_slice(bytes);
            socket.owner.clone_from(cx.waker());
            return Poll::Ready(Ok(bytes.len()));
        }
        ready!(socket.poll_drain(cx))?;
        Pin::new(&mut socket.stream).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper flushes after every message, so a real flush here would defeat the batching.
        let socket = &mut *self.0.lock();
        if socket.is_backlogged { socket.poll_drain(cx) } else { Poll::Ready(Ok(())) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let socket = &mut *self.0.lock();
        ready!(socket.poll_drain(cx))?;
        Pin::new(&mut socket.stream).poll_shutdown(cx)
    }
}
