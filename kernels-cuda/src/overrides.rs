//! The set of sources that kernels are compiled from, and the text that a compiler is given for a module.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use twinfer_model::backend::{BackendError, Result};

use crate::scan::{self, Line};
use crate::sources::{FILES, Module, built_in_text};

const EXTENSIONS: [&str; 3] = ["cu", "cuh", "h"];
const BYTE_ORDER_MARK: char = '\u{feff}';

/// The kernels' source files: by default the built-in ones.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct KernelSources {
    /// By file name.
    overrides: Arc<BTreeMap<String, UserFile>>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct UserFile {
    /// What messages call it.
    path: String,
    text: String,
    /// The kernels that do not wait for the one before them.
    never_wait: Vec<String>,
}

fn refusal(cause: String) -> BackendError {
    BackendError::InvalidCall {
        call: "kernel sources".into(),
        cause,
    }
}

impl KernelSources {
    /// The name and the text of each built-in file.
    pub fn built_in_files() -> impl Iterator<Item = (&'static str, &'static str)> {
        FILES.iter().copied()
    }

    /// The `.cu`, `.cuh` and `.h` files in `folder` take the place of the built-in files of the same names. Any other
    /// header there must be included by some file. A `.cu` file must define every kernel of the one that it replaces.
    /// Each header is included at most once in a module.
    pub fn with_overrides(folder: impl AsRef<Path>) -> Result<Self> {
        let sources = Self {
            overrides: Arc::new(read_folder(folder.as_ref())?),
        };
        let included = sources.included_names()?;
        for (name, file) in sources.overrides.iter() {
            match built_in_text(name) {
                Some(built_in) => require_kernels(file, built_in)?,
                None if included.contains(name) && !name.ends_with(".cu") => {}
                None => {
                    return Err(refusal(format!(
                        "{} replaces no built-in file, and is no header that a file includes; did you mean {}?",
                        file.path,
                        nearest(name, FILES.iter().map(|&(name, _)| name))
                    )));
                }
            }
        }
        Ok(sources)
    }

    /// The names of the user's files.
    pub fn overridden(&self) -> impl Iterator<Item = &str> {
        self.overrides.keys().map(String::as_str)
    }

    /// Whether a kernel may start before the one ahead of it has ended. A user's that never waits for that may not.
    pub(crate) fn waits_for_previous_kernel(&self, module: &Module, kernel: &str) -> bool {
        let file = self.overrides.get(module.file());
        file.is_none_or(|file| !file.never_wait.iter().any(|name| name == kernel))
    }

    /// All that the user's files include, or an error if some of it is missing.
    fn included_names(&self) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for file in self.overrides.values() {
            for (line, number) in scan::lines(&file.text).into_iter().zip(1..) {
                let Line::Include(name) = line else { continue };
                if self.file(&name).is_none() {
                    let known = FILES.iter().map(|&(name, _)| name).chain(self.overridden());
                    return Err(refusal(format!(
                        "{}:{number} includes \"{name}\", which is neither built in nor a header directly in that folder; did you mean {}?",
                        file.path,
                        nearest(&name, known)
                    )));
                }
                names.insert(name);
            }
        }
        Ok(names)
    }

    /// What messages call a file, and its text.
    fn file<'a>(&'a self, name: &'a str) -> Option<(&'a str, &'a str)> {
        match self.overrides.get(name) {
            Some(file) => Some((&file.path, &file.text)),
            None => Some((name, built_in_text(name)?)),
        }
    }

    /// The whole text for NVRTC.
    pub(crate) fn gpu_source(&self, module: &Module) -> String {
        let names = FILES.iter().map(|&(name, _)| name);
        let emulator_headers = names.filter(|name| name.starts_with("emulator"));
        let mut joiner = Joiner::new(self, module.defines());
        joiner.skipped.extend(emulator_headers.map(String::from));
        joiner.join(module.file())
    }

    /// The whole text for g++.
    pub(crate) fn emulator_source(&self, module: &Module) -> String {
        Joiner::new(self, module.defines() + EMULATED).join(module.file())
    }

    /// `prims.cuh` as g++ sees it, with the emulator in it.
    pub(crate) fn emulator_prelude(&self) -> String {
        Joiner::new(self, EMULATED.into()).join("prims.cuh")
    }
}

const EMULATED: &str = "#define EMULATED 1\n";

