//! One file on its way into the cache, over as many connections as it takes.

use std::fs::{self, File};
use std::io::{self, Read, Write};

use ureq::Body;
use ureq::http::{Response, StatusCode};

use super::cache::Blob;
use super::client::{Client, header};
use super::retry::{Failure, Retries};
use crate::error::Error;
use crate::progress;
use crate::supervision::cancellation_point;

const BUFFER_BYTES: usize = 256 << 10;

pub(super) struct Download<'a> {
    pub(super) client: &'a Client,
    pub(super) commit: &'a str,
    pub(super) file: &'a str,
    /// As the hub has stated it.
    pub(super) size: Option<u64>,
    pub(super) blob: &'a Blob,
}

impl Download<'_> {
    /// Does nothing if another commit or another process has brought the same content.
    pub(super) fn run(&self) -> Result<(), Failure> {
        if let Ok(found) = self.blob.path.metadata()
            && self.size.is_none_or(|size| size == found.len())
        {
            return Ok(());
        }
        let mut retries = Retries::default();
        let mut furthest = self.received();
        while let Err(failure) = self.receive_the_rest() {
            // A large file may be cut any number of times, as long as it gets further.
            if self.received() > furthest {
                furthest = self.received();
                retries = Retries::default();
            }
            retries.wait_after(failure, self.file)?;
        }
        fs::rename(&self.blob.partial, &self.blob.path).map_err(|cause| self.unwritable(cause))
    }

    fn received(&self) -> u64 {
        self.blob.partial.metadata().map_or(0, |file| file.len())
    }

    fn receive_the_rest(&self) -> Result<(), Failure> {
        let offset = self.received();
        if self.size == Some(offset) {
            return Ok(());
        }
        let response = self.client.content(self.commit, self.file, offset)?;
        let start = match start_of(&response, offset) {
            Some(start) if start == offset => start,
            // The server takes no ranges, and sends the whole file.
            Some(0) => 0,
            _ => return Err(self.discard("the part that was kept does not fit the file")),
        };
        let sent_size = response.body().content_length();
        let size = self
            .size
            .or(sent_size.map(|rest| start.saturating_add(rest)));
        self.write_from(start, response.into_body(), size)?;

        let received = self.received();
        match size {
            Some(size) if received < size => Err(Failure::passing(format!(
                "the download ended after {received} of {size} bytes"
            ))),
            Some(size) if received > size => {
                Err(self.discard(&format!("the download has over the stated {size} bytes")))
            }
            _ => Ok(()),
        }
    }

    fn write_from(&self, start: u64, body: Body, size: Option<u64>) -> Result<(), Failure> {
        let unwritable = |cause| self.unwritable(cause);
        let opened = File::options()
            .create(true)
            .append(true)
            .open(&self.blob.partial);
        let mut partial = opened.map_err(unwritable)?;
        partial.set_len(start).map_err(unwritable)?;
        let bar = progress::bar(size.unwrap_or(0), "bytes downloaded");
        bar.set_position(start);
        bar.reset_eta();

        // One byte too many shows that a body is too long.
        let limit = size.map_or(u64::MAX, |size| {
            size.saturating_sub(start).saturating_add(1)
        });
        let mut reader = body.into_reader().take(limit);
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            cancellation_point();
            let len = reader.read(&mut buffer).map_err(broken_off)?;
            if len == 0 {
                // Otherwise a loss of power could leave a blob with its name, and without its bytes.
                return partial.sync_data().map_err(unwritable);
            }
            partial.write_all(&buffer[..len]).map_err(unwritable)?;
            bar.inc(len as u64);
        }
    }

    /// Makes the next try begin anew.
    fn discard(&self, reason: &str) -> Failure {
        let _ = fs::remove_file(&self.blob.partial);
        Failure::passing(reason)
    }

    fn unwritable(&self, cause: io::Error) -> Failure {
        Error::io("write", &self.blob.partial, cause).into()
    }
}

fn broken_off(cause: io::Error) -> Failure {
    match ureq::Error::from(cause) {
        ureq::Error::Timeout(_) => Failure::passing("the download timed out"),
        other => Failure::passing(format!("the download broke off ({other})")),
    }
}

/// Where in the file the body begins, of the answer to a request from `offset` on. `None` if it has none of the file.
fn start_of(response: &Response<Body>, offset: u64) -> Option<u64> {
    match (response.status(), header(response, "content-range")) {
        (StatusCode::RANGE_NOT_SATISFIABLE, _) => None,
        (StatusCode::PARTIAL_CONTENT, None) => Some(offset),
        (StatusCode::PARTIAL_CONTENT, Some(range)) => {
            let (first, _last) = range.strip_prefix("bytes ")?.split_once('-')?;
            first.parse().ok()
        }
        _ => Some(0),
    }
}
