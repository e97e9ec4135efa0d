//! A child's output, which ends with the child.

use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf, Take};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

/// All that a dead process wrote is in the pipe already. So once it is dead, this gives what the pipe holds at that
/// moment and then ends, without waiting for whoever else has inherited the pipe.
pub(crate) struct Pipe<R> {
    reader: Take<R>,
    /// `None` once the rest has been measured.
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
