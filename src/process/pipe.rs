//! A child's output, which ends with the child.

use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf, Take};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

/// Reads a child's output until the child is stopped. Everything that the child wrote is in the pipe by then. So the
/// reader returns what the pipe holds at that moment and ends, without waiting for other processes that have inherited
/// the pipe.
pub(crate) struct Pipe<R> {
    reader: Take<R>,
    /// `None` once the child has stopped, and `reader` has been limited to the bytes that were left.
    stopped: Option<Pin<Box<WaitForCancellationFutureOwned>>>,
}

impl<R: AsyncRead> Pipe<R> {
    pub(super) fn new(reader: R, stopped: CancellationToken) -> Self {
        Self { reader: reader.take(u64::MAX), stopped: Some(Box::pin(stopped.cancelled_owned())) }
    }
}

impl<R: AsyncRead + AsFd + Unpin> AsyncRead for Pipe<R> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.stopped.take_if(|stopped| stopped.as_mut().poll(context).is_ready()).is_some() {
            let rest = rustix::io::ioctl_fionread(self.reader.get_ref())?;
            self.reader.set_limit(rest);
        }
        Pin::new(&mut self.reader).poll_read(context, into)
    }
}
