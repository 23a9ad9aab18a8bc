//! A file that gets its name only once it is whole.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

const HIDDEN_PREFIX: &str = ".partial";

/// Dropping it leaves nothing behind.
pub(super) enum PendingFile {
    /// It has no name at all, so even a process that is killed leaves nothing.
    #[cfg(target_os = "linux")]
    Unnamed(File),
    /// For other systems, and for file systems such as NFS.
    Hidden(NamedTempFile),
}

impl PendingFile {
    pub(super) fn write(
        folder: &Path,
        content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Self> {
        let pending = Self::create(folder)?;
        let mut writer = BufWriter::new(pending.file());
        content(&mut writer)?;
        writer.into_inner()?;
        Ok(pending)
    }

    /// A path by which its content can be read.
    pub(super) fn path(&self) -> PathBuf {
        match self {
            #[cfg(target_os = "linux")]
            Self::Unnamed(file) => unnamed::path(file),
            Self::Hidden(file) => file.path().into(),
        }
    }

    /// Gives it a name in its folder, in place of any file that has it.
    pub(super) fn publish(self, path: &Path) -> io::Result<()> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Unnamed(file) => unnamed::publish(&file, path),
            Self::Hidden(file) => Ok(file.into_temp_path().persist(path)?),
        }
    }

    fn create(folder: &Path) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if let Some(file) = unnamed::create(folder) {
            return Ok(Self::Unnamed(file));
        }
        // Made as any file is, so that it has the user's usual permissions.
        let hidden = make_hidden(folder, |path| File::create_new(path))?;
        Ok(Self::Hidden(hidden))
    }

    fn file(&self) -> &File {
        match self {
            #[cfg(target_os = "linux")]
            Self::Unnamed(file) => file,
            Self::Hidden(file) => file.as_file(),
        }
    }
}

fn make_hidden<T>(
    folder: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<NamedTempFile<T>> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(HIDDEN_PREFIX).make_in(folder, make)
}

/// `O_TMPFILE`, as open(2) describes it.
#[cfg(target_os = "linux")]
mod unnamed {
    use std::fs::File;
    use std::io::{self, ErrorKind};
    use std::os::fd::AsRawFd;
    use std::path::{Path, PathBuf};

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    /// That of any new file. The umask then applies.
    const MODE: Mode = Mode::from_raw_mode(0o666);

    /// `None` if the file system has no such files, or /proc is missing.
    pub(super) fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, MODE).ok()?);
        path(&file).exists().then_some(file)
    }

    pub(super) fn path(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    pub(super) fn publish(file: &File, name: &Path) -> io::Result<()> {
        match link(file, name) {
            // Only a rename can replace a file.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                let folder = name.with_file_name("");
                let hidden = super::make_hidden(&folder, |hidden| link(file, hidden))?;
                Ok(hidden.persist(name)?)
            }
            linked => linked,
        }
    }

    fn link(file: &File, name: &Path) -> io::Result<()> {
        let flags = AtFlags::SYMLINK_FOLLOW;
        Ok(rustix::fs::linkat(CWD, path(file), CWD, name, flags)?)
    }
}
