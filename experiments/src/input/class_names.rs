//! Names of policies, routers and eviction policies that say where a class is: `my_policy.py:MyPolicy`, or
//! `package.module:MyPolicy`.

use std::path::Path;

/// Whether a name is one of these, and so keeps its letter case.
pub(crate) fn names_a_class(name: &str) -> bool {
    name.contains(':')
}

/// `name` with `folder` before its file, if it has one.
pub(crate) fn class_name_from(folder: &Path, name: &str) -> String {
    match name.trim().rsplit_once(':') {
        Some((file, class)) if file.ends_with(".py") => {
            format!("{}:{class}", folder.join(file).display())
        }
        _ => name.trim().into(),
    }
}

/// A name that stays valid wherever it is written down.
pub(crate) fn absolute_class_name(name: &str) -> String {
    if !names_a_class(name) {
        return name.trim().into();
    }
    class_name_from(&std::env::current_dir().unwrap_or_default(), name)
}
