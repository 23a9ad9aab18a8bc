//! The kernels' sources, which are embedded, and the cache of what they compile to.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use twinfer_model::backend::{BackendError, Result};

macro_rules! embed {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}
const FILES: &[(&str, &str)] = &embed![
    "attention.cu",
    "attention_plain.cu",
    "attention_wgmma.cu",
    "common.cuh",
    "conv.cu",
    "emulator.h",
    "emulator_wgmma.h",
    "gdn.cuh",
    "gdn_decode.cu",
    "gdn_prefill.cu",
    "gemm.cu",
    "gemm.cuh",
    "gemm_plain.cu",
    "gemm_wgmma.cu",
    "pointwise.cu",
    "prims.cuh",
    "routing.cu",
    "softmax.cuh",
    "wgmma.cuh"
];

/// A source file, specialised by macros.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Module {
    pub(crate) file: &'static str,
    pub(crate) macros: Vec<(&'static str, usize)>,
    /// The most dynamic shared memory of its kernels, which is the macro `SHARED_BYTES`.
    pub(crate) shared_bytes: usize,
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.file)?;
        self.macros
            .iter()
            .try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

/// Replaces some text of the sources, to plant a fault.
pub(crate) type Edit = Option<(&'static str, &'static str)>;

impl Module {
    /// One text, with each header in the place where it is first included.
    pub(crate) fn source(&self, emulated: bool, edit: Edit) -> String {
        let fixed = [("SHARED_BYTES", self.shared_bytes)]
            .into_iter()
            .chain(emulated.then_some(("EMULATED", 1)));
        let mut text: String = self
            .macros
            .iter()
            .copied()
            .chain(fixed)
            .map(|(name, value)| format!("#define {name} {value}\n"))
            .collect();
        include(
            self.file,
            &mut if emulated {
                Vec::new()
            } else {
                vec!["emulator.h", "emulator_wgmma.h"]
            },
            &mut text,
        );
        edit.map_or(text.clone(), |(from, to)| text.replace(from, to))
    }

    /// Whether it needs Hopper.
    pub fn has_wgmma(&self) -> bool {
        self.file.contains("wgmma")
    }

    /// The kernels that it defines.
    pub(crate) fn kernels(&self) -> impl Iterator<Item = &'static str> {
        content(self.file)
            .lines()
            .filter_map(|line| line.strip_prefix("KERNEL(")?.split(',').next())
    }
}

fn content(name: &str) -> &'static str {
    FILES
        .iter()
        .find(|&&(file, _)| file == name)
        .expect("every source is embedded")
        .1
}

fn include(name: &'static str, seen: &mut Vec<&'static str>, text: &mut String) {
    if seen.contains(&name) {
        return;
    }
    seen.push(name);
    *text += &format!("#line 1 \"{name}\"\n");
    for (line, number) in content(name).lines().zip(2..) {
        if let Some(header) = line.strip_prefix("#include \"") {
            include(header.trim_end_matches('"'), seen, text);
            *text += &format!("#line {number} \"{name}\"");
        } else if line != "#pragma once" {
            *text += line;
        }
        text.push('\n');
    }
}

/// The file that `build` makes from `key`, kept in the user's cache folder. It appears whole or not at all.
pub(crate) fn cached(
    key: impl Hash,
    extension: &str,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let folder = dirs::cache_dir()
        .unwrap_or_else(|| ".cache".into())
        .join("twinfer/kernels");
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    let path = folder.join(format!("{:016x}.{extension}", hasher.finish()));
    if !path.exists() {
        let failed = |error: io::Error| {
            BackendError::Unavailable(format!(
                "cannot keep compiled kernels in {}: {error}; set XDG_CACHE_HOME",
                folder.display()
            ))
        };
        let partial = fs::create_dir_all(&folder)
            .and_then(|()| tempfile::NamedTempFile::new_in(&folder))
            .map_err(failed)?
            .into_temp_path();
        build(&partial)?;
        partial
            .persist(&path)
            .map_err(|error| failed(error.error))?;
    }
    Ok(path)
}