fn read_folder(folder: &Path) -> Result<BTreeMap<String, UserFile>> {
    let unreadable =
        |path: &Path, error| refusal(format!("cannot read {}: {error}", path.display()));
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder).map_err(|error| unreadable(folder, error))? {
        let entry = entry.map_err(|error| unreadable(folder, error))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = entry.path();
        let extension = path.extension().unwrap_or_default();
        // Editors keep their locks and backups in hidden files.
        if name.starts_with('.') || !EXTENSIONS.iter().any(|known| extension == *known) {
            continue;
        }
        if !path.is_file() {
            return Err(refusal(format!("{} is not a file", path.display())));
        }
        let bytes = fs::read(&path).map_err(|error| unreadable(&path, error))?;
        let path = path.display().to_string();
        if bytes.contains(&0) {
            return Err(refusal(format!("{path} is not text; save it as UTF-8")));
        }
        let text = String::from_utf8_lossy(&bytes);
        let text = text
            .trim_start_matches(BYTE_ORDER_MARK)
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        let never_wait = scan::kernels_that_never_wait(&text);
        files.insert(
            name,
            UserFile {
                path,
                text,
                never_wait,
            },
        );
    }
    if files.is_empty() {
        return Err(refusal(format!(
            "{} has no .cu or .cuh file; put a changed copy of a built-in file there",
            folder.display()
        )));
    }
    Ok(files)
}

fn require_kernels(file: &UserFile, built_in: &str) -> Result<()> {
    let defined = scan::kernels(&file.text);
    let needed = scan::kernels(built_in);
    match needed.iter().find(|kernel| !defined.contains(kernel)) {
        Some(kernel) => Err(refusal(format!(
            "{} lacks the kernel `{kernel}`, which the backend launches; define it with KERNEL({kernel}, ...)",
            file.path
        ))),
        None => Ok(()),
    }
}

fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> &'a str {
    /// No file has a longer name, and comparing more would take long.
    const MAX_COMPARED_CHARS: usize = 255;
    let name: String = name.chars().take(MAX_COMPARED_CHARS).collect();
    known
        .min_by_key(|known| strsim::damerau_levenshtein(&name, known))
        .expect("there are built-in files")
}

/// Joins a file and its headers into one text. `#line` directives keep the compiler's messages pointing at the real
/// files.
struct Joiner<'a> {
    sources: &'a KernelSources,
    text: String,
    /// Files that are being appended, or that the compiler will have seen whatever the macros are.
    skipped: BTreeSet<String>,
    /// The `#if`s around the end of the text.
    open_conditions: usize,
}

impl<'a> Joiner<'a> {
    fn new(sources: &'a KernelSources, text: String) -> Self {
        Self {
            sources,
            text,
            skipped: BTreeSet::new(),
            open_conditions: 0,
        }
    }

    fn join(mut self, name: &str) -> String {
        self.append_lines(name);
        self.text
    }

    /// A header under an `#if` may go unseen, so it is appended again where it is next included, behind a guard.
    fn append_header(&mut self, name: &str) {
        if self.skipped.contains(name) {
            return;
        }
        let is_conditional = self.open_conditions > 0;
        let name_in_hex: String = name.bytes().map(|byte| format!("{byte:02x}")).collect();
        self.text += &format!("#ifndef INCLUDED_{name_in_hex}\n#define INCLUDED_{name_in_hex}\n");
        self.append_lines(name);
        self.text += "#endif\n";
        if is_conditional {
            self.skipped.remove(name);
        }
    }

    fn append_lines(&mut self, name: &str) {
        self.skipped.insert(name.into());
        let (path, text) = self.sources.file(name).expect("every include exists");
        let path = path.replace('\\', "\\\\").replace('"', "\\\"");
        self.text += &format!("#line 1 \"{path}\"\n");
        for ((line, kind), next_number) in text.lines().zip(scan::lines(text)).zip(2..) {
            match &kind {
                Line::Include(header) => self.append_header(header),
                Line::PragmaOnce => self.text.push('\n'),
                _ => self.text += &format!("{line}\n"),
            }
            match kind {
                Line::If => self.open_conditions += 1,
                Line::EndIf => self.open_conditions = self.open_conditions.saturating_sub(1),
                _ => {}
            }
            // The compiler counts the lines of a header in a branch that it skips, but ignores the `#line`s there.
            let may_lose_count = matches!(kind, Line::Include(_) | Line::Else | Line::EndIf);
            if may_lose_count && !line.ends_with('\\') {
                self.text += &format!("#line {next_number} \"{path}\"\n");
            }
        }
    }
}
