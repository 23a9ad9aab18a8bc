//! A server's traffic as a trace: times and lengths, and no text.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use twinfer_scheduler::RequestRecord;

/// Writes a CSV file that `simulate` reads as a workload. Each row is written whole as its request ends, so the file
/// can be read at any time.
pub struct TraceWriter(File);

impl TraceWriter {
    /// Fails if the file exists.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut file = File::create_new(path)?;
        file.write_all(b"arrival_s,input_len,output_len,priority\n")?;
        Ok(Self(file))
    }

    pub(crate) fn add(&mut self, record: &RequestRecord) -> io::Result<()> {
        let row = format!(
            "{:.6},{},{},{}\n",
            record.arrival.secs(),
            record.prompt_len,
            record.output_len,
            record.priority
        );
        self.0.write_all(row.as_bytes())
    }
}
