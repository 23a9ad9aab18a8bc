//! Where to get the public traces that built-in scenarios name. None is shipped.

use std::path::Path;

use crate::error::{Error, Result};

/// Each by the name of its file, with what it is and its address.
const PUBLIC_TRACES: [(&str, &str, &str); 1] = [(
    "conversation_trace.jsonl",
    "Mooncake's conversation trace",
    "https://raw.githubusercontent.com/kvcache-ai/Mooncake/main/FAST25-release/traces/conversation_trace.jsonl",
)];

/// Fails if `path` has the name of a public trace, and there is no such file.
pub(super) fn check_downloaded(path: &Path) -> Result<()> {
    for (file_name, what, address) in PUBLIC_TRACES {
        if path.ends_with(file_name) && matches!(path.try_exists(), Ok(false)) {
            let message = format!(
                "there is no such file. Download {what} from {address}, or set workload.trace to your copy"
            );
            return Err(Error::setting("workload.trace", message));
        }
    }
    Ok(())
}
