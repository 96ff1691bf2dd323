//! Small writes wait until the thread has dealt with everything that was ready, and then go out one after another.
//!
//! A write runs a long way through the kernel, and wakes its reader. Between two requests it would empty the
//! processor's caches of our code, and the reader would be woken for each.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// Larger writes are not worth a copy.
const MAX_BUFFERED: usize = 4 << 10;

#[derive(Default)]
struct WriteBatch {
    sockets: Vec<Arc<Mutex<BufferedSocket>>>,
    /// The task that empties it, once it has started.
    flush_task: Option<Waker>,
}

thread_local! {
    static WRITE_BATCH: RefCell<WriteBatch> = RefCell::default();
}

/// Empties this thread's outbox whenever its turn comes. On a thread that does not run it, nothing is held.
pub(crate) async fn run() {
    let mut sockets = Vec::new();
    poll_fn(|cx| {
        WRITE_BATCH.with_borrow_mut(|write_batch| {
            write_batch.flush_task.get_or_insert_with(|| cx.waker().clone());
            std::mem::swap(&mut write_batch.sockets, &mut sockets);
        });
        sockets.drain(..).for_each(|socket| socket.lock().try_flush());
        Poll::Pending
    })
    .await
}

/// A TCP stream whose small writes go through the outbox. It is `Send` only because hyper's upgrades ask for that.
pub(crate) struct BatchedStream(Arc<Mutex<BufferedSocket>>);

struct BufferedSocket {
    stream: TcpStream,
    buffer: Vec<u8>,
    /// Whether the outbox could not write all of `held`, which is then its owner's to finish.
    is_backlogged: bool,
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
    fn try_flush(&mut self) {
        if !self.buffer.is_empty() {
            self.buffer.drain(..self.stream.try_write(&self.buffer).unwrap_or(0));
            self.is_backlogged = !self.buffer.is_empty();
            if self.is_backlogged {
                // It meets any error again when it tries.
                self.owner.wake_by_ref();
            }
        }
    }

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
        // Its owner believes that it has flushed, and may be waiting for the answer. A fault shows in the read.
        if socket.is_backlogged {
            _ = socket.poll_drain(cx);
        }
        Pin::new(&mut socket.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for BatchedStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let socket = &mut *self.0.lock();
        let hold = |write_batch: &mut WriteBatch| {
            let flush_task = write_batch.flush_task.as_ref()?;
            if write_batch.sockets.is_empty() {
                flush_task.wake_by_ref();
            }
            write_batch.sockets.push(self.0.clone());
            Some(())
        };
        if socket.buffer.len() + bytes.len() <= MAX_BUFFERED
            && !socket.is_backlogged
            && WRITE_BATCH.with_borrow_mut(hold).is_some()
        {
            socket.buffer.extend_from_slice(bytes);
            socket.owner.clone_from(cx.waker());
            return Poll::Ready(Ok(bytes.len()));
        }
        ready!(socket.poll_drain(cx))?;
        Pin::new(&mut socket.stream).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let socket = &mut *self.0.lock();
        if socket.is_backlogged { socket.poll_drain(cx) } else { Poll::Ready(Ok(())) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let socket = &mut *self.0.lock();
        ready!(socket.poll_drain(cx))?;
        Pin::new(&mut socket.stream).poll_shutdown(cx)
    }
}
