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
const MAX_HELD: usize = 4 << 10;

#[derive(Default)]
struct WriteBatch {
    holding: Vec<Arc<Mutex<BufferedSocket>>>,
    /// The task that empties it, once it has started.
    sender: Option<Waker>,
}

thread_local! {
    static OUTBOX: RefCell<WriteBatch> = RefCell::default();
}

/// Empties this thread's outbox whenever its turn comes. On a thread that does not run it, nothing is held.
pub(crate) async fn run() {
    let mut wires = Vec::new();
    poll_fn(|cx| {
        OUTBOX.with_borrow_mut(|write_batch| {
            write_batch.sender.get_or_insert_with(|| cx.waker().clone());
            std::mem::swap(&mut write_batch.holding, &mut wires);
        });
        wires.drain(..).for_each(|wire| wire.lock().send());
        Poll::Pending
    })
    .await
}

/// A TCP stream whose small writes go through the outbox. It is `Send` only because hyper's upgrades ask for that.
pub(crate) struct Socket(Arc<Mutex<BufferedSocket>>);

struct BufferedSocket {
    stream: TcpStream,
    held: Vec<u8>,
    /// Whether the outbox could not write all of `held`, which is then its owner's to finish.
    is_stuck: bool,
    owner: Waker,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self(Arc::new(Mutex::new(BufferedSocket {
            stream,
            held: Vec::new(),
            is_stuck: false,
            owner: Waker::noop().clone(),
        })))
    }
}

impl BufferedSocket {
    fn send(&mut self) {
        if !self.held.is_empty() {
            self.held.drain(..self.stream.try_write(&self.held).unwrap_or(0));
            self.is_stuck = !self.held.is_empty();
            if self.is_stuck {
                // It meets any error again when it tries.
                self.owner.wake_by_ref();
            }
        }
    }

    fn poll_empty(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.held.is_empty() {
            let written = ready!(Pin::new(&mut self.stream).poll_write(cx, &self.held))?;
            self.held.drain(..written);
        }
        self.is_stuck = false;
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.0.lock().send();
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let wire = &mut *self.0.lock();
        // Its owner believes that it has flushed, and may be waiting for the answer. A fault shows in the read.
        if wire.is_stuck {
            _ = wire.poll_empty(cx);
        }
        Pin::new(&mut wire.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let wire = &mut *self.0.lock();
        let hold = |write_batch: &mut WriteBatch| {
            let sender = write_batch.sender.as_ref()?;
            if write_batch.holding.is_empty() {
                sender.wake_by_ref();
            }
            write_batch.holding.push(self.0.clone());
            Some(())
        };
        if wire.held.len() + bytes.len() <= MAX_HELD && !wire.is_stuck && OUTBOX.with_borrow_mut(hold).is_some() {
            wire.held.extend_from_slice(bytes);
            wire.owner.clone_from(cx.waker());
            return Poll::Ready(Ok(bytes.len()));
        }
        ready!(wire.poll_empty(cx))?;
        Pin::new(&mut wire.stream).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let wire = &mut *self.0.lock();
        if wire.is_stuck { wire.poll_empty(cx) } else { Poll::Ready(Ok(())) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let wire = &mut *self.0.lock();
        ready!(wire.poll_empty(cx))?;
        Pin::new(&mut wire.stream).poll_shutdown(cx)
    }
}
