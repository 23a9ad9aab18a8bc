//! A server's traffic as a trace: times and lengths, and no text.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use twinfer_scheduler::RequestRecord;

/// Each row is written whole as its request ends, so the file can be read at any time.
pub(crate) struct TraceWriter(File);

impl TraceWriter {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let mut file = File::create_new(path)
            .with_context(|| format!("--record: cannot make a new file {}", path.display()))?;
        file.write_all(b"arrival_s,input_len,output_len,priority\n")?;
        Ok(Self(file))
    }

    pub(super) fn add(
        &mut self,
        RequestRecord {
            arrival,
            prompt_len,
            output_len,
            priority,
            ..
        }: &RequestRecord,
    ) -> Result<()> {
        Ok(self.0.write_all(
            format!(
                "{:.6},{prompt_len},{output_len},{priority}\n",
                arrival.secs()
            )
            .as_bytes(),
        )?)
    }
}
